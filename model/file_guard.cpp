#include "model/file_guard.h"

#include <algorithm>
#include <map>

#include "base/errors.h"
#include "base/text.h"
#include "graph/onnx/identity.h"
#include "io/file.h"
#include "io/peft_folder.h"

namespace troupe::modeling {
namespace {

namespace fs = std::filesystem;

bool is_same_file(const fs::path& first, const fs::path& second) {
  std::error_code ignored;
  return fs::is_regular_file(first, ignored) && fs::equivalent(first, second, ignored);
}

/// Saving over a model clears away the data files that are named after it, which a copy of it reads too.
bool is_data_of(const fs::path& model, const fs::path& data) {
  const std::string name = data.filename().string();
  std::error_code ignored;
  return name.starts_with(model.filename().string() + '.') && name.ends_with(".data") &&
         fs::is_regular_file(model, ignored) && is_same_file(model.parent_path() / name, data);
}

}  // namespace

FileGuard& FileGuard::reads(std::string name, fs::path path) {
  if (!path.empty()) inputs_.push_back({std::move(name), std::move(path)});
  return *this;
}

FileGuard& FileGuard::reads_models(std::span<const fs::path> onnx_files) {
  for (const fs::path& path : onnx_files) inputs_.push_back({"model", path, true});
  return *this;
}

FileGuard& FileGuard::writes(std::string name, fs::path path) {
  if (!path.empty()) outputs_.push_back({std::move(name), std::move(path)});
  return *this;
}

FileGuard& FileGuard::writes(const Observation& observation) {
  std::error_code ignored;
  for (const fs::path& path : fs::directory_iterator{observation.dump_folder, ignored}) {
    if (path.extension() == ".npy" && path.filename().string().find("_micro-") != std::string::npos)
      writes("a dump", path);
  }
  return writes("the trace", observation.trace)
      .writes("the page", observation.html)
      .writes("--report", observation.report);
}

FileGuard& FileGuard::writes_model(std::string name, fs::path path) {
  if (!path.empty()) outputs_.push_back({std::move(name), std::move(path), true});
  return *this;
}

FileGuard& FileGuard::writes_adapter(const fs::path& folder) {
  if (folder.empty()) return *this;
  // It may take the place of the one that it was made from.
  std::erase_if(inputs_,
                [&](const File& input) { return is_same_file(input.path, folder / io::peft_weights_file); });
  return writes("the adapter", folder / io::peft_weights_file)
      .writes("the adapter", folder / io::peft_config_file);
}

FileGuard& FileGuard::reads(const Dataset& data) {
  // A path may hold '=' too, so whatever could be the FILE of NAME=FILE counts.
  for (const std::string& argument : data.files) {
    reads("data", argument);
    for (std::size_t at = argument.find('='); at != std::string::npos; at = argument.find('=', at + 1))
      reads("data", argument.substr(at + 1));
  }
  return *this;
}

void FileGuard::check() const {
  // Finding a model's data files means parsing it, which most jobs can do without.
  std::error_code ignored;
  if (std::ranges::any_of(outputs_, [&](const File& file) { return fs::exists(file.path, ignored); }))
    check_inputs_stay();
  check_outputs_differ();
}

void FileGuard::check_inputs_stay() const {
  const auto refuse_replacing = [](const File& output, std::string_view name, const fs::path& input) {
    refuse("writing {} to {} would replace the job's own {}, {}; choose another path", output.name,
           quote(output.path.string()), name, quote(input.string()));
  };
  for (const File& input : inputs_) {
    const std::vector<fs::path> weights =
        input.is_model ? graph::data_files_of(input.path) : std::vector<fs::path>{};
    for (const File& output : outputs_) {
      const bool is_same = is_same_file(output.path, input.path);
      if (is_same && !(input.is_model && output.is_model)) refuse_replacing(output, input.name, input.path);
      for (const fs::path& data : weights) {
        if (is_same_file(output.path, data) || (output.is_model && !is_same && is_data_of(output.path, data)))
          refuse_replacing(output, "weights", data);
      }
    }
  }
}

void FileGuard::check_outputs_differ() const {
  std::map<fs::path, const File*> taken;
  for (const File& output : outputs_) {
    const fs::path entry = io::entry_written_by(output.path);
    if (entry.empty()) continue;
    if (const auto [other, is_new] = taken.emplace(entry, &output); !is_new) {
      refuse("{} and {} would both be written to {}; choose another path", other->second->name, output.name,
             quote(output.path.string()));
    }
  }
}

}  // namespace troupe::modeling
