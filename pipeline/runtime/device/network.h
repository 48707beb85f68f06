#pragma once

#include <map>
#include <memory>
#include <span>

#include "links/cuda/clique.h"
#include "pipeline/compile/layout/program.h"

namespace troupe::pipeline {

/// Which stages share a thread and its streams. A worker is a host device, a GPU, or a caller, of which each
/// replica has one, so that none waits for another's results. With an exchange, worker n is in the process of
/// rank n, and the callers in that of rank 0.
class WorkerMap {
 public:
  explicit WorkerMap(const Plan& plan, std::shared_ptr<links::Exchange> exchange = nullptr);

  int count() const { return static_cast<int>(devices_.size()); }
  const Device& device(int worker) const { return devices_[worker]; }
  int of_rank(int rank) const { return worker_of_rank_[rank]; }
  bool is_caller(int worker) const { return worker >= first_caller_; }

  /// The caller of replica r stands here as the stage `caller - r`.
  int of_stage(int stage) const {
    return stage <= caller ? first_caller_ + caller - stage : worker_of_stage_[stage];
  }

  /// Such stages, which send and receive it.
  std::pair<int, int> ends_of(const Transfer& transfer) const {
    return {transfer.from == caller ? caller_of_stage_[transfer.to] : transfer.from,
            transfer.to == caller ? caller_of_stage_[transfer.from] : transfer.to};
  }

  const std::shared_ptr<links::Exchange>& exchange() const { return exchange_; }
  int process_of(int worker) const { return exchange_ && !is_caller(worker) ? worker : 0; }
  bool is_here(int worker) const;

  /// "cpu 1", "cuda:0", "cuda:0 of rank 1" or "caller".
  std::string name(int worker) const;

 private:
  std::vector<Device> devices_;
  std::vector<int> worker_of_rank_;
  std::vector<int> worker_of_stage_;
  std::vector<int> caller_of_stage_;
  int first_caller_ = 0;
  std::shared_ptr<links::Exchange> exchange_;
};

/// The largest message from one worker to another.
using Traffic = std::map<std::pair<int, int>, Bytes>;

Traffic traffic_of(std::span<const SharedProgram> programs, const WorkerMap& worker_map);

/// The links that have an end in this process. Each end of one is used by its worker's thread alone.
class Network : Immovable {
 public:
  Network(const WorkerMap& worker_map, const Traffic& traffic);

  bool carries(const Traffic& traffic) const;
  links::Link& link(int from, int to) const { return *links_.at({from, to}); }

  /// Null unless the worker is a GPU that talks to another. It knows its members by their workers.
  links::cuda::Clique* clique_of(int worker) const {
    return members_.contains(worker) ? clique_.get() : nullptr;
  }

  /// For a GPU's thread: the pinned memory of its links to host workers.
  void reserve(int worker, memory::Backend& gpu, const Traffic& traffic) const;
  void release(int worker) const;

  /// Any thread may call it.
  void abort() const;

 private:
  void add_link(const WorkerMap& worker_map, std::pair<int, int> ends);

  Traffic traffic_;
  std::set<int> members_;
  std::unique_ptr<links::cuda::Clique> clique_;
  std::map<std::pair<int, int>, std::unique_ptr<links::Link>> links_;
  std::multimap<int, std::pair<int, int>> staged_;  ///< By the GPU's worker.
};

}  // namespace troupe::pipeline
