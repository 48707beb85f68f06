#include "pipeline/api/membership.h"

#include "base/text.h"
#include "graph/onnx/checksum.h"
#include "links/mpi/world.h"
#include "pipeline/api/assembly.h"
#include "troupe/ranks.h"

namespace troupe {

Ranks::Ranks() : courier_(std::make_shared<links::Courier>(links::mpi::open_world)) {}
Ranks::~Ranks() = default;

int Ranks::rank() const { return courier_->roster().rank; }
int Ranks::count() const { return courier_->roster().count(); }

namespace api {
namespace {

std::string in_full(const std::vector<std::string>& names) {
  return names.empty() ? "" : quote_all(names, names.size());
}

std::string text_of(std::optional<double> number) { return number ? fmt::format("{}", *number) : ""; }

pipeline::Terms terms_of_options(const PipelineOptions& options) {
  const Observation& observation = options.observation;
  pipeline::Terms terms{{"micro_batches", std::to_string(options.micro_batches)},
                        {"cuts", in_full(options.cuts)},
                        {"outputs", in_full(options.outputs)},
                        {"whole", in_full(options.whole)},
                        {"precision", to_string(options.precision)},
                        {"observation.trace", observation.trace},
                        {"observation.html", observation.html},
                        {"observation.dump", in_full(observation.dump)},
                        {"observation.check_finite", observation.check_finite ? "true" : "false"}};
  for (const Device& device : options.devices)
    terms["devices"] += to_string(device) + (device.capacity ? '@' + to_string(*device.capacity) : "") + ',';
  for (const auto& [name, shape] : options.max_shapes) terms["max_shapes of " + name] = to_string(shape);
  return terms;
}

pipeline::Terms terms_of_training(const TrainingOptions& training) {
  return {{"loss", fmt::format("{} of {}", static_cast<int>(training.loss), training.output)},
          {"labels", training.labels + (training.shift_labels ? ", shifted" : "")},
          {"allow_unshifted_labels", training.allow_unshifted_labels ? "true" : "false"},
          {"class_axis", text_of(training.class_axis)},
          {"optimizer", training.optimizer == TrainingOptions::Optimizer::sgd ? "sgd" : "adamw"},
          {"learning_rate", text_of(training.learning_rate)},
          {"weight_decay", text_of(training.weight_decay)},
          {"momentum", text_of(training.momentum)},
          {"clip_norm", text_of(training.clip_norm)},
          {"trainable", in_full(training.trainable)},
          {"freeze", in_full(training.freeze)},
          {"schedule", training.schedule + training.schedule_csv},
          {"recompute", std::to_string(static_cast<int>(training.recompute))},
          {"seed", std::to_string(training.seed)}};
}

std::string checksums_of_files(const graph::Model& model) {
  const auto* assembly = dynamic_cast<const Assembly*>(&model);
  if (assembly == nullptr) return graph::checksum_of_graph(model);
  std::string checksums;
  for (const Assembly::Part& part : assembly->parts) {
    if (const graph::Model* file = part.body->onnx()) checksums += graph::checksum_of_graph(*file);
  }
  return checksums;
}

}  // namespace

bool Membership::is_shared(const PipelineOptions& options) {
  return options.ranks != nullptr && options.ranks->count() > 1;
}

Membership::Membership(Part part, const graph::Model& model, const PipelineOptions& options,
                       const TrainingOptions* training) {
  const int rank = options.ranks != nullptr ? options.ranks->rank() : 0;
  if (part == Part::follower && rank == 0)
    refuse("`follow` is for the ranks other than 0 of the options' `ranks`");
  if (part == Part::leader && rank != 0)
    refuse("only rank 0 makes a Pipeline or a Trainer; rank {} calls its `follow` instead", rank);
  if (!is_shared(options)) return;

  company_ = std::make_unique<pipeline::Company>(options.ranks->courier_);
  try {
    pipeline::Terms terms = terms_of_options(options);
    terms["the job"] = training != nullptr ? "training" : "serving";
    if (training != nullptr) terms.merge(terms_of_training(*training));
    company_->agree(std::move(terms));
    company_->agree(pipeline::terms_of(model, checksums_of_files(model)));
  } catch (...) {
    company_->give_up(std::current_exception());
    throw;
  }
  if (part == Part::leader) peers_ = company_->peers(options.timeout);
}

}  // namespace api
}  // namespace troupe
