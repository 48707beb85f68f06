#include "memory/tensor_pool.h"

#include <map>
#include <mutex>

#include "memory/host_backend.h"

namespace troupe::memory {

struct TensorPool::Spares {
  Allocation take(Bytes size) {
    const std::scoped_lock lock{mutex};
    auto spare = by_size.extract(size);
    return spare ? std::move(spare.mapped()) : HostBackend::allocate_host(size);
  }

  void put(Bytes size, Allocation allocation) {
    const std::scoped_lock lock{mutex};
    by_size.emplace(size, std::move(allocation));
  }

  std::mutex mutex;
  std::multimap<Bytes, Allocation> by_size;
};

TensorPool::TensorPool() : spares_(std::make_shared<Spares>()) {}

Tensor TensorPool::make(TensorType type) const {
  const Bytes size = type.bytes();
  Allocation allocation = spares_->take(size);
  std::byte* const data = allocation.get();
  auto give_back = [spares = spares_, size, allocation = std::move(allocation)](void* /*data*/) mutable {
    spares->put(size, std::move(allocation));
  };
  return {std::move(type), std::shared_ptr<void>{data, std::move(give_back)}};
}

}  // namespace troupe::memory
