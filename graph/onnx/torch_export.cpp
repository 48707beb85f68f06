// Finds the module's tensors in a file from PyTorch's newer exporter. Its optimizer folds small parameters
// into new constants and merges those that are equal, but each node still records what its call was given.

#include <algorithm>
#include <charconv>
#include <deque>

#include "base/text.h"
#include "graph/onnx/copies.h"
#include "graph/onnx/equality.h"
#include "graph/onnx/module_paths.h"
#include "graph/onnx/torch_metadata.h"
#include "graph/onnx/wire.h"

namespace troupe::graph::importer {
namespace {

using Entries = std::vector<const SignatureEntry*>;

bool is_one_of(std::string_view word, std::string_view list) {
  return std::ranges::count(split(list, ' '), word) > 0;
}

class CopyFinder {
 public:
  explicit CopyFinder(const Initializers& initializers)
      : initializers_(initializers),
        signature_(initializers.model().graph()),
        folded_(folded_values(initializers.model().graph())) {}

  Copies run() && {
    collect_uses();
    for (const auto& [name, call] : calls_) match_arguments(call);
    for (const onnx::TensorProto* storage : initializers_.all()) {
      for (const SignatureEntry* source : sources_of(storage)) accounted_.insert(source);
    }
    for (const SignatureEntry& entry : signature_.entries()) {
      if (entry.is_parameter && !aliases_.contains(owner_of(entry.target)))
        owned_[std::string{owner_of(entry.target)}].push_back(&entry);
    }
    Copies copies;
    for (onnx::TensorProto* storage : initializers_.all()) add_copies(storage, copies);
    std::vector<std::string> missing;
    for (const auto& [path, entries] : owned_) {
      for (const SignatureEntry* entry : entries) {
        if (!accounted_.contains(entry)) missing.push_back(entry->target);
      }
    }
    note_lost_parameters(initializers_, std::move(missing), copies);
    return copies;
  }

 private:
  /// One reading, before those of one tensor are gathered.
  struct Use {
    Copy copy;
    std::size_t node = 0;  ///< Its place among the file's.
  };

  struct Call {
    FxCall fx;
    std::vector<Use*> uses;
  };

  void collect_uses() {
    for (onnx::NodeProto* node : initializers_.nodes()) {
      paths_.push_back(module_path_of(*node));
      const std::optional<FxCall> fx = signature_.entries().empty() ? std::nullopt : fx_call_of(*node);
      for (int position = 0; position < node->input_size(); ++position) {
        onnx::TensorProto* storage = initializers_.find(node->input(position));
        const bool reads_values =
            !is_one_of(node->op_type(), "Shape Size") && (node->op_type() != "CastLike" || position == 0);
        if (storage == nullptr || !reads_values) continue;
        Use& use = uses_[storage].emplace_back(
            Use{{storage, storage->name(), {{node, position}}}, paths_.size() - 1});
        if (fx) calls_.try_emplace(fx->name, Call{*fx}).first->second.uses.push_back(&use);
      }
    }
  }

  /// The tensors of the signature that an initializer is, or was folded from.
  Entries sources_of(const onnx::TensorProto* storage) const {
    if (const SignatureEntry* entry = signature_.target(storage->name())) return {entry};
    Entries sources;
    if (const auto found = folded_.find(storage->name()); found != folded_.end()) {
      for (const std::string& name : found->second) {
        if (const SignatureEntry* entry = signature_.target(name)) sources.push_back(entry);
      }
    }
    return sources;
  }

  static bool has_parameter(const Entries& entries) {
    return std::ranges::any_of(entries, &SignatureEntry::is_parameter);
  }

  static void assign(Copy& copy, const SignatureEntry& entry) {
    copy.key = copy.provenance.name = entry.target;
    copy.provenance.kind = entry.is_parameter ? Provenance::Kind::parameter : Provenance::Kind::buffer;
  }

  /// For a tensor that was made from several.
  static void assign_all(Copy& copy, const Entries& entries, std::size_t ordinal) {
    copy.key = std::to_string(ordinal);
    for (const SignatureEntry* entry : entries) copy.key += ' ' + entry->target;
    copy.provenance.kind = has_parameter(entries) ? Provenance::Kind::parameter : Provenance::Kind::buffer;
  }

  static void assign_constant(Copy& copy) {
    copy.key = "a constant";
    copy.provenance.kind = Provenance::Kind::buffer;
  }

