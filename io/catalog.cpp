#include "io/catalog.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/errors.h"
#include "base/lists.h"
#include "base/text.h"
#include "io/file.h"
#include "io/format.h"
#include "io/npy.h"
#include "io/npz.h"
#include "io/safetensors.h"
#include "io/tensor_proto.h"

namespace troupe::io {
namespace {

[[noreturn]] void refuse_format(const std::filesystem::path& path, std::string_view wanted) {
  const InputFile file{path};  // That it is missing or a folder is the better explanation.
  refuse("{} is not named as {} file", quote(file.path().string()), wanted);
}

bool holds_one_tensor(Format format) { return format == Format::npy || format == Format::tensor_proto; }

struct DataArgument {
  std::string name;
  std::filesystem::path path;
};

/// Names and paths may both hold '=', as in "lr=0.1/data.npz", so what exists decides where to split.
DataArgument split_data_argument(const std::string& argument) {
  const std::size_t first = argument.find('=');
  std::error_code ignored;
  if (first == std::string::npos || std::filesystem::exists(argument, ignored)) return {"", argument};
  std::size_t equals = first;
  while (equals != std::string::npos && !std::filesystem::exists(argument.substr(equals + 1), ignored)) {
    equals = argument.find('=', equals + 1);
  }
  if (equals == std::string::npos) equals = first;
  return {argument.substr(0, equals), argument.substr(equals + 1)};
}

}  // namespace

void Catalog::add(const std::string& name, Opener open, const std::string& source) {
  const auto [entry, added] = entries_.try_emplace(name, Entry{std::move(open), source});
  if (!added) refuse("{} is given twice, in {} and in {}", quote(name), entry->second.source, source);
}

void Catalog::add(const Catalog& other) {
  for (const auto& [name, entry] : other.entries_) add(name, entry.open, entry.source);
}

std::vector<std::string> Catalog::names() const {
  return transformed(entries_, [](const auto& entry) { return entry.first; });
}

StoredTensor Catalog::at(std::string_view name) const {
  return select({{std::string{name}}}).begin()->second;
}

StoredTensors Catalog::select(std::span<const std::string> wanted) const {
  std::vector<std::string> missing;
  std::ranges::copy_if(wanted, std::back_inserter(missing),
                       [&](const std::string& name) { return !contains(name); });
  if (!missing.empty()) {
    std::set<std::string> sources;
    for (const auto& [name, entry] : entries_) sources.insert(entry.source);
    refuse("{} lacks {}; it has {}", sources.size() == 1 ? *sources.begin() : "the data", quote_all(missing),
           quote_all(names(), 40));
  }
  StoredTensors tensors;
  for (const std::string& name : wanted) tensors.emplace(name, entries_.at(name).open());
  return tensors;
}

Catalog open_tensors(const std::filesystem::path& path) {
  const Format format = format_of(path);
  if (format == Format::npz) return open_npz(path);
  if (format == Format::safetensors) return open_safetensors(path);
  refuse_format(path, "an .npz or .safetensors");
}

StoredTensor open_tensor(const std::filesystem::path& path) {
  const Format format = format_of(path);
  if (format == Format::npy) return open_npy(path);
  if (format == Format::tensor_proto) return open_tensor_proto(path);
  refuse_format(path, "an .npy or .pb");
}

Catalog open_data(std::span<const std::string> arguments, std::span<const std::string> input_names,
                  std::span<const std::string> other_names) {
  std::vector<std::string> known{input_names.begin(), input_names.end()};
  known.insert(known.end(), other_names.begin(), other_names.end());
  Catalog catalog;
  for (const std::string& argument : arguments) {
    const auto [name, path] = split_data_argument(argument);
    const std::string source = quote(path.string());
    const Format format = format_of(path);
    if (format == Format::unknown) refuse_format(path, "an .npz, .safetensors, .npy or .pb");
    if (!holds_one_tensor(format)) {
      const Catalog tensors = open_tensors(path);
      if (!name.empty()) refuse("{} names its own tensors; leave out {}", source, quote(name + "="));
      catalog.add(tensors);
      continue;
    }
    if (name.empty() && input_names.size() != 1) {
      refuse("write NAME=FILE to say which input {} is; the model's inputs are {}", source,
             quote_all(input_names));
    }
    catalog.add(
        name.empty() ? input_names.front() : name, [tensor = open_tensor(path)] { return tensor; }, source);
    if (!name.empty() && std::ranges::count(known, name) == 0)
      refuse("{} is given as {}, but this job takes only {}", source, quote(name), quote_all(known));
  }
  return catalog;
}

}  // namespace troupe::io
