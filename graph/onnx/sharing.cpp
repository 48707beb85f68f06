// Decides which of a file's equal tensors are one weight. docs/weights.md states the rules.

#include "graph/onnx/sharing.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "graph/onnx/copies.h"
#include "graph/onnx/equality.h"
#include "graph/onnx/module_paths.h"
#include "graph/onnx/weight_record.h"
#include "graph/pattern.h"

namespace troupe::graph::importer {
namespace {

/// What the file says of two equal copies. `presumed` is a tie that the user may undo.
enum class Tie : std::uint8_t { apart, open, presumed, tied };

class DisjointSets {
 public:
  explicit DisjointSets(std::size_t count) : parents_(count) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  /// The lowest member of the set.
  std::size_t first(std::size_t member) {
    while (parents_[member] != member) member = parents_[member] = parents_[parents_[member]];
    return member;
  }

  void join(std::size_t one, std::size_t other) {
    one = first(one);
    other = first(other);
    parents_[std::max(one, other)] = std::min(one, other);
  }

 private:
  std::vector<std::size_t> parents_;
};

/// Copies whose values are equal, perhaps once transposed.
struct EqualCopies {
  std::vector<std::size_t> members;
  bool is_uniform = false;
};

class Sharing {
 public:
  Sharing(Initializers& initializers, Copies copies, const LoadOptions& options,
          std::optional<WeightRecord> record)
      : initializers_(initializers),
        copies_(std::move(copies)),
        options_(options),
        record_(std::move(record)),
        weights_(copies_.size()) {
    for (const Copy& copy : copies_) facts_.push_back(facts_of(copy));
    find_equal_copies();
    for (std::size_t index = 0; index < copies_.size(); ++index) {
      const Facts& facts = facts_[index];
      for (const std::string& path : facts.paths) {
        read_by_module_[path].insert({facts.is_named, facts.is_named ? index : facts.equals});
        if (facts.is_named) named_in_module_[path].push_back(index);
      }
    }
    if (record_) follow_record();
  }

  bool run() && {
    for (const EqualCopies& equal : equals_) link_copies(equal);
    for (const std::string& pattern : options_.untie) untie(pattern);
    for (const Link& link : links_) {
      if (stays_tied(link)) weights_.join(link.one, link.other);
    }
    for (const std::string& pattern : options_.tie) tie(pattern);
    const bool is_settled = note_open_ties();
    separate();
    return is_settled;
  }

 private:
  struct Facts {
    std::set<std::string> paths;  ///< Of its readers.
    bool is_named = false;
    bool is_table = false;       ///< Rows are looked up in it.
    bool is_projection = false;  ///< It is a factor of a matrix product.
    bool is_transposed = false;  ///< Beside the first of its equals.
    std::size_t equals = 0;
  };

  struct Link {
    std::size_t one = 0;
    std::size_t other = 0;
    Tie kind = Tie::open;
    bool is_untied = false;
  };

  Facts facts_of(const Copy& copy) const {
    const bool is_stored_name = copy.identity != nullptr || copy.name == copy.storage->name();
    Facts facts{.is_named = is_stored_name && !is_generated_name(copy.name)};
    for (const Reading reading : copy.readings) facts.paths.insert(module_path_of(*reading.node));
    std::set<const onnx::NodeProto*> passed;
    for (std::vector<Reading> open = copy.readings; !open.empty();) {
      const auto [node, position] = open.back();
      open.pop_back();
      const std::string& type = node->op_type();
      facts.is_table |= type == "Gather" && position == 0;
      facts.is_projection |= type.ends_with("MatMul") || type == "Einsum" || (type == "Gemm" && position < 2);
      const bool passes_on = type == "Cast" || type == "Transpose" || (type == "Identity" && !copy.identity);
      if (passes_on && node->output_size() == 1 && passed.insert(node).second)
        std::ranges::copy(initializers_.readings(node->output(0)), std::back_inserter(open));
    }
    return facts;
  }