  /// Whether the exporter gave the node an input that the call has no argument for.
  static bool is_filler(const Copy& copy, const FxCall& fx) {
    const auto [node, position] = copy.readings.front();
    if (has_optional_bias(*node)) return position == 2 && !fx.is_batch_normalization() && fx.bias() == "None";
    return node->op_type() == "InstanceNormalization" && fx.function.ends_with("group_norm");
  }

  bool could_be_argument(const Copy& copy) const {
    return !sources_of(copy.storage).empty() ||
           (!folded_.contains(copy.name) && initializers_.count(copy.storage) > 1);
  }

  void match_arguments(const Call& call) {
    Entries given;
    for (const std::string& value : call.fx.values) {
      if (const SignatureEntry* entry = signature_.placeholder(value)) given.push_back(entry);
    }
    accounted_.insert(given.begin(), given.end());
    const std::string& path = paths_[call.uses.front()->node];
    for (const SignatureEntry* entry : given) {
      if (entry->is_parameter && !is_within(owner_of(entry->target), path)) aliases_.insert(path);
    }
    // Nodes read a bias last.
    const bool starts_with_bias = call.fx.function == "addmm" && is_placeholder(call.fx.argument(0));
    if (starts_with_bias && !given.empty()) std::ranges::rotate(given, given.begin() + 1);

    std::vector<Copy*> open;
    Entries left = given;
    for (Use* use : call.uses) {
      Copy& copy = use->copy;
      note_call(copy, call.fx);
      const Entries sources = sources_of(copy.storage);
      const auto own = sources.size() == 1 ? std::ranges::find(left, sources.front()) : left.end();
      if (is_filler(copy, call.fx)) {
        assign_constant(copy);
      } else if (own != left.end()) {
        assign(copy, **own);
        left.erase(own);
      } else if (could_be_argument(copy)) {
        open.push_back(&copy);
      }
    }
    if (!left.empty()) match_in_order(open, left, call.fx);
  }

  bool is_placeholder(const std::string& argument) const {
    return argument.starts_with('%') && signature_.placeholder(argument.substr(1)) != nullptr;
  }

  /// Gives merged tensors the arguments that no tensor of their own name has taken.
  static void match_in_order(std::span<Copy*> open, const Entries& left, const FxCall& fx) {
    if (open.size() > left.size()) {
      const bool is_last = fx.function == "addmm" || fx.values.back() == left.back()->placeholder;
      open = is_last ? open.last(left.size()) : open.first(left.size());
    }
    for (std::size_t place = 0; place < open.size(); ++place) {
      Copy& copy = *open[place];
      if (fx.is_batch_normalization() && has_optional_bias(*copy.readings.front().node)) {
        assign_all(copy, left, place);
        copy.provenance.kind = Provenance::Kind::parameter;  // The layer before it is in there too.
      } else if (open.size() == left.size()) {
        assign(copy, *left[place]);
      } else {
        assign_all(copy, left, place);
      }
    }
  }

  static void note_call(Copy& copy, const FxCall& fx) {
    if (fx.function == "embedding") {
      const std::string text = fx.argument(2);
      std::int64_t row = Provenance::no_padding;
      std::from_chars(text.data(), text.data() + text.size(), row);
      copy.provenance.padding_row = row;
    }
    if (fx.uses_batch_statistics() && has_optional_bias(*copy.readings.front().node)) {
      copy.provenance.obstacle = fmt::format(
          "the exporter has folded a batch normalisation that was in training mode into {}; export with "
          "optimize=False, or call eval() first",
          quote(copy.name));
    }
  }

  /// Whether a step on the folded tensor differs from one on the parameter. Values have their calls' names.
  bool is_computed(const onnx::TensorProto* storage) const {
    const auto found = folded_.find(storage->name());
    if (found == folded_.end() || signature_.target(storage->name()) != nullptr) return false;
    const auto went_through = [&](std::string_view functions) {
      const auto is_listed = [&](const std::string& name) {
        return signature_.target(name) == nullptr && is_one_of(without_number(name), functions);
      };
      return is_listed(storage->name()) || std::ranges::any_of(found->second, is_listed);
    };
    return went_through(
               "abs bmm clamp cos cumsum div einsum exp linalg_vector_norm linear log matmul mean mm mul pow "
               "reciprocal relu rsqrt sigmoid sin softmax softplus sqrt sum tanh") ||
           (went_through("embedding expand index repeat") && repeats_itself(initializers_.contents(storage)));
  }

