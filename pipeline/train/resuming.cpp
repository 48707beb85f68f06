#include "pipeline/train/resuming.h"

#include "base/errors.h"
#include "base/log.h"
#include "base/text.h"
#include "io/checksum.h"
#include "pipeline/train/job_settings.h"

namespace troupe::pipeline {
namespace {

std::uint32_t checksum_with_type(const io::StoredTensor& tensor) {
  return io::joined_checksum(io::checksum_of(to_string(tensor.type)), io::checksum_of(tensor),
                             tensor.type.bytes().count());
}

std::vector<std::string> differing_names(const Checksums& first, const Checksums& second) {
  Checksums different;
  std::ranges::set_symmetric_difference(first, second, std::inserter(different, different.end()));
  std::vector<std::string> names;
  for (const auto& [name, checksum] : different)
    names.push_back(name == graph::labels_input ? "labels" : name);
  return names;
}

std::string shown_setting(const std::string& json) {
  return json == "null" || json == "[]" ? "none" : printable(json);
}

}  // namespace

Checksums checksums_of_data(const Examples& examples) {
  Checksums checksums;
  for (const auto& [name, tensor] : examples.tensors) checksums[name] = checksum_with_type(tensor);
  return checksums;
}

Checksums checksums_of_used_data(const Examples& examples, const JobState& state) {
  Checksums checksums;
  for (const auto& [name, tensor] : examples.tensors) {
    if (!examples.batch.has(name)) {
      checksums[name] = checksum_with_type(tensor);
      continue;
    }
    const Batches batches{{{name, tensor}}, state.order};
    std::uint32_t& checksum = checksums[name] = io::checksum_of(to_string(tensor.type));
    for (std::int64_t position = 0; position < std::min(state.data_position, batches.rows()); ++position) {
      const Tensor row = io::load_rows(tensor, batches.row_at(position), 1);
      checksum = io::joined_checksum(checksum, io::checksum_of(io::stored(row)), row.bytes().size());
    }
  }
  return checksums;
}

Checksums checksums_of_frozen(const Objective& objective) {
  Checksums checksums;
  for (std::size_t index = 0; const graph::ModelParameter& parameter : objective.model().parameters) {
    if (!objective.changed()[index++] && !parameter.is_packed)
      checksums[parameter.name] = checksum_with_type({parameter.type, parameter.read});
  }
  return checksums;
}

void require_same_settings(const Checkpoint& checkpoint, const JobSettings& job,
                           std::initializer_list<const char*> names) {
  const JobSettings recorded = settings_of(checkpoint.state);
  for (const char* name : names) {
    const auto before = recorded.find(name);
    if (before == recorded.end() || before->second == job.at(name)) continue;
    refuse(
        "the checkpoint {} was trained with {} as its --{}, not {}; leave that out, or start a new job from "
        "a saved model",
        quote(checkpoint.path.string()), shown_setting(before->second), name, shown_setting(job.at(name)));
  }
}

void require_same_model(const Checkpoint& checkpoint, const JobState& job) {
  if (!checkpoint.state.knows_its_job()) return;
  const std::vector<std::string> names = differing_names(checkpoint.state.frozen, job.frozen);
  if (names.empty() && checkpoint.state.operators == job.operators) return;
  refuse("the checkpoint {} is of another model: {}; resume with the model that it was started with",
         quote(checkpoint.path.string()),
         names.empty() ? "its operators or constants differ"
                       : "the frozen weights differ, in " + quote_all(names, 4));
}

std::string difference_in_data(const Checkpoint& checkpoint, const JobState& job, const Examples& examples) {
  const JobState& before = checkpoint.state;
  if (before.data_rows != job.data_rows)
    return fmt::format("it had {}, not {}", counted(before.data_rows, "row"), job.data_rows);
  if (!before.knows_its_job()) return {};
  const std::vector<std::string> names =
      differing_names(before.data, before.met_bad_data ? checksums_of_used_data(examples, before) : job.data);
  return names.empty() ? "" : "it differs in " + quote_all(names, 4);
}

void announce_changes(const Checkpoint& checkpoint, const JobState& job) {
  const JobState& before = checkpoint.state;
  if (!before.knows_its_job()) {
    log::warning(
        "the checkpoint is of format 1, which records no loss, learning rate or checksums of the data and "
        "the frozen weights; those are taken as they are given now");
  }
  const auto announce = [](std::string_view name, const auto& from, const auto& to) {
    if (from != to) log::warning("resuming changes --{} from {} to {}", name, from, to);
  };
  for (const auto& [name, value] : settings_of(before)) {
    if (job.settings.contains(name))
      announce(name, shown_setting(value), shown_setting(job.settings.at(name)));
  }
  announce("micro-batches", before.micro_batches, job.micro_batches);
  announce("precision", to_string(before.precision), to_string(job.precision));
  if (before.threads > 0 && job.threads > 0) announce("threads", before.threads, job.threads);
}

}  // namespace troupe::pipeline
