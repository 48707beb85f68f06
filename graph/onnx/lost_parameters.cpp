// Finds the parameters that the newer exporter's optimizer has removed along with their calls. The signature
// also lists parameters that are unused or are another's second name, so a trace of the call must remain.

#include <algorithm>

#include "base/text.h"
#include "graph/onnx/copies.h"
#include "graph/onnx/module_paths.h"
#include "graph/onnx/torch_metadata.h"

namespace troupe::graph::importer {
namespace {

constexpr std::string_view way_out = "export with optimize=False or dynamo=False";

/// Between a layer and the end of its branch there are only an activation and the like.
constexpr int branch_length_max = 8;

/// As "experts.0.fc.weight" and "experts.1.fc.weight" are.
bool are_siblings(std::string_view one, std::string_view other) {
  const std::vector<std::string_view> parts = split(one, '.');
  const std::vector<std::string_view> others = split(other, '.');
  if (parts.size() != others.size()) return false;
  int differences = 0;
  for (std::size_t part = 0; part < parts.size(); ++part) differences += parts[part] != others[part] ? 1 : 0;
  return differences == 1 && (parts.back() == others.back() || parts.size() == 1);
}

class LostParameterFinder {
 public:
  LostParameterFinder(const Initializers& initializers, std::vector<std::string> missing, Copies& copies)
      : initializers_(initializers), missing_(std::move(missing)), copies_(copies) {
    for (const onnx::NodeProto* node : initializers.nodes()) {
      paths_.insert(module_path_of(*node));
      for (const std::string& output : node->output()) producers_[output] = node;
      if (const std::optional<FxCall> fx = fx_call_of(*node)) calls_.insert(fx->name);
    }
    for (Copy& copy : copies) {
      if (copy.provenance.kind != Provenance::Kind::parameter) continue;
      for (const Reading reading : copy.readings) parameters_[reading.node] = &copy;
    }
  }

  void run() {
    for (const onnx::NodeProto* node : initializers_.nodes()) {
      const std::optional<FxCall> fx = fx_call_of(*node);
      if (!fx) continue;
      for (const std::string& value : fx->values) {
        if (!is_gone(value)) continue;
        for (const std::string& input : node->input()) {
          if (!producers_.contains(input)) continue;
          if (without_number(input) == without_number(value)) {
            note_merged_call(producers_.at(input));
          } else if (std::ranges::count(fx->arguments, '%' + value) > 0) {
            note_dropped_call(value, {module_path_of(*node), module_path_of(*producers_.at(input))});
          }
        }
      }
    }
    for (const std::string& output : signature_outputs(initializers_.model().graph())) {
      if (is_gone(output)) note_dropped_call(output, {""});
    }
  }

 private:
  bool is_gone(const std::string& value) const {
    return !calls_.contains(value) && !producers_.contains(value) && initializers_.find(value) == nullptr;
  }

  bool is_called(std::string_view module) const {
    return std::ranges::any_of(paths_, [&](const std::string& path) { return is_within(path, module); });
  }

  /// Two calls became one, as those of equal layers on one input do.
  void note_merged_call(const onnx::NodeProto* node) {
    for (int length = 0; !parameters_.contains(node); ++length) {
      if (length == branch_length_max || node->input_size() == 0 || !producers_.contains(node->input(0)))
        return;
      node = producers_.at(node->input(0));
    }
    Copy& kept = *parameters_.at(node);
    const bool is_table = node->op_type() == "Gather";  // Tables have second names all the time.
    if (is_table || !could_be_merged(initializers_, kept)) return;
    for (const std::string& name : missing_) {
      const std::string_view owner = owner_of(name);
      if (!are_siblings(name, kept.provenance.name) || (!owner.empty() && is_called(owner))) continue;
      kept.provenance.obstacle = fmt::format(
          "the exporter has dropped the layer of {}, which started out the same as that of {}; {}",
          quote(name), quote(kept.provenance.name), way_out);
      return;
    }
  }

  /// A product with 1 or a sum with 0 is dropped, even if that number is a parameter.
  void note_dropped_call(std::string_view value, const std::vector<std::string>& neighbours) {
    const std::string_view function = without_number(value);
    if (function != "mul" && function != "div" && function != "add" && function != "sub") return;
    for (const std::string& name : missing_) {
      const auto is_near = [&](const std::string& path) { return is_within(path, owner_of(name)); };
      if (name.ends_with("weight") || name.ends_with("bias") || std::ranges::none_of(neighbours, is_near))
        continue;
      const auto first = std::ranges::find(copies_, Provenance::Kind::parameter,
                                           [](const Copy& copy) { return copy.provenance.kind; });
      if (first == copies_.end()) return;
      first->provenance.obstacle =
          fmt::format("the exporter has dropped the parameter {}, since its first value changes nothing; {}",
                      quote(name), way_out);
      return;
    }
  }

  const Initializers& initializers_;
  const std::vector<std::string> missing_;
  Copies& copies_;
  std::set<std::string> paths_;
  std::set<std::string> calls_;
  std::unordered_map<std::string, const onnx::NodeProto*> producers_;
  std::unordered_map<const onnx::NodeProto*, Copy*> parameters_;  ///< One that each node reads.
};

}  // namespace

void note_lost_parameters(const Initializers& initializers, std::vector<std::string> missing,
                          Copies& copies) {
  if (!missing.empty()) LostParameterFinder{initializers, std::move(missing), copies}.run();
}

}  // namespace troupe::graph::importer
