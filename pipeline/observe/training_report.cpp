#include "pipeline/observe/training_report.h"

#include "base/text.h"

namespace troupe::pipeline {
namespace {

std::string describe_loss(const graph::Loss& loss) {
  if (loss.kind == graph::Loss::Kind::model_output)
    return fmt::format("Loss: the model's own, {}\n", quote(loss.output));
  if (loss.kind == graph::Loss::Kind::mean_squared_error)
    return fmt::format("Loss: mean squared error of {}\n", quote(loss.output));
  if (loss.kind == graph::Loss::Kind::binary_cross_entropy)
    return fmt::format("Loss: binary cross-entropy of {}\n", quote(loss.output));
  return fmt::format("Loss: cross-entropy of {}, with the classes on axis {}{}\n", quote(loss.output),
                     loss.class_axis.value_or(-1),
                     loss.shift_labels ? ", against the next position's label" : "");
}

}  // namespace

Report report_of(const Objective& objective, const TrainingPlan& plan) {
  Report report{objective.model(), plan.fit, plan.state, std::ssize(plan.step.rows)};
  for (const Part& part : plan.step.global_order->parts) report.programs.push_back(part.program);
  std::vector<std::string>& names = report.training.emplace(Report::Training{}).trainable;
  for (std::size_t index = 0; const graph::ModelParameter& parameter : objective.model().parameters) {
    if (!objective.trained()[index++]) continue;
    names.push_back(parameter.name);
    names.insert(names.end(), parameter.tied_copies.begin(), parameter.tied_copies.end());
  }
  return report;
}

std::string describe_training(const Objective& objective, const TrainingPlan& plan) {
  struct Kind {
    std::string_view heading;
    std::vector<std::string> names;
    std::int64_t numbers = 0;
  };
  std::array<Kind, 3> kinds{{{"Trained"}, {"Running statistics"}, {"Frozen"}}};
  std::set<graph::ParameterIndex> used;
  for (const StateTensor& tensor : plan.state) used.insert(tensor.key.parameter);

  std::string notes;
  for (const graph::ParameterIndex index : used) {
    const graph::ModelParameter& parameter = objective.model().parameters[index];
    Kind& kind = kinds[objective.trained()[index] ? 0 : objective.changed()[index] ? 1 : 2];
    kind.names.push_back(parameter.name);
    kind.numbers += element_count(parameter.type.shape);
    if (objective.trained()[index] && objective.padding_rows().contains(index)) {
      notes += fmt::format("Padding: lookups do not train row {} of {} (--padding-row changes that)\n",
                           objective.padding_rows().at(index), quote(parameter.name));
    }
    if (!parameter.tied_copies.empty()) {
      notes += fmt::format("Tied: {} to {} (--no-tie keeps them apart)\n", quote_all(parameter.tied_copies),
                           quote(parameter.name));
    }
  }
  if (objective.precision() != Precision::model)
    notes +=
        fmt::format("Precision: {}, with the trained weights in float32\n", to_string(objective.precision()));
  std::string text = describe_loss(objective.loss());
  for (const auto& [heading, names, numbers] : kinds) {
    if (!names.empty())
      text += fmt::format("{}: {} in {}: {}\n", heading, counted(numbers, "number"),
                          counted(names.size(), "tensor"), quote_all(names, 4));
  }
  return text + notes;
}

}  // namespace troupe::pipeline