  const io::StoredTensor& contents(std::size_t copy) const {
    return initializers_.contents(copies_[copy].storage);
  }

  /// Serving compares no values: only what lies in one storage is equal.
  void find_equal_copies() {
    std::unordered_map<const onnx::TensorProto*, std::size_t> first_in_storage;
    std::map<Fingerprint, std::vector<std::size_t>> alike;
    for (std::size_t index = 0; index < copies_.size(); ++index) {
      Facts& facts = facts_[index];
      const auto [first, is_first] = first_in_storage.try_emplace(copies_[index].storage, index);
      facts.equals = is_first ? equals_.size() : facts_[first->second].equals;
      facts.is_transposed = facts_[first->second].is_transposed;
      if (is_first && options_.tie_copies.has_value()) find_earlier_equal(index, alike);
      if (facts.equals == equals_.size()) equals_.emplace_back();
      equals_[facts.equals].members.push_back(index);
    }
    for (EqualCopies& equal : equals_)
      equal.is_uniform = equal.members.size() > 1 && is_uniform(contents(equal.members.front()));
  }

  void find_earlier_equal(std::size_t index, std::map<Fingerprint, std::vector<std::size_t>>& alike) {
    const std::optional<Fingerprint> fingerprint = fingerprint_of(contents(index));
    if (!fingerprint) return;
    for (const std::size_t earlier : alike[*fingerprint]) {
      const Equality equality = compare(contents(index), contents(earlier));
      if (equality == Equality::none) continue;
      facts_[index].equals = facts_[earlier].equals;
      facts_[index].is_transposed = equality == Equality::transposed;
      return;
    }
    alike[*fingerprint].push_back(index);
  }

  void follow_record() {
    std::map<std::string, std::string> keys;
    for (const std::vector<std::string>& names : record_->ties) {
      for (const std::string& name : names) keys[name] = names.front();
    }
    const std::set<std::string> parameters{record_->parameters.begin(), record_->parameters.end()};
    const std::set<std::string> buffers{record_->buffers.begin(), record_->buffers.end()};
    for (Copy& copy : copies_) {
      const std::string name = printable(copy.storage->name());
      copy.key = keys.try_emplace(name, name).first->second;
      if (parameters.contains(name)) copy.provenance.kind = Provenance::Kind::parameter;
      if (buffers.contains(name)) copy.provenance.kind = Provenance::Kind::buffer;
    }
  }

  /// Links each copy to those that it may be one weight with, taking first those that say what they are.
  void link_copies(const EqualCopies& equal) {
    std::vector<std::size_t> order = equal.members;
    std::ranges::stable_sort(order, {}, [&](std::size_t index) {
      return !copies_[index].key.empty() ? 0 : facts_[index].is_named ? 1 : 2;
    });
    std::map<std::string, std::size_t> by_key;
    for (std::size_t place = 0; place < order.size(); ++place) {
      const std::size_t index = order[place];
      const Copy& copy = copies_[index];
      if (!copy.key.empty()) {
        const auto [first, is_first] = by_key.try_emplace(copy.key, index);
        if (!is_first) link_by_key(first->second, index);
      } else if (copy.merge == Copy::Merge::by_address) {
        links_.push_back({*copy.source, index, Tie::tied});
      } else if (!facts_[index].is_named || !equal.is_uniform) {
        link_to_any(index, std::span{order}.first(place));
      }
    }
  }

  void link_by_key(std::size_t first, std::size_t index) {
    const bool is_merged = copies_[first].storage == copies_[index].storage;
    if (!is_merged && copies_[index].provenance.kind == Provenance::Kind::buffer) return;
    links_.push_back({first, index, record_ && !is_merged ? Tie::presumed : Tie::tied});
  }

