#pragma once

#include <exception>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "troupe/bytes.h"

namespace troupe {

/// Something failed while running.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The input is at fault: a bad file, flag or tensor, or a model that does not fit.
class Refusal : public Error {
 public:
  using Error::Error;
};

/// Of one entry of the device list.
struct DeviceMemory {
  Bytes needed;
  Bytes offered;
};

/// No plan fits the devices.
class DoesNotFit : public Refusal {
 public:
  DoesNotFit(const std::string& message, std::vector<DeviceMemory> devices)
      : Refusal(message), devices_(std::make_shared<const std::vector<DeviceMemory>>(std::move(devices))) {}

  /// Under the plan that comes closest.
  const std::vector<DeviceMemory>& devices() const { return *devices_; }

 private:
  std::shared_ptr<const std::vector<DeviceMemory>> devices_;
};

/// A device, a link or a rank has failed or stopped answering, and the job could not go on without it. All
/// work, present and future, ends with it.
class DeviceLost : public Error {
 public:
  using Error::Error;
};

/// As many requests wait as may. It can be tried again later.
class QueueFull : public Error {
 public:
  using Error::Error;
};

/// The work was withdrawn before it finished.
class Cancelled : public Error {
 public:
  using Error::Error;
};

/// A request's deadline passed before it finished.
class DeadlineExceeded : public Cancelled {
 public:
  using Cancelled::Cancelled;
};

/// A custom stage threw. The message names the stage, and `rethrow_nested` throws the original.
class StageError : public Error, public std::nested_exception {
 public:
  using Error::Error;
};

/// Whether a stage of a failed pipeline has yet to return. A normal exit may then hang in a driver, so a
/// program ends with std::_Exit.
bool has_stuck_stages();

}  // namespace troupe
