#include "pipeline/runtime/device/network.h"

#include <fmt/core.h>

#include "links/exchange.h"

namespace troupe::pipeline {

WorkerMap::WorkerMap(const Plan& plan, std::shared_ptr<links::Exchange> exchange)
    : exchange_(std::move(exchange)) {
  std::map<int, int> worker_of_gpu;
  for (const Device& device : plan.devices) {
    const int worker = device.kind == DeviceKind::cuda && !exchange_
                           ? worker_of_gpu.try_emplace(device.ordinal, count()).first->second
                           : count();
    if (worker == count()) devices_.push_back(device);
    worker_of_rank_.push_back(worker);
  }
  first_caller_ = count();
  devices_.insert(devices_.end(), plan.replica_count(), {.threads = 1});
  for (int stage = 0; stage < plan.stage_count(); ++stage) {
    worker_of_stage_.push_back(worker_of_rank_[plan.rank_of(stage)]);
    caller_of_stage_.push_back(caller - plan.schedule.replica_of(stage));
  }
}

bool WorkerMap::is_here(int worker) const { return !exchange_ || process_of(worker) == exchange_->rank(); }

std::string WorkerMap::name(int worker) const {
  if (is_caller(worker))
    return count() - first_caller_ == 1 ? "caller" : fmt::format("caller {}", worker - first_caller_);
  if (devices_[worker].kind == DeviceKind::cuda)
    return to_string(devices_[worker]) + (exchange_ ? fmt::format(" of rank {}", worker) : "");
  return fmt::format("cpu {}", std::ranges::find(worker_of_rank_, worker) - worker_of_rank_.begin());
}

Traffic traffic_of(std::span<const SharedProgram> programs, const WorkerMap& worker_map) {
  Traffic traffic;
  for (const SharedProgram& program : programs) {
    for (const Transfer& transfer : program->transfers) {
      const auto [from, to] = worker_map.ends_of(transfer);
      Bytes& largest = traffic[{worker_map.of_stage(from), worker_map.of_stage(to)}];
      largest = std::max(largest, transfer.size());
    }
  }
  return traffic;
}

Network::Network(const WorkerMap& worker_map, const Traffic& traffic) : traffic_(traffic) {
  const auto is_gpu = [&](int worker) { return worker_map.device(worker).kind == DeviceKind::cuda; };
  std::vector<links::cuda::Clique::Route> between_gpus;
  for (const auto& [ends, largest] : traffic) {
    const auto [from, to] = ends;
    if (from != to && is_gpu(from) && is_gpu(to)) {
      between_gpus.push_back({from, to});
      members_.insert({from, to});
    } else if (worker_map.is_here(from) || worker_map.is_here(to)) {
      add_link(worker_map, ends);
    }
  }
  std::erase_if(members_, [&](int worker) { return !worker_map.is_here(worker); });
  if (members_.empty()) return;
  clique_ = links::cuda::make_clique(between_gpus, worker_map.exchange());
  for (const auto& route : between_gpus) links_[{route.from, route.to}] = clique_->make_link(route);
}

void Network::add_link(const WorkerMap& worker_map, std::pair<int, int> ends) {
  const auto [from, to] = ends;
  const auto is_own_gpu = [&](int worker) {
    return worker_map.is_here(worker) && worker_map.device(worker).kind == DeviceKind::cuda;
  };
  const bool uploads = is_own_gpu(to);
  const bool downloads = is_own_gpu(from);
  if (uploads != downloads) staged_.emplace(uploads ? to : from, ends);
  if (from == to) {
    links_[ends] = links::make_local_link();
  } else if (worker_map.is_here(from) && worker_map.is_here(to)) {
    links_[ends] = uploads     ? links::make_upload_link()
                   : downloads ? links::make_download_link()
                               : links::make_host_link();
  } else {
    using Topic = links::Exchange::Topic;
    const auto make = uploads     ? links::make_remote_upload_link
                      : downloads ? links::make_remote_download_link
                                  : links::make_remote_link;
    const Topic topic =
        worker_map.is_caller(std::max(from, to)) ? Topic::with_caller : Topic::between_devices;
    links_[ends] = make(
        worker_map.exchange(),
        worker_map.exchange()->channel(worker_map.process_of(worker_map.is_here(to) ? from : to), topic));
  }
}

bool Network::carries(const Traffic& traffic) const {
  return std::ranges::all_of(traffic, [&](const auto& entry) { return traffic_.contains(entry.first); });
}

void Network::reserve(int worker, memory::Backend& gpu, const Traffic& traffic) const {
  for (auto [entry, end] = staged_.equal_range(worker); entry != end; ++entry) {
    if (traffic.contains(entry->second)) links_.at(entry->second)->reserve(gpu, traffic.at(entry->second));
  }
}

void Network::release(int worker) const {
  for (auto [entry, end] = staged_.equal_range(worker); entry != end; ++entry)
    links_.at(entry->second)->release();
}

void Network::abort() const {
  for (const auto& [ends, link] : links_) link->abort();
}

}  // namespace troupe::pipeline
