// Whatever a file holds, it is refused or read: as a schedule, as node statistics, and as a device list.

#include "pipeline/schedule/csv.h"

#include "fuzz.h"
#include "pipeline/plan/node_statistics.h"
#include "pipeline/schedule/drawing.h"
#include "pipeline/schedule/simulator.h"
#include "troupe/device.h"

namespace troupe::pipeline {
namespace {

/// What is accepted can be run, drawn, and written back.
void use_schedule(const Schedule& schedule) try {
  draw(simulate(schedule, even_costs(schedule.rank_of_stage)));
  ensure(parse_schedule_csv(to_csv(schedule), schedule.name) == schedule, "a schedule reads back as it was");
} catch (const Refusal& refusal) {
  broken(refusal.what());
}

}  // namespace
}  // namespace troupe::pipeline

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace troupe;
  static const std::vector<std::string> keys{"fc0_1", "a,\"b\"_2", ""};
  const fuzz::MemoryFile file{data, size};
  fuzz::allow_refusal([&] { pipeline::use_schedule(pipeline::read_schedule_csv(file.path())); });
  fuzz::allow_refusal([&] { pipeline::read_node_statistics(file.path(), keys); });
  fuzz::allow_refusal([&] { parse_devices(io::read_text(file.path())); });
  return 0;
}
