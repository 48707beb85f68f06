#pragma once

#include <cstdint>

#include "base/host_device.h"
#include "kernels/kernel.h"

namespace troupe::kernels {

inline constexpr std::int64_t page_tokens = 16;

/// How the keys and values of one attention lie in its pages, counted in elements. For each key head, a page
/// has its keys as [key size, tokens] and then its values as [tokens, value size]. So neither of attention's
/// products sums across a vector.
struct PageLayout {
  std::int64_t key_heads = 0;
  std::int64_t key_size = 0;
  std::int64_t value_size = 0;

  /// Of a StorePages or a PagedAttention.
  static PageLayout of(const Call& call) {
    const Shape& first = call.inputs[0].shape;
    const Shape& second = call.inputs[1].shape;
    const bool stores = std::holds_alternative<StorePages>(call.primitive);
    return {second[1], first[2], stores ? second[2] : call.output.shape[2]};
  }

  Shape shape(std::int64_t page_count) const { return {page_count, key_heads, head_elements()}; }

  TROUPE_HOST_DEVICE std::int64_t head_elements() const { return page_tokens * (key_size + value_size); }

  TROUPE_HOST_DEVICE std::int64_t keys_of(std::int64_t page, std::int64_t head) const {
    return (page * key_heads + head) * head_elements();
  }

  TROUPE_HOST_DEVICE std::int64_t values_of(std::int64_t page, std::int64_t head) const {
    return keys_of(page, head) + page_tokens * key_size;
  }
};

/// The first position that the token at `position` sees.
TROUPE_HOST_DEVICE inline std::int64_t first_seen(const PagedAttention& attention, std::int64_t position) {
  return attention.window > 0 && position >= attention.window ? position + 1 - attention.window : 0;
}

}  // namespace troupe::kernels