  void assign_own(Copy& copy) const {
    const Entries sources = sources_of(copy.storage);
    sources.size() == 1 ? assign(copy, *sources.front()) : assign_all(copy, sources, 0);
  }

  /// A parameter of the module that nothing in the file names, so that it was merged into another.
  /// One that is named like `equal` comes first.
  const SignatureEntry* take_unaccounted(const std::string& path, std::string_view equal) {
    if (!owned_.contains(path)) return nullptr;
    for (const std::string_view ending : {equal.substr(equal.rfind('.') + 1), std::string_view{}}) {
      for (const SignatureEntry* entry : owned_.at(path)) {
        if (entry->target.ends_with(ending) && accounted_.insert(entry).second) return entry;
      }
    }
    return nullptr;
  }

  /// Whether the initializer bears the name of a parameter of some other module than its reader.
  bool is_elsewhere(const Use& use) const {
    const std::string& path = paths_[use.node];
    const std::string& name = use.copy.storage->name();
    return signature_.target(name) != nullptr && !is_within(owner_of(name), path) &&
           !is_within(path, owner_of(name)) && owned_.contains(path);
  }

  /// Whether the graph leaves a module between two of its nodes.
  bool is_called_again(const Use& first, const Use& second) const {
    return std::any_of(
        paths_.begin() + first.node, paths_.begin() + second.node,
        [&](const std::string& path) { return !is_within(path, paths_[first.node]) && !path.empty(); });
  }

  /// For a use whose call was not given a placeholder, but something folded from one, or a plain number.
  void match_by_module(Use& use, std::span<const Use> earlier, bool is_owned) {
    Copy& copy = use.copy;
    const io::StoredTensor& contents = initializers_.contents(copy.storage);
    const auto same_module = std::ranges::find_if(
        earlier, [&](const Use& other) { return paths_[other.node] == paths_[use.node]; });
    const bool is_number = contents.type.shape.empty();
    const SignatureEntry* merged = nullptr;
    is_owned |= is_elsewhere(use);
    if (is_owned && could_be_merged(initializers_, copy) && !is_number)
      merged = take_unaccounted(paths_[use.node], sources_of(copy.storage).front()->target);
    if (merged != nullptr) {
      assign(copy, *merged);
    } else if (!is_owned || !could_be_merged(initializers_, copy) || !is_uniform(contents)) {
      assign_own(copy);
    } else if (same_module == earlier.end() || is_number) {
      assign_constant(copy);
    } else if (is_called_again(*same_module, use) ||
               same_module->copy.provenance.kind == Provenance::Kind::buffer) {
      copy.key = same_module->copy.key;
      copy.provenance = same_module->copy.provenance;
    } else {
      copy.merge = Copy::Merge::doubtful;
    }
  }

  /// A Split of a parameter records no call, but the name that is stored tells: one parameter of several
  /// modules goes by its last name in the signature, and equal ones are merged into the first.
  bool match_split(Use& use, std::span<const Use> uses) {
    Copy& copy = use.copy;
    const SignatureEntry* stored = signature_.target(copy.storage->name());
    const auto splits = [](const Use& one) { return one.copy.readings.front().node->op_type() == "Split"; };
    if (stored == nullptr || !stored->is_parameter || !splits(use)) return false;
    std::set<std::string_view> others;
    for (const Use& other : uses) {
      if (is_elsewhere(other)) others.insert(paths_[other.node]);
    }
    // Two further modules may share a parameter with each other, which only calls would show.
    if (others.size() > 1 && calls_.empty()) return false;

    const std::string& path = paths_[use.node];
    const auto same_module = std::ranges::find_if(uses, [&](const Use& other) {
      return splits(other) && paths_[other.node] == path && !other.copy.key.empty();
    });
    if (same_module != uses.end()) {
      copy.key = same_module->copy.key;
      copy.provenance = same_module->copy.provenance;
      return true;
    }
    const SignatureEntry* own = is_elsewhere(use) ? take_unaccounted(path, stored->target) : nullptr;
    assign(copy, own != nullptr && own > stored && could_be_merged(initializers_, copy) ? *own : *stored);
    return true;
  }

