#pragma once

#include "graph/model.h"
#include "troupe/device.h"

namespace troupe::pipeline {

class Peers;

/// memory::resolve_devices for a pipeline that is about to run. If a GPU has no cap, its free memory is
/// measured while its context, cuBLASLt and NCCL's links to its neighbours hold theirs.
std::vector<Device> measure_devices(std::vector<Device> devices, std::shared_ptr<const graph::Model> model,
                                    Peers* peers = nullptr);

}  // namespace troupe::pipeline
