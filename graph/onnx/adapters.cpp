#include "graph/onnx/adapters.h"

#include <cmath>
#include <random>

#include "graph/onnx/module_paths.h"
#include "graph/onnx/module_weights.h"
#include "graph/onnx/weight_products.h"
#include "graph/pattern.h"
#include "io/checksum.h"
#include "io/conversion.h"
#include "io/peft_folder.h"
#include "io/sources.h"

namespace troupe::graph {
namespace importer {
namespace {

/// As PEFT starts A: uniform within 1 / sqrt(inputs). The module's name seeds it.
io::StoredTensor first_down_weights(const std::string& module, const Shape& shape) {
  const auto draw = [=] {
    std::mt19937 random{io::checksum_of(module)};
    const Tensor tensor{{ElementType::float32, shape}};
    for (float& value : tensor.values<float>())
      value = (static_cast<float>(random() >> 8U) * 0x1p-23F - 1) / std::sqrt(static_cast<float>(shape[1]));
    return io::stored(tensor).read;
  };
  return {{ElementType::float32, shape}, io::deferred(draw)};
}

bool is_target(const std::string& pattern, const WeightProduct& product, const ModelNode& node) {
  return std::ranges::any_of(
      std::array{&product.module, &node.module_path, &node.name}, [&](const std::string* label) {
        return pattern_matches(pattern, *label) || pattern_matches("*." + pattern, *label);
      });
}

/// A wrapper around the exported module puts its own name before every path, and a part lacks its owner's.
bool names_same_module(const std::string& one, const std::string& other) {
  return ('.' + one).ends_with('.' + other) || other.ends_with('.' + one);
}

/// PEFT would save and load the table and the projection as two modules, and so untie them.
bool is_tied_table(const OnnxModel& model, ParameterIndex parameter) {
  return std::ranges::count(find_tables(model), parameter) > 0 &&
         std::ranges::count(find_weight_products(model), parameter, &WeightProduct::weight) > 0;
}

class AdapterMaker {
 public:
  explicit AdapterMaker(OnnxModel& model) : model_(model), products_(find_weight_products(model)) {
    // Products of one module with different weights go by their nodes' names.
    const std::vector<bool> is_ambiguous = transformed(products_, [&](const WeightProduct& product) {
      return std::ranges::any_of(products_, [&](const WeightProduct& other) {
        return other.module == product.module && !other.has_weight_of(product);
      });
    });
    for (std::size_t place = 0; place < products_.size(); ++place) {
      if (is_ambiguous[place]) products_[place].module = model.nodes[products_[place].step].name;
    }
  }

  void add_new(const LoraOptions& lora) {
    std::set<std::size_t> targets;
    for (const std::string& pattern : lora.targets) {
      bool is_found = false;
      for (const WeightProduct& product : products_) {
        if (!is_target(pattern, product, model_.nodes[product.step])) continue;
        targets.insert(product.step);
        is_found = true;
      }
      if (!is_found)
        refuse("--lora-targets {} matches no product with a weight; the model has {}", quote(pattern),
               quote_all(modules()));
    }
    for (const WeightProduct& product : products_) {
      if (targets.empty() ? product.is_output_projection : !targets.contains(product.step)) continue;
      const TensorType up{ElementType::float32, {product.outputs, lora.rank}};
      add(product, {first_down_weights(product.module, {lora.rank, product.inputs}),
                    {up, io::read_zeros},
                    lora.alpha.value_or(lora.rank)});
    }
    if (model_.adapters.empty())
      refuse(
          "the model has no product with a weight to adapt, but for any output projection; give "
          "--lora-targets");
  }

  void add_stored(const io::PeftAdapter& stored) {
    for (const auto& [module, pair] : stored.pairs) {
      const std::string own = counterpart(module, modules());
      for (WeightProduct product : products_) {
        if (std::exchange(product.module, module) == own) add(product, pair);
      }
    }
    const std::map<std::string, ModuleWeight> weights = find_module_weights(model_);
    const auto names = transformed(weights, [](const auto& entry) { return entry.first; });
    for (const auto& [name, tensor] : stored.replacements)
      replace(weights.at(counterpart(name, names)), tensor, stored.frozen.contains(name));
  }

