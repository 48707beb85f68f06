#pragma once

#include <filesystem>
#include <set>

#include "io/stored_tensor.h"

// Low-rank adapters, as Hugging Face's PEFT stores them.
namespace troupe::io {

inline constexpr std::string_view peft_config_file = "adapter_config.json";
inline constexpr std::string_view peft_weights_file = "adapter_model.safetensors";

struct PeftAdapter {
  /// It adds alpha / rank times `up` times `down` to a module's weight.
  struct Pair {
    StoredTensor down;  ///< A, as [rank, inputs].
    StoredTensor up;    ///< B, as [outputs, rank].
    double alpha = 1;
  };

  std::map<std::string, Pair> pairs;  ///< By module.
  StoredTensors replacements;         ///< The weights of the modules that are saved whole.
  std::set<std::string>
      frozen;  ///< Those of them that PEFT stores but does not train, such as a resized table.
  double dropout = 0;
  std::string config = "{}";  ///< As it was read, so that writing keeps what troupe does not know of.
};

/// Throws Refusal for any other method than plain LoRA.
PeftAdapter read_peft_folder(const std::filesystem::path& folder);

/// Makes the folder if need be. Other files in it stay.
void write_peft_folder(const std::filesystem::path& folder, const PeftAdapter& adapter);

/// Throws Refusal if that is sure to fail. It leaves nothing behind.
void check_peft_folder(const std::filesystem::path& folder);

}  // namespace troupe::io
