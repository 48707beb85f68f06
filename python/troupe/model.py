"""Describing a model."""

import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import DTypeLike

from troupe import _native, arrays
from troupe.options import ModelOptions, Path

Type = tuple[DTypeLike, Sequence[int | None]]


@dataclass(frozen=True)
class Source:
    """A model as the library takes it. A file may be a graph whose weights lie elsewhere."""

    model: _native.Model | Path
    options: dict[str, Any] = field(default_factory=dict)


class Model:
    """Stages, joined by the names of their tensors: ONNX files, and Python functions."""

    def __init__(self, file: Path | None = None, **options: Unpack[ModelOptions]) -> None:
        if file is None and options:
            raise TypeError("these options are for a file")
        self._model = _native.Model() if file is None else _native.Model.load(file, dict(options))
        self._functions: list[object] = []

    @classmethod
    def from_pretrained(cls, name: Path, **options: Unpack[ModelOptions]) -> Self:
        """A Hugging Face model, which takes `input_ids` and `attention_mask`. Its weights stay on disk."""
        from troupe.checkpoints import Checkpoint

        source = Checkpoint(name).source()
        return cls(source.model, **(source.options | options))  # type: ignore[arg-type]

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | None]) -> Self:
        """Declares what requests bring, unless a file reads it. None stands for any size."""
        self._model.input(name, np.dtype(dtype).name, [-1 if size is None else size for size in shape])
        return self

    def add(
        self,
        name: str,
        stage: Path | Callable[..., Any],
        inputs: Sequence[str] = (),
        outputs: Sequence[str] = (),
        *,
        device: int | None = None,
        returns: Sequence[Type] | Callable[..., Sequence[Type]] | None = None,
        independent_rows: bool = False,
        **options: Unpack[ModelOptions],
    ) -> Self:
        """Adds a file, whose inputs and outputs the lists rename, or a function of NumPy arrays.

        A function gives an array or a tuple of them, like its inputs unless `returns` has a dtype and a shape
        for each. None there is that size of the first input. `returns` may also be a function of the inputs'
        such pairs. With `independent_rows` the function may get parts of a batch. `device` pins the stage to
        a place in the device list.
        """
        wiring = _native.Wiring(name, inputs, outputs, device)
        if not callable(stage):
            self._model.add_file(wiring, stage, dict(options))
            return self
        if options:
            raise TypeError(f"a function takes none of the options {list(options)}")

        def run(given: list[tuple[str, np.ndarray]]) -> list[Any]:
            results = stage(*map(arrays.to_numpy, given))
            return [arrays.dense(one) for one in (results if isinstance(results, tuple) else [results])]

        def signature(types: list[tuple[str, Sequence[int]]]) -> list[tuple[str, Sequence[int]]]:
            if returns is None:
                return types[: len(outputs)]
            first = types[0][1] if types else ()
            return [
                (
                    np.dtype(dtype).name,
                    [first[axis] if size is None else size for axis, size in enumerate(shape)],
                )
                for dtype, shape in (returns(*types) if callable(returns) else returns)
            ]

        # The collector cannot see into the library, so a method of a job's owner would never be freed.
        self._functions += [run, signature]
        self._model.add_function(wiring, weakref.proxy(run), weakref.proxy(signature), independent_rows)
        return self

    def weight(self, name: str) -> np.ndarray:
        return arrays.to_numpy(self._model.weight(name))

    def save(self, file: Path, stages: Sequence[str] = ()) -> None:
        self._model.save(file, stages)

    @classmethod
    def _of(cls, described: _native.Model, functions: list[object]) -> Self:
        model = cls()
        model._model, model._functions = described, functions
        return model


def functions_of(model: object) -> list[object]:
    """Whatever runs a model must hold these."""
    return list(model._functions) if isinstance(model, Model) else []


def source_of(model: object) -> Source:
    if isinstance(model, Source):
        return model
    if isinstance(model, Model):
        return Source(model._model)
    if isinstance(model, str | os.PathLike):
        return Source(model)
    raise TypeError(
        f"a model is a path, a troupe.Model or a torch.nn.Module, and not a {type(model).__name__}"
    )