 private:
  std::vector<std::string> modules() const { return transformed(products_, &WeightProduct::module); }

  static std::string counterpart(const std::string& stored, const std::vector<std::string>& names) {
    if (std::ranges::count(names, stored) > 0) return stored;
    std::set<std::string> found;
    std::ranges::copy_if(names, std::inserter(found, found.end()),
                         [&](const std::string& name) { return names_same_module(name, stored); });
    if (found.size() != 1)
      refuse("the adapter is for {}, and the model has {}: {}", quote(stored),
             found.empty() ? "none of that name" : "several", quote_all(names, 4));
    return *found.begin();
  }

  ParameterIndex parameter_for(const std::string& module, std::string_view part,
                               const io::StoredTensor& tensor) {
    const std::string name = fmt::format("{}.{}.weight", module, part);
    const auto [entry, is_new] = indices_.try_emplace(name, model_.parameters.size());
    if (is_new) {
      const io::StoredTensor single = io::converted(tensor, ElementType::float32);
      model_.parameters.push_back(
          {.name = name, .type = single.type, .read = single.read, .declared = true, .in_adapter = true});
    }
    return entry->second;
  }

  void add(const WeightProduct& product, const io::PeftAdapter::Pair& pair) {
    if (pair.down.type.shape[1] != product.inputs || pair.up.type.shape[0] != product.outputs) {
      refuse("the adapter of {} takes {} numbers and gives {}, but the model's product takes {} and gives {}",
             quote(product.module), pair.down.type.shape[1], pair.up.type.shape[0], product.inputs,
             product.outputs);
    }
    model_.adapters[product.step] = {product.module,
                                     parameter_for(product.module, "lora_A", pair.down),
                                     parameter_for(product.module, "lora_B", pair.up),
                                     pair.alpha,
                                     product.owns_weight ? product.weight : std::nullopt,
                                     product.has_inputs_first};
  }

  void replace(const ModuleWeight& weight, io::StoredTensor tensor, bool is_frozen) {
    ModelParameter& parameter = model_.parameters[weight.parameter];
    if (weight.is_transposed && tensor.type.shape.size() == 2) tensor = transposed(tensor);
    if (tensor.type.shape != parameter.type.shape)
      refuse("{} does not have the shape of the model's {}", tensor.origin, quote(parameter.name));
    if (!is_frozen && is_tied_table(model_, weight.parameter))
      refuse("the adapter replaces {}, which the model has tied to its output projection",
             quote(parameter.name));
    parameter.read = io::converted(tensor, parameter.type.element).read;
    parameter.in_adapter = parameter.declared = true;
    parameter.learnable = !is_frozen;
  }

