#include "pipeline/runtime/installed.h"

namespace troupe::pipeline {

Installed::Installed(const Plan& plan, const Installation& installation)
    : is_on_hosts_(std::ranges::count(plan.devices, DeviceKind::cuda, &Device::kind) == 0),
      programs_(installation.programs.begin(), installation.programs.end()),
      arenas_(installation.arenas) {
  for (int stage = 0; stage < plan.stage_count(); ++stage)
    packings_.push_back(choose_packings(installation.programs, stage));
  for (const SharedProgram& program : programs_) {
    state_.insert(program->state.begin(), program->state.end());
    for (const Transfer& transfer : program->transfers) links_.emplace(transfer.from, transfer.to);
  }
}

bool Installed::absorb(const Installation& next) {
  // A GPU must neither allocate nor load a kernel while a transfer waits.
  if (!is_on_hosts_ || next.arenas != arenas_) return false;
  std::vector<SharedProgram> added = next.programs;
  std::erase_if(added, [&](const SharedProgram& program) { return programs_.contains(program); });
  if (programs_.size() + added.size() != next.programs.size()) return false;
  if (!std::ranges::all_of(added, [&](const SharedProgram& program) { return suits(program); })) return false;
  programs_.insert(added.begin(), added.end());
  return true;
}

bool Installed::suits(const SharedProgram& program) const {
  // The user's stages are set up with their device idle.
  if (program->calls_routines()) return false;
  for (int stage = 0; stage < std::ssize(packings_); ++stage) {
    for (const auto& [key, wanted] : choose_packings({&program, 1}, stage)) {
      const auto held = packings_[stage].find(key);
      if (held == packings_[stage].end() || (held->second && held->second != wanted)) return false;
    }
  }
  const auto has_link = [&](const Transfer& transfer) {
    return links_.contains({transfer.from, transfer.to});
  };
  const auto is_held = [&](const StateTensor& tensor) { return state_.contains(tensor); };
  return std::ranges::all_of(program->transfers, has_link) && std::ranges::all_of(program->state, is_held);
}

}  // namespace troupe::pipeline
