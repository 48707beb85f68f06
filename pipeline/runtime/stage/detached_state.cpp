#include "pipeline/runtime/stage/detached_state.h"

#include "base/copy_bytes.h"
#include "base/errors.h"
#include "links/exchange.h"
#include "memory/cuda/gpus.h"
#include "pipeline/plan/migration_plan.h"

namespace troupe::pipeline {
namespace {

/// Carries out a migration's steps on the calling thread. Across ranks, each takes its part in the one
/// order, so they cannot deadlock. A rank keeps its place in the list, and parks in its own host's memory.
class StateMover : Immovable {
 public:
  StateMover(const MigrationPlan& migration, std::vector<DetachedState::Piece> old_copies,
             links::Exchange* exchange)
      : migration_(migration), exchange_(exchange), copies_(std::move(old_copies)) {
    copies_.resize(migration.copies.size());
    for (const MigrationPlan::Copy& copy : migration.copies) {
      copies_[processes_.size()].size = copy.size;
      processes_.push_back(copy.place);
    }
    for (int place = 0; place < std::ssize(migration.places); ++place) {
      if (exchange == nullptr || place == exchange->rank() || is_parking(place))
        backends_[place] = memory::open_backend(migration.places[place]);
    }
  }

  ~StateMover() {
    for (auto& [place, backend] : backends_) {
      try {
        backend->activate();
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost device has been reported already.
      }
      backend.reset();
    }
  }

  void take(const MigrationPlan::Step& step) {
    const auto [destination, source, frees_source] = step;
    if (destination && is_parking(migration_.copies[*destination].place))
      processes_[*destination] = processes_[source];
    const bool arrives = destination && is_here(*destination);
    if (!is_here(source)) {
      if (arrives)
        fill(*destination, [&](std::size_t /*offset*/, std::span<std::byte> part) {
          exchange_->read(processes_[step.source], part);
        });
      return;
    }
    if (arrives && frees_source && is_on_host(source) && is_on_host(*destination) &&
        copies_[source].size == copies_[*destination].size) {
      copies_[*destination] = std::move(copies_[source]);  // Host devices divide one memory between them.
      return;
    }
    if (destination && !(arrives && is_on_host(*destination)))
      repack(copies_[source].memory.get(), copies_[source].packing, {});
    if (arrives) carry(source, *destination);
    if (destination && !arrives) ship(source, *destination);
    if (frees_source) {
      visit(source);
      copies_[source].memory.reset();
    }
  }

  DetachedState::Piece deliver(int copy) { return std::move(copies_[copy]); }

 private:
  bool is_parking(int place) const { return place + 1 == std::ssize(migration_.places); }
  bool is_here(int copy) const { return exchange_ == nullptr || processes_[copy] == exchange_->rank(); }

  const Device& device_of(int copy) const { return migration_.places[migration_.copies[copy].place]; }
  bool is_on_host(int copy) const { return device_of(copy).kind == DeviceKind::host; }

  memory::Backend& visit(int copy) {
    memory::Backend& backend = *backends_.at(migration_.copies[copy].place);
    backend.activate();
    return backend;
  }

  void carry(int source, int destination) {
    const Bytes size = migration_.copies[destination].contents;
    const std::span<const std::byte> bytes{copies_[source].memory.get(), size.count()};
    copies_[destination].packing = copies_[source].packing;
    if (is_on_host(source)) {
      return fill(destination, [&](std::size_t offset, std::span<std::byte> part) {
        copy_bytes(bytes.subspan(offset, part.size()), part);
      });
    }
    std::byte* const to = allocate(destination);
    if (is_on_host(destination)) {
      visit(source).download(bytes, [&](std::size_t offset, std::span<const std::byte> part) {
        copy_bytes(part, {to + offset, bytes.size() - offset});
      });
    } else if (!bytes.empty()) {
      memory::cuda::copy_from_peer(device_of(destination).ordinal, to, device_of(source).ordinal,
                                   bytes.data(), bytes.size());
    }
  }

  void ship(int source, int destination) {
    const int rank = processes_[destination];
    visit(source).download(
        {copies_[source].memory.get(), migration_.copies[destination].contents.count()},
        [&](std::size_t /*offset*/, std::span<const std::byte> part) { exchange_->write(rank, part); });
  }

  std::byte* allocate(int copy) {
    copies_[copy].memory = visit(copy).allocate(migration_.copies[copy].size);
    return copies_[copy].memory.get();
  }

  void fill(int copy, const memory::ByteSource& source) {
    std::byte* const to = allocate(copy);
    visit(copy).upload({to, migration_.copies[copy].contents.count()}, source);
  }

  const MigrationPlan& migration_;
  links::Exchange* exchange_;
  std::map<int, std::unique_ptr<memory::Backend>> backends_;  ///< By place.
  std::vector<int> processes_;                                ///< By copy.
  std::vector<DetachedState::Piece> copies_;
};

}  // namespace

Bytes migrate(std::vector<DetachedState>& detached, const Plan& before, const Plan& after,
              const std::set<StateTensor>& state, std::int64_t used_pages, links::Exchange* exchange) {
  std::ranges::sort(detached, {}, &DetachedState::stage);
  StatePlacement held{before.devices};
  std::vector<DetachedState::Piece> old_copies;
  for (auto& [stage, pieces] : detached) {
    for (auto& [key, piece] : pieces) {
      held.tensors.push_back({key, before.rank_of(stage), piece.size});
      old_copies.push_back(std::move(piece));
    }
  }
  StatePlacement needed{after.devices};
  for (const auto& [stage, key, type] : state) {
    needed.tensors.push_back({key, after.rank_of(stage), memory::aligned(type.bytes())});
    if (key.kind == StateKey::Kind::pages)
      needed.tensors.back().contents = Bytes{type.bytes().count() / type.shape[0] * used_pages};
  }

  const MigrationPlan migration = plan_migration(held, needed);
  StateMover mover{migration, std::move(old_copies), exchange};
  for (const MigrationPlan::Step& step : migration.steps) mover.take(step);

  detached.clear();
  for (int stage = 0; stage < after.stage_count(); ++stage) detached.push_back({stage});
  for (auto heir = migration.heirs.begin(); const StateTensor& tensor : state) {
    if (const std::optional<int> copy = *heir++)
      detached[tensor.stage].pieces[tensor.key] = mover.deliver(*copy);
  }
  return migration.moved;
}

}  // namespace troupe::pipeline
