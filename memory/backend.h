#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "base/immovable.h"
#include "memory/stream.h"
#include "troupe/device.h"

namespace troupe::memory {

/// Every allocation and every planned buffer starts at a multiple of this, as cuBLASLt assumes.
inline constexpr std::size_t alignment = 256;

constexpr Bytes aligned(Bytes bytes) {
  return Bytes{(bytes.count() + alignment - 1) / alignment * alignment};
}

/// Owns memory. It is null for 0 bytes, and may outlive its Backend.
using Allocation = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

/// Fills, or takes in, the part of a tensor's bytes that starts at `offset`.
using ByteSource = std::function<void(std::size_t offset, std::span<std::byte> part)>;
using ByteSink = std::function<void(std::size_t offset, std::span<const std::byte> part)>;

/// The memory and streams of one host device or GPU. One thread drives it.
class Backend : Immovable {
 public:
  explicit Backend(const Device& device) : device_(device) {}
  virtual ~Backend() = default;

  const Device& device() const { return device_; }

  /// Makes this the calling thread's current device, as every other call on it and its streams assumes.
  virtual void activate() = 0;

  // Allocating, freeing, `upload` and `download` may wait for the whole device, so they are for when no
  // transfer is in flight.

  virtual Allocation allocate(Bytes bytes) = 0;

  /// Host memory that this device's streams copy from and to without waiting, and that its kernels can write.
  virtual Allocation allocate_staging(Bytes bytes) = 0;

  /// Moves a whole tensor, in ascending parts, with no second copy of it in host memory.
  virtual void upload(std::span<std::byte> destination, const ByteSource& source) = 0;
  virtual void download(std::span<const std::byte> source, const ByteSink& sink) = 0;

  virtual std::unique_ptr<Stream> make_stream(const std::string& name) = 0;

 private:
  Device device_;
};

/// Opens and activates a device.
std::unique_ptr<Backend> open_backend(const Device& device);

}  // namespace troupe::memory