  void link_to_any(std::size_t index, std::span<const std::size_t> earlier) {
    std::vector<Link> best;
    for (const std::size_t other : earlier) {
      const Tie found = tie_between(other, index);
      if (found == Tie::apart || (!best.empty() && found < best.front().kind)) continue;
      if (!best.empty() && found > best.front().kind) best.clear();
      if (best.empty() || found == Tie::open) best.push_back({other, index, found});
      if (found == Tie::tied) break;
    }
    links_.insert(links_.end(), best.begin(), best.end());
  }

  Tie tie_between(std::size_t earlier, std::size_t later) const {
    const Facts& one = facts_[earlier];
    const Facts& other = facts_[later];
    const auto either_is = [&](Copy::Merge merge) {
      return copies_[earlier].storage == copies_[later].storage &&
             (merge_of(earlier) == merge || merge_of(later) == merge);
    };
    // A transpose is folded in place, but anything else anew for each call, and is then merged by its value.
    if (either_is(Copy::Merge::by_value) && (other.is_projection || !is_called_again(one, other)))
      return Tie::apart;
    if (either_is(Copy::Merge::doubtful)) return Tie::open;
    const bool is_uniform = equals_[one.equals].is_uniform;
    const bool is_head = (one.is_table && other.is_projection) || (one.is_projection && other.is_table);
    if (one.is_named && other.is_named && one.is_transposed == other.is_transposed) {
      // PyTorch gives a parameter one name, however many modules hold it.
      const bool is_pytorch = initializers_.model().producer_name() == "pytorch";
      return is_head && !is_uniform && !is_pytorch ? Tie::presumed : Tie::apart;
    }
    if (belongs_to_reader(earlier, later) || is_called_again(one, other)) return Tie::tied;
    if (is_uniform) return Tie::apart;
    if (is_head || share_a_path(one, other)) return Tie::presumed;
    return are_clones(one, other) ? Tie::apart : Tie::open;
  }

  /// A second use of a copy is what that copy is.
  Copy::Merge merge_of(std::size_t index) const {
    while (copies_[index].merge == Copy::Merge::by_address) index = *copies_[index].source;
    return copies_[index].merge;
  }

  /// Whether a named matrix is the weight of the module that reads its folded copy.
  bool belongs_to_reader(std::size_t named, std::size_t folded) const {
    if (!facts_[named].is_named || facts_[folded].is_named || equals_[facts_[named].equals].is_uniform)
      return false;
    const std::string owner = '.' + std::string{owner_of(copies_[named].name)};
    // Paths from node names lack the containers that are never called.
    return std::ranges::any_of(facts_[folded].paths,
                               [&](const std::string& path) { return owner.ends_with('.' + path); });
  }

  /// Where there are no module paths at all, the empty one says nothing.
  bool share_a_path(const Facts& one, const Facts& other) const {
    return std::ranges::any_of(one.paths, [&](const std::string& path) {
      return other.paths.contains(path) && (!path.empty() || has_scoped_nodes_);
    });
  }

  /// The TorchScript exporter calls a module "fc", and then "fc_1". So may a user two modules, but then they
  /// differ in some tensor.
  bool is_called_again(const Facts& first, const Facts& second) const {
    return std::ranges::any_of(second.paths, [&](const std::string& path) {
      const std::string stem{without_number(path)};
      return stem != path && first.paths.contains(stem) &&
             read_by_module_.at(stem) == read_by_module_.at(path);
    });
  }

  const std::vector<std::size_t>& named_in(const std::string& path) const {
    static const std::vector<std::size_t> none;
    const auto found = named_in_module_.find(path);
    return found != named_in_module_.end() ? found->second : none;
  }

  /// Whether their readers also hold parameters that are known to be two, and yet are equal by no accident.
  bool are_clones(const Facts& one, const Facts& other) const {
    if (one.paths.empty() || other.paths.empty() || one.paths.begin()->empty()) return false;
    return std::ranges::any_of(named_in(*one.paths.begin()), [&](std::size_t own) {
      return std::ranges::any_of(named_in(*other.paths.begin()), [&](std::size_t theirs) {
        const std::size_t equals = facts_[own].equals;
        return own != theirs && equals == facts_[theirs].equals && equals != one.equals &&
               !equals_[equals].is_uniform;
      });
    });
  }