  /// Without calls, a small weight that several modules read may be several.
  void match_by_path(Use& use, bool is_first) const {
    Copy& copy = use.copy;
    const std::string& path = paths_[use.node];
    const std::int64_t count = initializers_.count(copy.storage);
    const bool is_named = copy.name.find('.') != std::string::npos;
    const bool is_weight =
        is_named || (count > 1 && is_one_of(copy.readings.front().node->op_type(), "Conv Gemm MatMul"));
    const Entries sources = sources_of(copy.storage);
    const bool is_owner = is_named ? is_within(owner_of(copy.name), path) : is_first;
    if (is_weight && could_be_merged(initializers_, copy) && !is_owner) {
      copy.name = is_named ? path + copy.name.substr(copy.name.rfind('.')) : copy.name + '/' + path;
    }
    if (!sources.empty())
      copy.provenance.kind = has_parameter(sources) ? Provenance::Kind::parameter : Provenance::Kind::buffer;
  }

  void match_the_rest(const onnx::TensorProto* storage, std::span<Use> uses) {
    const Entries sources = sources_of(storage);
    bool is_owned = std::ranges::any_of(
        uses, [&](const Use& use) { return sources.size() == 1 && use.copy.key == sources.front()->target; });
    for (std::size_t place = 0; place < uses.size(); ++place) {
      Use& use = uses[place];
      if (!use.copy.key.empty()) continue;
      if (match_split(use, uses)) {
        is_owned = true;
      } else if (calls_.empty()) {
        match_by_path(use, paths_[use.node] == paths_[uses.front().node]);
      } else if (!sources.empty()) {
        match_by_module(use, uses.first(place), std::exchange(is_owned, true));
      } else if (folded_.contains(storage->name())) {
        assign_constant(use.copy);
      }
    }
  }

  void add_copies(onnx::TensorProto* storage, Copies& copies) {
    std::vector<Use> uses{uses_[storage].begin(), uses_[storage].end()};
    match_the_rest(storage, uses);
    const Entries sources = sources_of(storage);
    const auto is_own = [&](const Use& use) {
      return use.copy.key.empty() ? use.copy.name == storage->name()
                                  : sources.size() == 1 && use.copy.key == sources.front()->target;
    };
    std::ranges::stable_partition(uses, is_own);

    std::map<std::pair<std::string, std::string>, std::size_t> indices;
    for (Use& use : uses) {
      Copy& copy = use.copy;
      const std::string doubt = copy.merge == Copy::Merge::doubtful ? std::to_string(use.node) : "";
      const auto [entry, added] = indices.try_emplace({copy.key, copy.name + doubt}, copies.size());
      if (!added) {
        Copy& known = copies[entry->second];
        known.readings.push_back(copy.readings.front());
        if (copy.provenance.padding_row) known.provenance.padding_row = copy.provenance.padding_row;
        continue;
      }
      if (indices.size() > 1 && !copy.key.empty()) name_apart(copy);
      if (copy.provenance.kind == Provenance::Kind::parameter && has_parameter(sources) &&
          is_computed(storage)) {
        copy.provenance.obstacle = fmt::format(
            "the exporter has stored {}, a function of the parameter {}, in place of that; export with "
            "optimize=False, or give --freeze {}",
            quote(storage->name()),
            quote((*std::ranges::find_if(sources, &SignatureEntry::is_parameter))->target),
            quote(storage->name()));
      }
      copies.push_back(std::move(copy));
    }
  }

  /// Only a tensor that is laid out as its parameter may have the parameter's name.
  void name_apart(Copy& copy) const {
    const std::string& target = copy.provenance.name;
    if (target.empty()) {
      copy.name += '/' + module_path_of(*copy.readings.front().node);
    } else {
      copy.name = signature_.target(copy.name) != nullptr ? target : copy.name + '/' + target;
    }
  }

  const Initializers& initializers_;
  const GraphSignature signature_;
  const std::map<std::string, std::vector<std::string>> folded_;
  std::vector<std::string> paths_;  ///< By node.
  std::unordered_map<const onnx::TensorProto*, std::deque<Use>> uses_;
  std::map<std::string, Call> calls_;
  std::set<const SignatureEntry*> accounted_;
  std::set<std::string, std::less<>> aliases_;  ///< Modules whose parameters go by another module's names.
  std::map<std::string, Entries> owned_;        ///< Each module's own parameters.
};

}  // namespace

bool is_from_torch_export(const Initializers& initializers) {
  return std::ranges::any_of(initializers.nodes(), [](const onnx::NodeProto* node) {
    return metadata_of(*node, node_metadata_field, "namespace").has_value();
  });
}

Copies find_torch_export_copies(const Initializers& initializers) { return CopyFinder{initializers}.run(); }

}  // namespace troupe::graph::importer
