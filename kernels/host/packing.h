#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "kernels/kernel.h"

namespace troupe::kernels::host {

/// The order in which a product's tiles read its right operand. A float32 matrix that is put into it ahead
/// needs no packing at each launch, and takes the same bytes. The order holds for this processor alone.
///
/// The matrix is divided into slabs, each of which keeps its place: parts of the depth if it lies by rows,
/// and groups of columns if it lies by columns. A slab holds a block for each of its parts of the depth. A
/// block holds its whole panels, and then the rows of the columns that are left.
class Packing {
 public:
  static constexpr std::int64_t group_columns = 256;

  /// Absent unless the call is a product whose right operand is one dense matrix, which can be packed.
  static std::optional<Packing> of(const Call& call);

  Bytes size() const { return Bytes{sizeof(float) * depth_ * columns_}; }

  // Both work in place, with a copy of one slab.
  void pack(std::byte* matrix) const;
  void unpack(std::byte* matrix) const;

  /// In floats, for the start of a part of the depth and of a panel. The panels of a group follow each other.
  std::int64_t offset_of(std::int64_t depth, std::int64_t column) const;

  friend bool operator==(const Packing&, const Packing&) = default;

 private:
  Packing(std::int64_t depth, std::int64_t columns, bool by_rows);

  template <class Move>
  void rearrange(std::byte* matrix, const Move& move) const;

  std::int64_t depth_;
  std::int64_t columns_;
  bool by_rows_;
  std::int64_t part_;
  std::int64_t slab_depth_;
  std::int64_t slab_columns_;
};

/// The kernel of a call whose right operand is in the order of `Packing::of(call)`. It has the workspace and
/// gives the bits of the call's usual kernel.
std::unique_ptr<Kernel> prepare_packed(const Call& call, const Device& device);

}  // namespace troupe::kernels::host