  // The user's word.

  std::vector<bool> matching(std::string_view flag, const std::string& pattern) const {
    const auto matches = [&](const std::string& label) { return pattern_matches(pattern, label); };
    std::vector<bool> matched;
    std::vector<std::string> names;
    for (std::size_t index = 0; index < copies_.size(); ++index) {
      const Copy& copy = copies_[index];
      matched.push_back(matches(copy.name) || matches(copy.provenance.name) ||
                        std::ranges::any_of(facts_[index].paths, matches));
      names.push_back(copy.name);
    }
    if (std::ranges::count(matched, true) == 0) {
      refuse("{} {} matches no weight; a * stands for any text, and the model has {}", flag, quote(pattern),
             quote_all(names));
    }
    return matched;
  }

  /// A pattern that matches an open tie settles only those, so that "*" does no more than was asked.
  void untie(const std::string& pattern) {
    const std::vector<bool> matched = matching("--untie", pattern);
    for (const Tie wanted : {Tie::open, Tie::presumed}) {
      bool found = false;
      for (Link& link : links_) {
        if (link.kind == wanted && (matched[link.one] || matched[link.other])) found = link.is_untied = true;
      }
      if (found) return;
    }
  }

  void tie(const std::string& pattern) {
    const std::vector<bool> matched = matching("--tie", pattern);
    std::vector<std::vector<std::size_t>> open(equals_.size());
    for (const Link& link : links_) {
      if (link.kind != Tie::open) continue;
      std::vector<std::size_t>& ends = open[facts_[link.one].equals];
      ends.insert(ends.end(), {link.one, link.other});
    }
    bool found = false;
    for (const std::vector<std::size_t>& members : open) found |= join_matched(members, matched);
    // Fresh biases and norms are all equal, so they come last.
    for (const bool uniform : {false, true}) {
      if (found) return;
      for (const EqualCopies& equal : equals_) {
        if (equal.is_uniform == uniform) found |= join_matched(equal.members, matched);
      }
    }
    if (!found)
      refuse("--tie {} matches no weight that equals another, so there is nothing to tie", quote(pattern));
  }

  /// Joins the members that are matched or, if just one is, all of them. Returns whether it has.
  bool join_matched(const std::vector<std::size_t>& members, const std::vector<bool>& matched) {
    std::set<std::size_t> chosen;
    std::ranges::copy_if(members, std::inserter(chosen, chosen.end()),
                         [&](std::size_t index) { return matched[index]; });
    if (chosen.size() == 1 && !equals_[facts_[members.front()].equals].is_uniform)
      chosen.insert(members.begin(), members.end());
    for (const std::size_t index : chosen) weights_.join(*chosen.begin(), index);
    return chosen.size() > 1;
  }

  bool stays_tied(const Link& link) const {
    const bool is_merged = copies_[link.one].storage == copies_[link.other].storage;
    return link.kind > Tie::open && !link.is_untied && (is_merged || options_.tie_copies == true);
  }

  std::string describe(std::size_t index) const {
    const std::set<std::string>& paths = facts_[index].paths;
    const std::string name = quote(copies_[index].name);
    return paths.empty() || paths.rbegin()->empty() ? name
                                                    : fmt::format("{} of {}", name, quote(*paths.rbegin()));
  }

