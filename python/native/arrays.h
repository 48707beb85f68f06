#pragma once

#include "bindings.h"

// Tensors cross by DLPack, with no copy.
namespace troupe::python {

/// The tensor keeps the array alive. It must be dense.
Tensor tensor_of(nb::handle array);
Tensors tensors_of(const nb::dict& arrays);

/// The name of the element type, and a NumPy array. NumPy has no bfloat16, so that comes as its bits.
nb::tuple array_of(const Tensor& tensor);
nb::dict arrays_of(const Tensors& tensors);

/// From a dict with any of "files", "tensors" and "shapes".
Dataset dataset_of(const nb::dict& parts);

ElementType element_named(const std::string& name);

}  // namespace troupe::python
