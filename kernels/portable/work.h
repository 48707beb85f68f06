#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/kernel.h"
#include "kernels/portable/lanes.h"
#include "kernels/portable/walk.h"

// A work is a trivially copyable description of one launch, with no address in it. It has one of
//
//   template <class T>             void item(const Buffers&, std::int64_t index) const;
//   template <class T, class Team> void row(const Team&, const Buffers&, std::int64_t index) const;
//
// where T is the type to compute in. Items, like rows, are independent, and neighbours touch neighbouring
// memory. launch.h says what a Team is. A work that `widens` has `int Size = 1` after T, and is also compiled
// for float in octets; see lanes.h.
namespace troupe::kernels::portable {

enum class Form : std::uint8_t { items, rows };

/// What a work is compiled for. Every instantiation is a GPU kernel, so fewer is better.
enum class Types : std::uint8_t {
  none,      ///< It ignores T.
  single,    ///< float
  floating,  ///< float and double
  all,       ///< int64 and uint64 too
};

struct Buffers {
  static constexpr int inputs_max = 6;

  std::byte* inputs[inputs_max];
  std::byte* output;
  Fault* fault;
  std::int32_t tag;

  /// Whether an index is in range, after counting a negative one from the end. If not, it is reported.
  TROUPE_HOST_DEVICE bool admit(std::int64_t& index, std::int64_t size, bool wraps) const {
    if (wraps && index < 0 && index >= -size) index += size;
    if (index >= 0 && index < size) return true;
#ifdef __CUDA_ARCH__
    const bool is_first = atomicCAS(&fault->raised, 0, 1) == 0;
#else
    const bool is_first = __sync_bool_compare_and_swap(&fault->raised, 0, 1);
#endif
    if (is_first) {
      fault->tag = tag;
      fault->index = index;
      fault->size = size;
    }
    return false;
  }
};

/// How the inputs of a work lie, where they all have one shape.
struct Inputs {
  static constexpr int count_max = 4;

  Walk<count_max> walk;
  Offsets<count_max> strides;  ///< Along the innermost axis.
  ElementType elements[count_max];
  int count;

  /// An input that is absent reads as 0.
  TROUPE_HOST_DEVICE Strip strip(const Buffers& buffers, int input, std::int64_t first, int length) const {
    return {buffers.inputs[input], elements[input], first, input < count ? length : 0,
            static_cast<int>(strides[input])};
  }
};

/// A team of one.
struct SerialTeam {
  template <class Value, class Item, class Combine>
  TROUPE_HOST_DEVICE Value fold(std::int64_t count, Value identity, Item item, Combine join) const {
    // Blocks keep the rounding error of a long sum small.
    constexpr std::int64_t block = 64;
    Value total = identity;
    for (std::int64_t first = 0; first < count; first += block) {
      Value part = identity;
      for (std::int64_t i = first; i < smaller(first + block, count); ++i) part = join(part, item(i));
      total = join(total, part);
    }
    return total;
  }

  template <class Item>
  TROUPE_HOST_DEVICE void each(std::int64_t count, Item item) const {
    for (std::int64_t i = 0; i < count; ++i) item(i);
  }

  TROUPE_HOST_DEVICE void synchronize() const {}
};

template <class T, class Team, class Item>
TROUPE_HOST_DEVICE T sum_over(const Team& team, std::int64_t count, Item item) {
  return team.fold(count, T(0), item, [](T a, T b) { return a + b; });
}

/// Gives each row to one thread, which suits rows that are short or that lie side by side.
template <class Work>
struct Alone {
  static constexpr Form form = Form::items;
  static constexpr Types types = Work::types;
  static constexpr bool widens = true;

  Work work;

  template <class T, int Size = 1>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    work.template row<T, Size>(SerialTeam{}, buffers, index);
  }
};

}  // namespace troupe::kernels::portable
