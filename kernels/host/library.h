#pragma once

#include <memory>

#include "kernels/host/threads.h"
#include "kernels/kernel.h"

namespace troupe::kernels::host {

/// Gives a call its tuned kernel if it has one, and otherwise the portable one.
class HostLibrary final : public Library {
 public:
  explicit HostLibrary(Threads threads) : threads_(threads) {}

  std::unique_ptr<Kernel> prepare(const Call& call) override;

 private:
  Threads threads_;
};

Bytes workspace_bytes(const Call& call, Threads threads);

}  // namespace troupe::kernels::host