  OnnxModel& model_;
  std::vector<WeightProduct> products_;
  std::map<std::string, ParameterIndex> indices_;
};

void require_agreement(const LoraOptions& lora, const io::PeftAdapter& stored) {
  for (const auto& [module, pair] : stored.pairs) {
    if ((lora.rank != 0 && lora.rank != pair.down.type.shape[0]) ||
        lora.alpha.value_or(pair.alpha) != pair.alpha) {
      refuse("the adapter has the rank {} and the alpha {}; leave --lora-rank and --lora-alpha out",
             pair.down.type.shape[0], pair.alpha);
    }
  }
  if (!lora.targets.empty()) refuse("an adapter has its own targets; leave --lora-targets out");
}

bool is_frozen_in_adapter(const ModelParameter& parameter) {
  return parameter.in_adapter && !parameter.learnable;
}

/// Those of the modules that have any changed parameter, since PEFT saves a module whole.
std::map<std::string, ModuleWeight> replacements_in(const OnnxModel& model, std::vector<bool> changed) {
  if (model.adapters.empty()) refuse("the model has no adapter to save; give --lora-rank");
  for (const auto& [step, adapter] : model.adapters) changed[adapter.down] = changed[adapter.up] = false;
  std::set<std::string, std::less<>> modules;
  for (const auto& [name, weight] : module_weights_of(model, changed)) {
    if (is_frozen_in_adapter(model.parameters[weight.parameter])) continue;
    if (is_tied_table(model, weight.parameter))
      refuse("PEFT's folder cannot hold {}, which is tied to the output projection; give --save",
             quote(name));
    modules.emplace(owner_of(name));
  }
  for (const auto& [step, adapter] : model.adapters) {
    if (modules.contains(adapter.module))
      refuse("PEFT's folder cannot hold {} both whole and as an adapter", quote(adapter.module));
  }
  std::map<std::string, ModuleWeight> weights = find_module_weights(model);
  std::erase_if(weights, [&](const auto& entry) {
    return !modules.contains(owner_of(entry.first)) &&
           !is_frozen_in_adapter(model.parameters[entry.second.parameter]);
  });
  return weights;
}

}  // namespace

void add_adapters(OnnxModel& model, const LoadOptions& options) {
  const LoraOptions& lora = options.lora;
  constexpr int lora_rank_max = 1 << 16;
  if (lora.rank < 0 || lora.rank > lora_rank_max) refuse("the rank of an adapter cannot be {}", lora.rank);
  if (!std::isfinite(lora.alpha.value_or(0))) refuse("the alpha of an adapter cannot be {}", *lora.alpha);
  model.adapter_dropout = lora.dropout.value_or(0);
  if (!options.adapter.empty()) {
    const io::PeftAdapter stored = io::read_peft_folder(options.adapter);
    require_agreement(lora, stored);
    AdapterMaker{model}.add_stored(stored);
    model.adapter_dropout = lora.dropout.value_or(stored.dropout);
    model.adapter_config = stored.config;
  } else if (lora.rank > 0) {
    AdapterMaker{model}.add_new(lora);
  } else if (lora.alpha || lora.dropout || !lora.targets.empty()) {
    refuse("adapters need a rank; give --lora-rank");
  }
  if (std::isnan(model.adapter_dropout) || model.adapter_dropout < 0 || model.adapter_dropout >= 1)
    refuse("the dropout of an adapter cannot be {}", model.adapter_dropout);
}

Value with_branch(Value result, const Call& call, Value down, Value up, double alpha, double dropout) {
  Value x = call[0];
  if (dropout > 0) x = only_where(less_equal(dropout, call.uniform(x.shape())), x * (1 / (1 - dropout)));
  const auto turned = [&](Value weight) { return swap_axes(cast(weight, x.element()), 0, 1); };
  return matmul(matmul(x, turned(down)) * (alpha / static_cast<double>(down.size(0))), turned(up), result);
}

}  // namespace importer

void check_adapter(const Model& model, const std::filesystem::path& folder, const TrainedContents& contents) {
  importer::replacements_in(dynamic_cast<const importer::OnnxModel&>(model),
                            importer::changed_in(model, contents));
  io::check_peft_folder(folder);
}

void save_adapter(const Model& model, const std::filesystem::path& folder, const TrainedContents& contents) {
  using namespace importer;
  const auto& file = dynamic_cast<const OnnxModel&>(model);
  const auto present = [&](ParameterIndex index) {
    return present_contents(model.parameters[index], contents(index));
  };
  io::PeftAdapter stored{.dropout = file.adapter_dropout, .config = file.adapter_config};
  for (const auto& [name, weight] : replacements_in(file, changed_in(model, contents))) {
    stored.replacements[name] =
        weight.is_transposed ? transposed(present(weight.parameter)) : present(weight.parameter);
    if (is_frozen_in_adapter(model.parameters[weight.parameter])) stored.frozen.insert(name);
  }
  for (const auto& [step, adapter] : file.adapters)
    stored.pairs[adapter.module] = {present(adapter.down), present(adapter.up), adapter.alpha};
  io::write_peft_folder(folder, stored);
}

}  // namespace troupe::graph
