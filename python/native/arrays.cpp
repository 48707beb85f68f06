#include "arrays.h"

#include <nanobind/ndarray.h>

#include "troupe/dlpack.h"

namespace troupe::python {

Tensor tensor_of(nb::handle array) {
  using Array = nb::ndarray<nb::ro>;
  const auto owner = std::make_shared<Array>(nb::cast<Array>(array, false));
  const DLTensor described{.device = {static_cast<DLDeviceType>(owner->device_type()), owner->device_id()},
                           .ndim = static_cast<int>(owner->ndim()),
                           .dtype = {owner->dtype().code, owner->dtype().bits, owner->dtype().lanes},
                           .shape = const_cast<std::int64_t*>(owner->shape_ptr()),
                           .strides = const_cast<std::int64_t*>(owner->stride_ptr())};
  // An array on a GPU is ready on the default stream, by DLPack's rules.
  return {
      dlpack::type_of(described), {owner, const_cast<void*>(owner->data())}, dlpack::device_of(described)};
}

Tensors tensors_of(const nb::dict& arrays) {
  Tensors tensors;
  for (const auto [name, array] : arrays) tensors[nb::cast<std::string>(name)] = tensor_of(array);
  return tensors;
}

nb::tuple array_of(const Tensor& tensor) {
  const ElementType element =
      tensor.element() == ElementType::bfloat16 ? ElementType::int16 : tensor.element();
  const DLDataType type =
      std::ranges::find(dlpack::types, element, &std::pair<ElementType, DLDataType>::first)->second;
  const nb::capsule owner{new Tensor{tensor}, [](void* held) noexcept { delete static_cast<Tensor*>(held); }};
  const std::vector<std::size_t> shape{tensor.shape().begin(), tensor.shape().end()};
  nb::ndarray<nb::numpy> array{
      tensor.bytes().data(), shape.size(), shape.data(), owner, nullptr, {type.code, type.bits, type.lanes}};
  return nb::make_tuple(to_string(tensor.element()), array.cast());
}

nb::dict arrays_of(const Tensors& tensors) {
  nb::dict arrays;
  for (const auto& [name, tensor] : tensors) arrays[text_of(name)] = array_of(tensor);
  return arrays;
}

Dataset dataset_of(const nb::dict& parts) {
  Dataset data{nb::cast<std::vector<std::string>>(parts.get("files", nb::list{})),
               tensors_of(nb::cast<nb::dict>(parts.get("tensors", nb::dict{})))};
  data.shapes = nb::cast<Shapes>(parts.get("shapes", nb::dict{}));
  return data;
}

ElementType element_named(const std::string& name) {
  for (const auto& [element, type] : dlpack::types) {
    if (to_string(element) == name) return element;
  }
  throw Refusal{"troupe has no element type " + name};
}

}  // namespace troupe::python
