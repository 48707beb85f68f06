#pragma once

#include <cstdint>
#include <vector>

#include "troupe/tensor_type.h"

// The arithmetic of the double's libraries, which is all in double and rounded once.
namespace troupe::cuda_double {

/// Elements in a GPU's memory, which must be open.
struct Numbers {
  ElementType element = ElementType::float32;
  const void* data = nullptr;
  bool is_tf32 = false;  ///< They are rounded so as they are read.

  double get(std::int64_t index) const;
  void set(std::int64_t index, double value) const;

  std::vector<double> first(std::int64_t count) const;
};

/// To 11 significant bits.
double round_to_tf32(double value);

/// A library's alpha or beta, which lies in host memory.
double read_factor(ElementType element, const void* factor);

}  // namespace troupe::cuda_double
