"""Between the user's arrays and the dense ones that cross into the library."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from troupe.errors import Refusal
from troupe.options import Path

# An array is NumPy's, PyTorch's, or any other that has `__dlpack__`.
Arrays = Mapping[str, Any]
Data = Arrays | Path | Sequence[Path]


def is_torch(value: object, kind: str = "Tensor") -> bool:
    """Nothing can be PyTorch's before that has been imported."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch.nn if kind == "Module" else torch, kind))


def dense(value: Any) -> Any:
    """It copies only what is not dense already."""
    if is_torch(value):
        tensor = value.detach().resolve_neg().contiguous()
        if tensor.is_cuda:  # The library's copies wait only for the default stream.
            cuda = sys.modules["torch"].cuda
            cuda.default_stream(tensor.device).wait_stream(cuda.current_stream(tensor.device))
        return tensor
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise Refusal(f"troupe takes arrays of numbers, not of {array.dtype}")
    return np.require(array, array.dtype.newbyteorder("="), ["C", "A"])


def all_dense(arrays: Arrays) -> dict[str, Any]:
    if not isinstance(arrays, Mapping):
        raise TypeError(f"the inputs go in a dict, by their names, and not in a {type(arrays).__name__}")
    return {name: dense(value) for name, value in arrays.items() if value is not None}


def dataset(data: Data) -> dict[str, Any]:
    if isinstance(data, Mapping):
        return {"tensors": all_dense(data)}
    files = [data] if isinstance(data, str | os.PathLike) else data
    return {"files": [os.fspath(file) for file in files]}


def to_numpy(result: tuple[str, np.ndarray]) -> np.ndarray:
    """NumPy has no bfloat16, so it gets the same values as float32."""
    element, array = result
    if element != "bfloat16":
        return array
    return np.asarray(array.astype(np.int32) << 16).view(np.float32)


def to_torch(result: tuple[str, np.ndarray]) -> Any:
    import torch

    element, array = result
    return torch.from_numpy(array).view(torch.bfloat16) if element == "bfloat16" else torch.from_numpy(array)
