#pragma once

#include "pipeline/runtime/transitions.h"

namespace troupe::pipeline {

/// What the workers hold for their programs, as of the latest installation that was asked for.
class Installed {
 public:
  Installed(const Plan& plan, const Installation& installation);

  /// Takes `next` in if the workers can prepare its new programs while they run the old ones: it drops none,
  /// and needs no other memory, state, order of weights or links. Returns whether it did.
  bool absorb(const Installation& next);

 private:
  bool suits(const SharedProgram& program) const;

  bool is_on_hosts_;
  std::set<SharedProgram> programs_;
  std::vector<memory::Footprint> arenas_;
  std::set<StateTensor> state_;
  std::vector<Packings> packings_;       ///< By stage.
  std::set<std::pair<int, int>> links_;  ///< From stage to stage.
};

}  // namespace troupe::pipeline
