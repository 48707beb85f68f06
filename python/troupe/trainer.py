"""Training."""

import concurrent.futures
import contextlib
import itertools
import json
import operator
import os
import pathlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack

import numpy as np

from troupe import _native, arrays
from troupe.errors import Error, Refusal
from troupe.model import Model, Source, functions_of, source_of
from troupe.options import Devices, Path, TrainingOptions
from troupe.progress import ProgressBar, is_notebook
from troupe.results import Evaluation, StageStatistics, framed

Result = TypeVar("Result")


class Trainer:
    """Trains a torch.nn.Module, an ONNX file or a `troupe.Model`.

    `optimizer` is the name of one, or for a module PyTorch's own, whose groups are read at each step.
    A module is exported at its first batch, or for `example`, and is itself left as it is.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any = None,
        *,
        example: arrays.Arrays | None = None,
        **options: Unpack[TrainingOptions],
    ) -> None:
        if unknown := sorted(options.keys() - TrainingOptions.__optional_keys__):
            raise TypeError(f"there is no option {unknown[0]!r} here")
        # A timeline is recorded only for a page.
        self._options: dict[str, Any] = {"html": os.devnull if is_notebook() else None, **options}
        if isinstance(optimizer, str):
            self._options["optimizer"], optimizer = optimizer, None
        # The library takes one call at a time, and Ctrl-C reaches only a thread that is outside it.
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "troupe")
        self._trainer: _native.Trainer | None = None
        self._module = None
        self._functions = functions_of(model)
        self._last_weights: dict[str, Any] | None = None
        self._groups: list[dict[str, Any]] = []
        if arrays.is_torch(model, "Module"):
            from troupe.module_training import ModuleTraining

            self._module = ModuleTraining(model, optimizer, self._options)
        elif optimizer is not None:
            raise TypeError(
                "an optimizer of PyTorch's is for a module; give its name and numbers, as in "
                'optimizer="sgd", lr=0.1'
            )
        else:
            self._open(source_of(model), self._options)
        if example is not None:
            batch = self._arrays_of(example)
            self._call(lambda trainer: trainer.prepare(batch))

    def step(self, batch: arrays.Arrays) -> float:
        """Takes one step, and gives the loss before it. After Ctrl-C the step still finishes."""
        given = self._arrays_of(batch)
        self._follow_optimizer()
        return self._call(lambda trainer: trainer.step(given))

    def fit(
        self,
        data: arrays.Data | Iterable[arrays.Arrays],
        *,
        scheduler: Any = None,
        eval_data: arrays.Data | Iterable[arrays.Arrays] | None = None,
        save: Path | None = None,
        save_adapter: Path | None = None,
        progress: bool | None = None,
    ) -> list[float]:
        """A whole job, with a progress bar. It gives the losses.

        A dict of arrays, or files, are drawn from as `troupe train` does. Anything else gives its own
        batches, as a DataLoader does, and `scheduler` is stepped after each. Ctrl-C or an error keeps the
        work so far.
        """
        bar = ProgressBar(progress)
        try:
            if eval_data is not None and not is_dataset(eval_data):
                eval_data = joined(eval_data)  # type: ignore[arg-type]
            if not is_dataset(data):
                steps = self._steps_through(data, scheduler, eval_data, bar)  # type: ignore[arg-type]
                return self._keeping_work(steps, save, save_adapter)
            if scheduler is not None:
                raise TypeError("a scheduler is for data that comes in batches; otherwise give lr_decay")
            given = self._dataset_of(data)  # type: ignore[arg-type]
            evaluation = None if eval_data is None else self._dataset_of(eval_data)  # type: ignore[arg-type]
            self._follow_optimizer()
            stop = _native.Stop()
            job = self._worker.submit(
                lambda: self._opened().fit(given, evaluation, save, save_adapter, bar, stop)
            )
            try:
                return job.result()
            except BaseException:
                if not job.done():  # A signal's handler has raised.
                    stop.request()
                    job.result()
                raise
        finally:
            bar.finish()

    def evaluate(self, data: arrays.Data) -> Evaluation:
        """Over all of the data, with no dropout."""
        given = self._dataset_of(data)
        return self._call(lambda trainer: trainer.evaluate(given))

    def state_dict(self) -> dict[str, Any]:
        """For a module, all that `load_state_dict` wants. Otherwise the weights that training changes."""
        if self._module is not None and self._trainer is None and not self._options.get("resume"):
            return dict(self._module.module.state_dict())
        weights = self._call(_native.Trainer.weights) if self._last_weights is None else self._last_weights
        if self._module is None:
            return {name: arrays.to_numpy(weight) for name, weight in weights.items()}
        return self._module.state_dict(weights, self.steps_done)

    def model(self) -> Model:
        """With the present weights, for a Pipeline or a Generator."""
        return Model._of(self._call(_native.Trainer.model), self._functions)

    def save(self, file: Path, stages: Sequence[str] = ()) -> None:
        """Writes the model as .onnx, or the weights that have changed as .safetensors."""
        self._call(lambda trainer: trainer.save(file, stages))

    def save_adapter(self, folder: Path) -> None:
        self._call(lambda trainer: trainer.save_adapter(folder))

    def checkpoint(self) -> None:
        self._call(_native.Trainer.checkpoint)

    def set_devices(self, devices: Devices) -> None:
        if self._trainer is None:
            self._options["devices"] = devices
        else:
            self._call(lambda trainer: trainer.set_devices(devices))

    @property
    def steps_done(self) -> int:
        """With those of the checkpoint that it resumes from."""
        return (
            0
            if self._trainer is None and not self._options.get("resume")
            else self._call(_native.Trainer.steps_done)
        )

    def statistics(self) -> list[StageStatistics]:
        return [] if self._trainer is None else self._call(_native.Trainer.statistics)

    def plan(self) -> str:
        return self._call(_native.Trainer.plan)

    def report(self) -> Any:
        """What `troupe train --report` writes."""
        return json.loads(self._call(_native.Trainer.report))

    def close(self) -> None:
        """Writes a checkpoint and the options' files, and frees the devices. A module's state stays."""
        if self._trainer is None:
            return
        if self._module is not None and self._last_weights is None:
            with contextlib.suppress(Error):  # The job has failed, and said so.
                self._last_weights = self._call(_native.Trainer.weights)
        self._call(_native.Trainer.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _repr_html_(self) -> str | None:
        return framed(self._call(_native.Trainer.page)) if self.statistics() else None

    def _open(self, source: Source, options: dict[str, Any]) -> None:
        self._trainer = self._worker.submit(_native.Trainer, source.model, source.options | options).result()
        weakref.finalize(self, self._trainer.close)

    def _opened(self) -> _native.Trainer:
        if self._trainer is None:
            raise Refusal("the module has not been exported yet; take a step first, or give `example`")
        return self._trainer

    def _call(self, function: Callable[[_native.Trainer], Result]) -> Result:
        # The work holds this object, so that its finalizer cannot close the trainer under a step.
        if not threading.main_thread().is_alive():  # At exit the worker has ended.
            return function(self._opened())
        return self._worker.submit(lambda: function(self._opened())).result()

    def _arrays_of(self, batch: arrays.Arrays, rows: int | None = None) -> dict[str, Any]:
        """A module is called with at most `rows` of them at a time."""
        if self._module is None:
            return arrays.all_dense(batch)
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"a batch is a dict of the module's keyword arguments, and not a {type(batch).__name__}"
            )
        part = (
            {name: value[:rows] if getattr(value, "ndim", 0) > 0 else value for name, value in batch.items()}
            if rows
            else batch
        )
        if self._trainer is None:
            options = self._module.trace(part)
            with self._module.export.source() as source:
                self._open(source, options)
        return arrays.all_dense({name: batch[name] for name in self._module.arrays_of(part)})

    def _dataset_of(self, data: arrays.Data) -> dict[str, Any]:
        if isinstance(data, Mapping):
            return {"tensors": self._arrays_of(data, self._options.get("batch_size", 32))}
        if self._module is not None:
            raise TypeError("a module takes arrays, and not files")
        return arrays.dataset(data)

    def _follow_optimizer(self) -> None:
        if self._module is not None and (groups := self._module.begin_step()) != self._groups:
            self._call(lambda trainer: trainer.set_groups(groups))
            self._groups = groups

    def _steps_through(
        self,
        batches: Iterable[arrays.Arrays],
        scheduler: Any,
        eval_data: arrays.Data | None,
        bar: ProgressBar,
    ) -> Iterator[float]:
        epochs, limit = self._options.get("epochs", 1), self._options.get("steps")
        if self._options.get("resume") or epochs != int(epochs) or (epochs > 1 and iter(batches) is batches):
            raise Refusal(
                "to resume, or for such epochs, give the data as arrays or files, or call `step` yourself"
            )
        count = limit if limit is not None else operator.length_hint(batches) * int(epochs) or None
        done = 0
        for _ in range(int(epochs) if limit is None else limit):
            before = done
            for batch in batches:
                loss = self.step(batch)
                yield loss
                if scheduler is not None:
                    scheduler.step()
                bar.stepped(done := done + 1, count, loss)
                if done == limit:
                    break
            if eval_data is not None and done > before:
                bar.evaluated(self.evaluate(eval_data))
            if done in (limit, before):
                break

    def _keeping_work(
        self, steps: Iterator[float], save: Path | None, save_adapter: Path | None
    ) -> list[float]:
        def write(place_of: Callable[[Path], Path]) -> None:
            if save_adapter is not None:
                self.save_adapter(place_of(save_adapter))
            if save is not None:
                self.save(place_of(save))

        losses = list(itertools.islice(steps, 1))
        if losses:
            self._call(lambda trainer: trainer.check_saving(save, save_adapter))
        try:
            losses.extend(steps)
        except BaseException:
            with contextlib.suppress(Error):  # A step that has failed leaves nothing worth keeping.
                write(beside_any_result)
            raise
        write(lambda path: path)
        return losses


def beside_any_result(path: Path) -> pathlib.Path:
    """As the library names the result of a job that has not finished."""
    given = pathlib.Path(path)
    others = (f"{given.stem}.stopped{f'-{n}' if n > 1 else ''}{given.suffix}" for n in itertools.count(1))
    return next(one for one in itertools.chain([given], map(given.with_name, others)) if not one.exists())


def joined(batches: Iterable[arrays.Arrays]) -> dict[str, Any]:
    parts = list(batches)
    if not parts or not all(isinstance(part, Mapping) for part in parts):
        raise TypeError("eval_data is a dict of arrays, files, or batches that are such dicts")
    try:
        return {
            name: np.concatenate([np.asarray(part[name]) for part in parts])
            if getattr(first, "ndim", 0)
            else first
            for name, first in parts[0].items()
        }
    except ValueError as error:
        raise Refusal(f"the batches of eval_data must differ only in their rows; pad them: {error}") from None


def is_dataset(data: object) -> bool:
    files = data if isinstance(data, list | tuple) else [data]
    return isinstance(data, Mapping) or all(isinstance(file, str | os.PathLike) for file in files)
