#pragma once

#include "kernels/portable/work.h"

namespace troupe::kernels::portable {

/// The numbers of a Random under one key.
class RandomStream {
 public:
  TROUPE_HOST_DEVICE RandomStream(const Random& random, std::byte* key, std::int64_t key_stride)
      : stream_(scramble(scramble(scramble(at<std::uint64_t>(key, 0)) ^ at<std::uint64_t>(key, key_stride)) ^
                         random.sequence)),
        first_(at<std::uint64_t>(key, 2 * key_stride) * random.elements_per_row) {}

  TROUPE_HOST_DEVICE float operator()(std::int64_t index) const {
    return static_cast<float>(scramble(stream_ ^ scramble(first_ + index)) >> 40U) * 0x1p-24F;
  }

 private:
  std::uint64_t stream_;
  std::uint64_t first_;
};

struct RandomWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::none;

  Random random;
  std::int64_t key_stride;

  template <class>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    at<float>(buffers.output, index) = RandomStream{random, buffers.inputs[0], key_stride}(index);
  }
};

struct DropoutWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::floating;

  Dropout dropout;
  ElementType element;
  Walk<2> walk;  ///< The input, and its places in the whole tensor.
  std::int64_t first;
  std::int64_t key_stride;

  template <class T>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    const Offsets<2> offsets = walk(index);
    const bool is_kept =
        RandomStream{dropout.random, buffers.inputs[1], key_stride}(first + offsets[1]) >= dropout.ratio;
    store(buffers.output, element, index,
          is_kept ? load<T>(buffers.inputs[0], element, offsets[0]) * T(dropout.factor) : T(0));
  }
};

}  // namespace troupe::kernels::portable
