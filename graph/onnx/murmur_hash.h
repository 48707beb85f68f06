#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <string_view>

namespace troupe::graph::importer {

/// MurmurHash3's x86 variant of 128 bits, which conda-forge has no library for.
inline std::array<std::uint32_t, 4> murmur_hash(std::string_view text, std::uint32_t seed) {
  using Lanes = std::array<std::uint32_t, 4>;
  constexpr Lanes factors{0x239b961b, 0xab0e9789, 0x38b34ae5, 0xa1e38b93};
  constexpr Lanes addends{0x561ccd1b, 0x0bcaa747, 0x96cd1c35, 0x32ac3b17};
  Lanes hash{seed, seed, seed, seed};
  for (std::size_t start = 0; start < text.size(); start += sizeof hash) {
    const std::string_view part = text.substr(start, sizeof hash);
    Lanes block{};
    std::memcpy(block.data(), part.data(), part.size());
    for (int lane = 0; lane < 4; ++lane) {
      const int next = (lane + 1) % 4;
      hash[lane] ^= std::rotl(block[lane] * factors[lane], 15 + lane) * factors[next];
      if (part.size() == sizeof hash)
        hash[lane] = (std::rotl(hash[lane], 19 - 2 * lane) + hash[next]) * 5 + addends[lane];
    }
  }
  const auto blend = [&] {
    hash[0] = std::reduce(hash.begin(), hash.end());
    for (int lane = 1; lane < 4; ++lane) hash[lane] += hash[0];
  };
  for (std::uint32_t& lane : hash) lane ^= static_cast<std::uint32_t>(text.size());
  blend();
  for (std::uint32_t& lane : hash) {
    lane = (lane ^ (lane >> 16U)) * 0x85ebca6b;
    lane = (lane ^ (lane >> 13U)) * 0xc2b2ae35;
    lane ^= lane >> 16U;
  }
  blend();
  return hash;
}

}  // namespace troupe::graph::importer
