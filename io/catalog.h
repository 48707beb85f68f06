#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/stored_tensor.h"

namespace troupe::io {

/// The tensors that some files offer, by name. An entry is examined only when it is asked for, so a file may
/// hold other things besides.
class Catalog {
 public:
  using Opener = std::function<StoredTensor()>;

  /// Throws Refusal if the name is taken. `source` says where the entry comes from, for messages.
  void add(const std::string& name, Opener open, const std::string& source);
  void add(const Catalog& other);

  bool contains(std::string_view name) const { return entries_.contains(name); }
  std::vector<std::string> names() const;

  /// Throws Refusal for an entry that is no usable tensor, and for a missing one, listing those present.
  StoredTensor at(std::string_view name) const;

  /// As `at`, with all that are missing in one refusal.
  StoredTensors select(std::span<const std::string> wanted) const;

 private:
  struct Entry {
    Opener open;
    std::string source;
  };
  std::map<std::string, Entry, std::less<>> entries_;
};

/// Opens an .npz or .safetensors file.
Catalog open_tensors(const std::filesystem::path& path);

/// Opens an .npy or .pb file.
StoredTensor open_tensor(const std::filesystem::path& path);

/// Opens what a command line gives as data. Each argument is an .npz or .safetensors file, or NAME=FILE with
/// an .npy or .pb file. NAME= may be left out if there is just one of `input_names`. A NAME that is
/// neither among those nor among `other_names` is refused.
Catalog open_data(std::span<const std::string> arguments, std::span<const std::string> input_names,
                  std::span<const std::string> other_names = {});

}  // namespace troupe::io
