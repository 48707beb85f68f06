"""Planning, with no job to run."""

import contextlib
import dataclasses
import pathlib
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from troupe import _native, arrays
from troupe.jobs import interruptibly
from troupe.model import source_of
from troupe.options import PlanOptions
from troupe.results import Plan


def plan(
    model: Any,
    data: arrays.Data | None = None,
    *,
    shape: Mapping[str, Sequence[int] | int] | None = None,
    train: bool = False,
    generate: bool = False,
    optimizer: Any = None,
    **options: Unpack[PlanOptions],
) -> Plan:
    """As `troupe plan`: the devices and a file's weights need not exist. A module needs `data`."""
    if train and generate:
        raise TypeError("a plan is for training or for generation, not both")
    given: dict[str, Any] = dict(options)
    if isinstance(optimizer, str):
        given["optimizer"], optimizer = optimizer, None
    with contextlib.ExitStack() as stack:
        if arrays.is_torch(model, "Module"):
            export, data, given = export_for_plan(model, data, train, generate, optimizer, given)
            model = stack.enter_context(export.source(needs_weights=False))
        page = pathlib.Path(
            given.setdefault("html", f"{stack.enter_context(tempfile.TemporaryDirectory())}/plan.html")
        )
        source = source_of(model)
        given |= source.options
        sizes = {name: [size] if isinstance(size, int) else size for name, size in (shape or {}).items()}
        inputs = ({} if data is None else arrays.dataset(data)) | {"shapes": sizes}
        make = _native.plan_training if train else _native.plan_inference
        summary = interruptibly(
            lambda: (
                _native.plan_generation(source.model, given)
                if generate
                else make(source.model, given, inputs)
            )
        )
        return dataclasses.replace(summary, page=page.read_text(encoding="utf-8"))


def export_for_plan(
    module: Any,
    data: arrays.Data | None,
    train: bool,
    generate: bool,
    optimizer: Any,
    options: dict[str, Any],
) -> tuple[Any, arrays.Data | None, dict[str, Any]]:
    from troupe import exporting
    from troupe.module_training import ModuleTraining

    if generate:
        return exporting.export_for_tokens(module), None, options
    if not isinstance(data, Mapping):
        raise TypeError("a module needs a batch of its arguments: plan(module, {...})")
    if not train:
        export = exporting.export_for_inference(module, data)
        return export, export.arrays_of(data), options
    training = ModuleTraining(module, optimizer, options)
    options = training.trace(data)
    rows = next(len(value) for value in data.values() if getattr(value, "ndim", 0) > 0)
    return training.export, training.arrays_of(data), {"batch_size": rows} | options
