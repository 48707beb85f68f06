#include "cuda_double/numbers.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "base/elements.h"

namespace troupe::cuda_double {

double Numbers::get(std::int64_t index) const {
  switch (element) {
    case ElementType::float16: return __half2float(static_cast<const __half*>(data)[index]);
    case ElementType::bfloat16: return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[index]);
    case ElementType::float32:
      return is_tf32 ? round_to_tf32(static_cast<const float*>(data)[index])
                     : static_cast<const float*>(data)[index];
    case ElementType::int8: return static_cast<const std::int8_t*>(data)[index];
    case ElementType::int32: return static_cast<const std::int32_t*>(data)[index];
    default: return static_cast<const double*>(data)[index];
  }
}

void Numbers::set(std::int64_t index, double value) const {
  void* target = const_cast<void*>(data);
  switch (element) {
    case ElementType::float16: static_cast<__half*>(target)[index] = __double2half(value); break;
    case ElementType::bfloat16: static_cast<__nv_bfloat16*>(target)[index] = __double2bfloat16(value); break;
    case ElementType::float32: static_cast<float*>(target)[index] = static_cast<float>(value); break;
    case ElementType::int32:
      static_cast<std::int32_t*>(target)[index] = static_cast<std::int32_t>(value);
      break;
    default: static_cast<double*>(target)[index] = value;
  }
}

std::vector<double> Numbers::first(std::int64_t count) const {
  std::vector<double> values(count);
  for (std::int64_t index = 0; index < count; ++index) values[index] = get(index);
  return values;
}

double round_to_tf32(double value) {
  int exponent = 0;
  const double fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(std::ldexp(fraction, 11)), exponent - 11);
}

double read_factor(ElementType element, const void* factor) {
  return Numbers{byte_width(element) == 2 ? ElementType::float32 : element, factor}.get(0);
}

}  // namespace troupe::cuda_double