  /// An open tie stays as the file has it, which serves as well, and is refused only if it is trained.
  bool note_open_ties() {
    std::erase_if(links_, [&](const Link& link) {
      return link.kind != Tie::open || link.is_untied || options_.tie_copies == false ||
             weights_.first(link.one) == weights_.first(link.other);
    });
    for (const Link& link : links_) {
      const std::string obstacle = fmt::format(
          "{} and {} are equal, and the file does not say whether they are one weight or two; give --tie {} "
          "to train them as one, or --untie {} to let them part (the pattern \"*\" settles all such cases)",
          describe(link.one), describe(link.other), quote(copies_[link.other].name),
          quote(copies_[link.other].name));
      for (const std::size_t end : {link.one, link.other}) {
        if (copies_[end].provenance.obstacle.empty()) copies_[end].provenance.obstacle = obstacle;
      }
      if (copies_[link.one].storage == copies_[link.other].storage) weights_.join(link.one, link.other);
    }
    return links_.empty() && options_.tie_copies.has_value();
  }

  // The new initializers.

  void separate() {
    std::set<const onnx::TensorProto*> taken;
    std::map<std::pair<const onnx::TensorProto*, std::size_t>, onnx::TensorProto*> storages;
    std::vector<onnx::TensorProto*> storage_of;
    std::set<const onnx::NodeProto*> replaced;
    for (std::size_t index = 0; index < copies_.size(); ++index) {
      const Copy& copy = copies_[index];
      const std::size_t weight = weights_.first(index);
      onnx::TensorProto* storage = nullptr;
      if (copy.identity == nullptr) {
        onnx::TensorProto*& shared = storages[{copy.storage, weight}];
        if (shared == nullptr) {
          shared = taken.insert(copy.storage).second
                       ? copy.storage
                       : initializers_.add_copy(initializers_.unused_name(copy.name), copy.storage);
        }
        storage = shared;
        for (const auto [node, position] : copy.readings) node->set_input(position, storage->name());
      } else if (weights_.first(*copy.source) == weight) {
        storage = storage_of[*copy.source];
      } else {
        storage = initializers_.add_copy(copy.name, copy.storage);
        replaced.insert(copy.identity);
      }
      storage_of.push_back(storage);
      SourceTensor& tensor = initializers_.tensor(storage);
      tensor.provenance.absorb(copy.provenance);
      tensor.weight = {weight, facts_[index].is_transposed};
    }
    remove_nodes(replaced);
  }

  /// Nodes move by their addresses, so those of their tensors hold.
  void remove_nodes(const std::set<const onnx::NodeProto*>& removed) {
    auto& nodes = *initializers_.model().mutable_graph()->mutable_node();
    int kept = 0;
    for (int index = 0; index < nodes.size(); ++index) {
      if (!removed.contains(&nodes[index])) nodes.SwapElements(kept++, index);
    }
    nodes.DeleteSubrange(kept, nodes.size() - kept);
  }

  Initializers& initializers_;
  Copies copies_;
  const LoadOptions& options_;
  const std::optional<WeightRecord> record_;
  const bool has_scoped_nodes_ = std::ranges::any_of(
      initializers_.nodes(), [](const onnx::NodeProto* node) { return node->name().starts_with('/'); });

  std::vector<Facts> facts_;  ///< By copy.
  std::vector<EqualCopies> equals_;
  std::map<std::string, std::vector<std::size_t>> named_in_module_;

  /// Each module's named copies, and the equals of its folded ones.
  std::map<std::string, std::set<std::pair<bool, std::size_t>>> read_by_module_;
  std::vector<Link> links_;
  DisjointSets weights_;
};

}  // namespace

bool settle_sharing(onnx::ModelProto& model, TensorContents& contents, const LoadOptions& options) {
  std::optional<WeightRecord> record = read_record(model);
  std::optional<Initializers> initializers{std::in_place, model, contents};
  const bool reads_metadata = options.tie_copies.has_value() && is_from_torch_export(*initializers);
  if (reads_metadata && !record) restore_for_training(*initializers);
  if (reads_metadata) initializers.emplace(model, contents);
  Copies copies =
      reads_metadata ? find_torch_export_copies(*initializers) : find_identity_copies(*initializers);
  return Sharing{*initializers, std::move(copies), options, std::move(record)}.run();
}

}  // namespace troupe::graph::importer
