#pragma once

#include "memory/backend.h"

namespace troupe::memory {

class HostBackend final : public Backend {
 public:
  using Backend::Backend;

  void activate() override {}
  Allocation allocate(Bytes bytes) override { return allocate_host(bytes); }
  Allocation allocate_staging(Bytes bytes) override { return allocate_host(bytes); }
  void upload(std::span<std::byte> destination, const ByteSource& source) override { source(0, destination); }
  void download(std::span<const std::byte> source, const ByteSink& sink) override { sink(0, source); }
  std::unique_ptr<Stream> make_stream(const std::string& name) override;

  static Allocation allocate_host(Bytes bytes);
};

}  // namespace troupe::memory
