"""Inference."""

from typing import Any, Unpack

from troupe import _native, arrays
from troupe.jobs import Future, Job, interruptibly
from troupe.model import Source, source_of
from troupe.options import PipelineOptions
from troupe.results import StageStatistics


class Pipeline(Job[_native.Pipeline]):
    """Serves an ONNX file, a `troupe.Model`, or a torch.nn.Module in its `eval` mode. Any thread may call it.

    It loads and compiles for `example` now, which a module needs: a dict of its keyword arguments.
    """

    def __init__(
        self, model: Any, *, example: arrays.Arrays | None = None, **options: Unpack[PipelineOptions]
    ) -> None:
        def load(source: Source) -> _native.Pipeline:
            return interruptibly(lambda: _native.Pipeline(source.model, source.options | options))

        self._export = None
        if not arrays.is_torch(model, "Module"):
            job = load(source_of(model))
        elif example is None:
            raise TypeError("a module needs an example of its arguments: Pipeline(module, example={...})")
        else:
            from troupe.exporting import export_for_inference

            self._export = export_for_inference(model, example)
            with self._export.source() as source:
                job = load(source)
        super().__init__(job, options.get("html"), model)
        if example is not None:
            self.prepare(example)

    def prepare(self, example: arrays.Arrays) -> None:
        """Loads the weights and compiles for inputs like these, which a request would else wait for."""
        interruptibly(lambda: self._job.prepare(self._inputs_of(example)))

    def submit(
        self, inputs: arrays.Arrays, *, timeout: float | None = None, tag: str = ""
    ) -> Future[dict[str, Any]]:
        """Never waits. The arrays are not copied, so they must not change until the request has ended.

        The outputs are NumPy's arrays, or PyTorch's tensors on the device of any such input.
        """
        given = self._inputs_of(inputs)
        device = next((value.device for value in given.values() if arrays.is_torch(value)), None)

        def convert(outputs: dict[str, Any]) -> dict[str, Any]:
            if device is None:
                return {name: arrays.to_numpy(output) for name, output in outputs.items()}
            return {name: arrays.to_torch(output).to(device) for name, output in outputs.items()}

        return self._start(
            lambda events, number, stop: self._job.post(events, number, stop, given, timeout, tag), convert
        )

    def run(self, inputs: arrays.Arrays) -> dict[str, Any]:
        future = self.submit(inputs)
        try:
            return future.result()
        finally:
            future.cancel()

    def statistics(self) -> list[StageStatistics]:
        return self._job.statistics()

    def _inputs_of(self, inputs: arrays.Arrays) -> dict[str, Any]:
        return arrays.all_dense(inputs if self._export is None else self._export.arrays_of(inputs))
