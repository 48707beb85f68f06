#include "pipeline/job/membership.h"

#include "base/lists.h"
#include "base/text.h"
#include "graph/onnx/identity.h"
#include "links/mpi/world.h"
#include "model/composed_model.h"
#include "troupe/ranks.h"

namespace troupe {

Ranks::Ranks()
    : group_(std::make_unique<pipeline::RankGroup>(
          std::make_shared<links::ProgressThread>(links::mpi::open_world))) {}

Ranks::~Ranks() = default;

int Ranks::rank() const { return group_->progress_thread()->topology().rank; }
int Ranks::count() const { return group_->progress_thread()->topology().count(); }

void Ranks::agree(std::map<std::string, std::string> settings) const { group_->agree(std::move(settings)); }

/// Rank 0 hears it in the group of its next job.
void Ranks::give_up(const std::exception_ptr& error) const {
  pipeline::RankGroup{group_->progress_thread()}.give_up(error);
}

namespace pipeline {
namespace {

std::string in_full(const std::vector<std::string>& names) {
  return names.empty() ? "" : quote_all(names, names.size());
}

std::string text_of(std::optional<double> number) { return number ? fmt::format("{}", *number) : ""; }

SharedSettings settings_of_options(const PipelineOptions& options) {
  const Observation& observation = options.observation;
  SharedSettings settings{{"micro_batches", std::to_string(options.micro_batches)},
                          {"replicas", std::to_string(options.replicas)},
                          {"cuts", in_full(options.cuts)},
                          {"outputs", in_full(options.outputs)},
                          {"whole", in_full(options.whole)},
                          {"precision", to_string(options.precision)},
                          {"planning.profile", options.planning.profile},
                          {"planning.node_statistics", options.planning.node_statistics},
                          {"observation.trace", observation.trace},
                          {"observation.html", observation.html},
                          {"observation.dump", in_full(observation.dump)},
                          {"observation.check_finite", observation.check_finite ? "true" : "false"}};
  for (const Device& device : options.devices)
    settings["devices"] +=
        to_string(device) + (device.capacity ? '@' + to_string(*device.capacity) : "") + ',';
  for (const auto& [name, shape] : options.max_shapes) settings["max_shapes of " + name] = to_string(shape);
  return settings;
}

SharedSettings settings_of_training(const TrainingOptions& training) {
  return {
      {"loss", fmt::format("{} of {}", static_cast<int>(training.loss), training.output)},
      {"labels", training.labels + (training.shift_labels ? ", shifted" : "")},
      {"allow_unshifted_labels", training.allow_unshifted_labels ? "true" : "false"},
      {"class_axis", text_of(training.class_axis)},
      {"optimizer",
       std::array{"adamw", "sgd", "adam", "nesterov"}.at(static_cast<std::size_t>(training.optimizer))},
      {"label_smoothing", text_of(training.label_smoothing)},
      {"no_decay", in_full(training.no_decay)},
      {"groups", in_full(transformed(training.groups,
                                     [](const ParameterGroup& group) { return in_full(group.patterns); }))},
      {"learning_rate", text_of(training.learning_rate)},
      {"weight_decay", text_of(training.weight_decay)},
      {"momentum", text_of(training.momentum)},
      {"clip_norm", text_of(training.clip_norm)},
      {"trainable", in_full(training.trainable)},
      {"freeze", in_full(training.freeze)},
      {"schedule", training.schedule + training.schedule_csv},
      {"recompute", std::to_string(static_cast<int>(training.recompute))},
      {"chunks", std::to_string(training.chunks)},
      {"padding_rows", std::to_string(training.padding_rows.size())},
      {"seed", std::to_string(training.seed)}};
}

std::string checksums_of_files(const graph::Model& model) {
  std::string checksums;
  for (const graph::Model* file : modeling::files_in(model)) checksums += graph::checksum_of_graph(*file);
  return checksums;
}

bool are_several(const Ranks* ranks) { return ranks != nullptr && ranks->count() > 1; }

}  // namespace

SharedSettings Membership::from_rank_zero(const Ranks* ranks, const std::function<SharedSettings()>& read) {
  if (!are_several(ranks)) return read();
  ranks->agree({});
  return ranks->group_->share(ranks->rank() == 0 ? read() : SharedSettings{});
}

Membership::Membership(Part part, const graph::Model& model, const PipelineOptions& options,
                       const TrainingOptions* training) {
  const int rank = options.ranks != nullptr ? options.ranks->rank() : 0;
  if (part == Part::follower && rank == 0)
    refuse("`follow` is for the ranks other than 0 of the options' `ranks`");
  if (part == Part::leader && rank != 0)
    refuse("only rank 0 makes a Pipeline or a Trainer; rank {} calls its `follow` instead", rank);
  if (!are_several(options.ranks)) return;

  group_ = std::make_unique<RankGroup>(options.ranks->group_->progress_thread());
  group_->set_timeout(options.timeout);
  try {
    SharedSettings settings = settings_of_options(options);
    settings["the job"] = training != nullptr ? "training" : "serving";
    if (training != nullptr) settings.merge(settings_of_training(*training));
    group_->agree(std::move(settings));
    group_->agree(fingerprint_of(model, checksums_of_files(model)));
  } catch (...) {
    group_->give_up(std::current_exception());
    throw;
  }
  if (part == Part::leader) peers_ = group_->peers(options.timeout);
}

void Membership::follow(const std::function<FollowerSetup()>& set_up,
                        const std::function<bool()>& should_stop) const try {
  group_->follow(set_up(), should_stop);
} catch (...) {
  group_->give_up(std::current_exception());
}

}  // namespace pipeline
}  // namespace troupe
