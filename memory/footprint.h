#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "troupe/bytes.h"

namespace troupe::memory {

enum class Use { weights, gradients, optimizer_state, pages, activations, links, workspace };

inline constexpr std::array all_uses{Use::weights,     Use::gradients, Use::optimizer_state, Use::pages,
                                     Use::activations, Use::links,     Use::workspace};

/// An amount of memory, by what it is used for.
class Footprint {
 public:
  constexpr Footprint() = default;
  constexpr Footprint(Use use, Bytes bytes) { (*this)[use] = bytes; }

  constexpr Bytes& operator[](Use use) { return bytes_[static_cast<std::size_t>(use)]; }
  constexpr Bytes operator[](Use use) const { return bytes_[static_cast<std::size_t>(use)]; }

  constexpr Bytes total() const {
    Bytes sum;
    for (const Bytes bytes : bytes_) sum += bytes;
    return sum;
  }

  constexpr Footprint& operator+=(const Footprint& other) {
    for (const Use use : all_uses) (*this)[use] += other[use];
    return *this;
  }

  constexpr Footprint& operator-=(const Footprint& other) {
    for (const Use use : all_uses) (*this)[use] -= other[use];
    return *this;
  }

  friend constexpr Footprint operator+(Footprint a, const Footprint& b) { return a += b; }
  friend constexpr bool operator==(const Footprint&, const Footprint&) = default;

 private:
  std::array<Bytes, all_uses.size()> bytes_{};
};

std::string to_string(Use use);                     ///< "optimizer state"
std::string to_string(const Footprint& footprint);  ///< "3.0 MiB (weights 2.0 MiB, links 1.0 MiB)"

}  // namespace troupe::memory
