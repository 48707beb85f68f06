#pragma once

#include "troupe/tensor.h"

namespace troupe::pipeline {

struct NonFinite {
  std::size_t nans = 0;
  std::size_t infinities = 0;
};

NonFinite count_non_finite(const Tensor& tensor);

/// "[1, 2, 3, 4, ..., 96, 97, 98, 99]"
std::string ends_of(const Tensor& tensor);

/// The min, max, mean and population deviation of the finite values, and the count of the others.
std::string statistics_of(const Tensor& tensor);

}  // namespace troupe::pipeline
