#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "kernels/contracts.h"

namespace troupe::kernels {

/// How many calls of each kind had which Dispatch.
struct CallCounts {
  struct Split {
    std::int64_t vendor = 0;
    std::int64_t plain = 0;

    friend bool operator==(const Split&, const Split&) = default;
  };

  static constexpr std::array<std::string_view, 3> kinds{"products", "convolutions", "attention"};

  void add(const Call& call, Dispatch dispatch) {
    if (dispatch == Dispatch::no_choice) return;
    Split& split = by_kind[is_any_of<MatMul, QuantizedMatMul, IntegerMatMul>(call) ? 0
                           : is_any_of<Convolution>(call)                          ? 1
                                                                                   : 2];
    ++(dispatch == Dispatch::vendor ? split.vendor : split.plain);
  }

  CallCounts& operator+=(const CallCounts& other) {
    for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
      by_kind[kind].vendor += other.by_kind[kind].vendor;
      by_kind[kind].plain += other.by_kind[kind].plain;
    }
    return *this;
  }

  std::array<Split, kinds.size()> by_kind;
};

}  // namespace troupe::kernels
