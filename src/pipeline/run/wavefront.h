#pragma once

#include <deque>

#include "pipeline/run/crew.h"

namespace troupe::pipeline {

/// Orders the work of serving. With each tick every micro-batch moves one stage on, so a stage receives the
/// next while it computes one, and nothing ever waits for a request that has not been admitted.
class Wavefront {
 public:
  struct Rider {
    std::shared_ptr<const Part> part;
    std::shared_ptr<const Flight> flight;
  };

  void tick(std::optional<Rider> newcomer, Crew& crew);

  /// Has all that have been admitted go on alone, to the end.
  void flush(Crew& crew);

  /// The same, but only as far as it gains anything while newcomers may follow. `flight_count` includes those
  /// that have had all their ticks, and it must be called again when one of them lands.
  void coast(std::size_t flight_count, Crew& crew);

 private:
  /// Each with the stage that it has reached, the latest to come first. -1 is on its way in.
  std::deque<std::pair<int, Rider>> riders_;
};

}  // namespace troupe::pipeline
