#include "io/peft_folder.h"

#include <nlohmann/json.hpp>

#include <cmath>

#include "base/errors.h"
#include "base/text.h"
#include "io/catalog.h"
#include "io/sources.h"
#include "io/tensor_writer.h"

namespace troupe::io {
namespace {

constexpr std::string_view peft_prefix = "base_model.model.";
constexpr std::string_view down_suffix = ".lora_A.weight";
constexpr std::string_view up_suffix = ".lora_B.weight";
constexpr std::string_view wrapped = ".base_layer";  // An adapted module's own weights are in this.

/// Null, false and what is empty all leave a feature off.
bool is_on(const nlohmann::json& config, const char* key) {
  return config.contains(key) && !config[key].empty() && config[key] != false;
}

void require_plain_lora(const nlohmann::json& config) {
  if (config.at("peft_type") != "LORA")
    refuse("it is of the type {}, and troupe takes only LORA", config["peft_type"].dump());
  for (const char* key : {"use_dora", "use_qalora", "lora_bias", "layer_replication", "target_parameters",
                          "trainable_token_indices", "alora_invocation_tokens", "arrow_config"}) {
    if (is_on(config, key)) refuse("it has {}, which troupe does not support", key);
  }
  const nlohmann::json start = config.value("init_lora_weights", nlohmann::json{});
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal")
    refuse("it was started with {}, which changes the base weights too; have PEFT convert it", start.dump());
}

/// PEFT takes the keys as regular expressions, and writes them as modules' paths or their endings.
double alpha_of(const std::string& module, const nlohmann::json& config) {
  if (!is_on(config, "alpha_pattern")) return config.at("lora_alpha");
  for (const auto& [key, alpha] : config["alpha_pattern"].items()) {
    if (key.find_first_of("*+?[(|\\$") != std::string::npos)
      refuse("its alpha_pattern has {}, and troupe takes only the names of modules there", quote(key));
    if ('^' + module == key || ('.' + module).ends_with('.' + key)) return alpha;
  }
  return config.at("lora_alpha");
}

PeftAdapter::Pair pair_of(const std::string& module, const Catalog& tensors, const nlohmann::json& config) {
  PeftAdapter::Pair pair{tensors.at(fmt::format("{}{}{}", peft_prefix, module, down_suffix)),
                         tensors.at(fmt::format("{}{}{}", peft_prefix, module, up_suffix)),
                         alpha_of(module, config)};
  const Shape& down = pair.down.type.shape;
  const Shape& up = pair.up.type.shape;
  if (down.size() != 2 || up.size() != 2 || down[0] != up[1] || down[0] == 0)
    refuse("{} has {} and {}, which are no matrices of one rank", quote(module), to_string(down),
           to_string(up));
  if (is_on(config, "use_rslora")) pair.alpha *= std::sqrt(static_cast<double>(down[0]));
  return pair;
}

std::string module_of(const std::string& weight) { return weight.substr(0, weight.rfind('.')); }

bool is_trained_whole(const std::string& weight, const nlohmann::json& config) {
  if (weight.ends_with(".bias") && config.value("bias", "none") != "none") return true;
  return is_on(config, "modules_to_save") &&
         std::ranges::any_of(config["modules_to_save"], [&](const nlohmann::json& module) {
           return weight.find(module.get<std::string>() + '.') != std::string::npos;
         });
}

std::string config_of(const PeftAdapter& adapter) {
  const auto rank_of = [](const PeftAdapter::Pair& pair) { return pair.down.type.shape[0]; };
  const PeftAdapter::Pair& first = adapter.pairs.begin()->second;
  nlohmann::json config = nlohmann::json::parse(adapter.config);
  config.update({{"peft_type", "LORA"},
                 {"r", rank_of(first)},
                 {"lora_alpha", first.alpha},
                 {"lora_dropout", adapter.dropout},
                 {"use_rslora", false},
                 {"bias", "none"},
                 {"layers_to_transform", nullptr},
                 {"layers_pattern", nullptr},
                 {"modules_to_save", nullptr}});
  config["target_modules"] = nlohmann::json::array();
  config["rank_pattern"] = config["alpha_pattern"] = nlohmann::json::object();
  for (const auto& [module, pair] : adapter.pairs) {
    config["target_modules"].push_back(module);
    if (rank_of(pair) != rank_of(first)) config["rank_pattern"]['^' + module] = rank_of(pair);
    if (pair.alpha != first.alpha) config["alpha_pattern"]['^' + module] = pair.alpha;
  }
  std::set<std::string> saved;
  for (const auto& [name, tensor] : adapter.replacements) {
    if (!adapter.frozen.contains(name)) saved.insert(module_of(name));
  }
  if (!saved.empty()) config["modules_to_save"] = saved;
  return config.dump(2) + '\n';
}

}  // namespace

PeftAdapter read_peft_folder(const std::filesystem::path& folder) try {
  PeftAdapter adapter{.config = read_text(folder / peft_config_file)};
  const nlohmann::json config = nlohmann::json::parse(adapter.config);
  require_plain_lora(config);
  adapter.dropout = config.value("lora_dropout", 0.0);
  const Catalog tensors = open_tensors(folder / peft_weights_file);
  for (const std::string& key : tensors.names()) {
    const bool is_pair = key.ends_with(down_suffix) || key.ends_with(up_suffix);
    if (!key.starts_with(peft_prefix) || (!is_pair && key.find(".lora_") != std::string::npos))
      refuse("it has {}, and troupe adapts only linear layers", quote(key));
    std::string name = key.substr(peft_prefix.size());
    if (is_pair) {
      name.resize(name.size() - down_suffix.size());
      adapter.pairs[name] = pair_of(name, tensors, config);
    } else {
      if (const std::size_t place = name.rfind(wrapped); place != std::string::npos)
        name.erase(place, wrapped.size());
      adapter.replacements[name] = tensors.at(key);
      if (!is_trained_whole(name, config)) adapter.frozen.insert(name);
    }
  }
  if (adapter.pairs.empty()) refuse("it adapts no module");
  return adapter;
} catch (const nlohmann::json::exception& error) {
  refuse("the adapter {} has a damaged {}: {}", quote(folder.string()), peft_config_file,
         printable(error.what()));
} catch (const Refusal& refusal) {
  refuse("the adapter {} cannot be used: {}", quote(folder.string()), refusal.what());
}

void write_peft_folder(const std::filesystem::path& folder, const PeftAdapter& adapter) {
  StoredTensors tensors;
  for (const auto& [module, pair] : adapter.pairs) {
    tensors[fmt::format("{}{}{}", peft_prefix, module, down_suffix)] = pair.down;
    tensors[fmt::format("{}{}{}", peft_prefix, module, up_suffix)] = pair.up;
  }
  for (const auto& [name, tensor] : adapter.replacements) {
    const std::string module = module_of(name);
    tensors[fmt::format("{}{}{}{}", peft_prefix, module, adapter.pairs.contains(module) ? wrapped : "",
                        name.substr(module.size()))] = tensor;
  }
  std::error_code ignored;  // Opening the file says why.
  std::filesystem::create_directories(folder, ignored);
  OutputFile config{folder / peft_config_file};
  config.write(0, config_of(adapter));
  write_tensors(folder / peft_weights_file, std::move(tensors));
  config.commit();
}

void check_peft_folder(const std::filesystem::path& folder) {
  std::filesystem::path nearest = std::filesystem::absolute(folder);
  for (std::error_code ignored; !std::filesystem::exists(nearest, ignored);) nearest = nearest.parent_path();
  const OutputFile can_be_made{nearest / peft_config_file};
}

}  // namespace troupe::io
