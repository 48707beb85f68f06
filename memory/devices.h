#pragma once

#include <map>
#include <string>
#include <vector>

#include "troupe/device.h"

namespace troupe::memory {

/// What a GPU's default capacity leaves free, for what the vendor libraries and NCCL take only once they
/// work: 1 GiB, or an eighth of a GPU smaller than 8 GiB.
Bytes gpu_margin(Bytes total);

/// Memory that is in use, but at the disposal of whoever asks. By "cpu" or "cuda:1".
using HeldBytes = std::map<std::string, Bytes>;

/// Completes a device list, so that every entry has a capacity and every host entry its threads.
///
/// An empty list becomes every visible GPU, or else one host device for each usable core, at most two.
/// Entries with no cap share evenly what the capped ones leave: of the host's available memory, or of what is
/// free on their GPU less `gpu_margin`. Throws Refusal for a missing GPU, or caps that add up to more than
/// exists.
///
/// Unless `must_exist`, the list may describe another machine: caps are taken as given, and only a GPU with
/// no cap has to be there.
std::vector<Device> resolve_devices(std::vector<Device> devices, bool must_exist, HeldBytes held = {});

}  // namespace troupe::memory
