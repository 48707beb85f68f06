"""From a torch.nn.Module to a graph. Its weights stay where they are."""

import contextlib
import inspect
import logging
import pathlib
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx_ir
import onnx_ir.passes.common
import torch

from troupe import arrays
from troupe.autograd import ExplicitDetach
from troupe.errors import Refusal
from troupe.model import Source
from troupe.shape_conditions import ShapeConditions

# From what a module returns to the tensors that are wanted.
Pick = Callable[[Any], dict[str, torch.Tensor]]


def all_outputs(result: Any) -> dict[str, torch.Tensor]:
    if isinstance(result, tuple | list):
        result = {f"output_{place}": value for place, value in enumerate(result)}
    named = result if isinstance(result, Mapping) else {"output": result}
    return dict(pair for name, value in named.items() for pair in tensors_in(str(name), value))


def tensors_in(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Those in lists and dicts are named as in "hidden_states.0"."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | tuple | list):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(f"{name}.{key}", part)


def first_output(result: Any) -> dict[str, torch.Tensor]:
    return dict(list(all_outputs(result).items())[:1])


def own_loss(result: Any) -> dict[str, torch.Tensor]:
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    loss = loss[0] if isinstance(loss, tuple | list) and loss else loss
    if not isinstance(loss, torch.Tensor) or loss.dim() != 0:
        raise Refusal(
            "the module must return its loss, as a scalar or an object with `.loss`; give it its labels, or "
            'name a loss of troupe\'s, as in loss="cross-entropy"'
        )
    return {"loss": loss}


class Call(torch.nn.Module):
    """Takes a module's keywords in order. It has the module's own children, so that no name changes."""

    def __init__(self, module: torch.nn.Module, call: Callable[..., tuple[torch.Tensor, ...]]) -> None:
        super().__init__()
        for part in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "training"):
            self.__dict__[part] = module.__dict__[part]
        self.call = call

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.call(*tensors)


def split_arguments(batch: arrays.Arrays) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays, and the constants."""
    tensors = {name: value for name, value in batch.items() if hasattr(value, "__dlpack__")}
    constants = {name: value for name, value in batch.items() if name not in tensors}
    for name, _ in tensors_in("the argument", constants):
        raise Refusal(
            f"{name.replace('.', ' ', 1)} is a tensor in a list or a dict; give each its own keyword"
        )
    return tensors, constants


def argument_names(module: torch.nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


def with_two_rows(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch would take a size of 1 as fixed."""
    return torch.cat([tensor, tensor]) if tensor.dim() > 0 and len(tensor) == 1 else tensor


@contextlib.contextmanager
def exporter_quiet() -> Iterator[None]:
    """Its warnings are for those who call it themselves."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None or isinstance(error, Refusal) else root_cause(error.__cause__)


class Export:
    """Every size that the module's code leaves free stays free."""

    def __init__(
        self, module: torch.nn.Module, example: arrays.Arrays, pick: Pick, trains: bool = False
    ) -> None:
        given, self.constants = split_arguments(example)
        self.inputs = list(given)
        # A hook may give `state_dict` other names or tensors than the graph has.
        self.state: dict[str, torch.Tensor] = dict(module.named_buffers(remove_duplicate=False))
        self.state.update(module.named_parameters(remove_duplicate=False))
        device = next((tensor.device for tensor in self.state.values()), "cpu")
        tensors = [torch.as_tensor(value).to(device, copy=True) for value in given.values()]
        if all(len(tensor) == 1 for tensor in tensors if tensor.dim() > 0):
            tensors = [with_two_rows(tensor) for tensor in tensors]
        outputs: dict[str, None] = {}

        def call(*values: torch.Tensor) -> tuple[torch.Tensor, ...]:
            arguments = dict(zip(self.inputs, values, strict=True)) | self.constants
            if trains:
                with torch.enable_grad(), ExplicitDetach() as mode:
                    result = module(**arguments)
                picked: dict[str, torch.Tensor] = mode.detached(pick(result))
            else:
                picked = pick(module(**arguments))
            outputs.update(dict.fromkeys(picked))
            return tuple(picked.values())

        free = tuple(dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO) for tensor in tensors)
        try:
            with exporter_quiet():
                program = torch.onnx.export(
                    Call(module, call),
                    tuple(tensors),
                    input_names=self.inputs,
                    dynamic_shapes=(free,),
                    dynamo=True,
                    optimize=False,
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            cause = root_cause(error)
            if isinstance(cause, Refusal):
                raise cause from None
            raise Refusal(f"PyTorch cannot export the module: {type(cause).__name__}: {cause}") from error
        self.graph = program.model
        for value, name in zip(self.graph.graph.outputs, outputs, strict=True):
            value.name = name
        onnx_ir.passes.common.NameFixPass()(self.graph)
        self.conditions = ShapeConditions(program.exported_program, self.inputs)
        self.changed_buffers = set(program.exported_program.graph_signature.buffers_to_mutate.values())
        # The other buffers stay in the graph, since no checkpoint has them.
        stored = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
        self.weights = [
            name
            for name in self.graph.graph.initializers
            if name in self.state and id(self.state[name]) in stored
        ]

    def arrays_of(self, batch: arrays.Arrays) -> dict[str, Any]:
        """Raises Refusal unless the module would do for this batch what the graph does."""
        tensors, constants = split_arguments(batch)
        if tensors.keys() != set(self.inputs) or constants != self.constants:
            raise Refusal(
                f"the module was exported for the arrays {self.inputs} and the constants {self.constants}, "
                f"not for {list(tensors)} and {constants}"
            )
        self.conditions.check(tuple(tuple(tensors[name].shape) for name in self.inputs))
        return tensors

    def write(self, path: pathlib.Path, locations: Mapping[str, str]) -> None:
        """Each weight refers to a name, which the library looks up in its option `weights`."""
        for name, location in locations.items():
            value = self.graph.graph.initializers[name]
            held = value.const_value
            value.const_value = onnx_ir.ExternalTensor(
                location, None, None, held.dtype, shape=held.shape, name=name
            )
        onnx_ir.save(self.graph, path)

    @contextlib.contextmanager
    def source(self, needs_weights: bool = True) -> Iterator[Source]:
        absent = [
            name for name in self.graph.graph.initializers if name in self.state and self.state[name].is_meta
        ]
        is_meta = bool(absent)
        if is_meta and needs_weights:
            raise Refusal(
                "the module is on the meta device, and so has no weights; troupe.from_pretrained reads "
                "them from files"
            )
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "module.onnx")
            self.write(path, {name: name for name in self.weights + absent})
            tensors = {name: arrays.dense(self.state[name].cpu()) for name in self.weights if not is_meta}
            yield Source(path, {"weights": {"tensors": tensors}})


def export_for_inference(module: torch.nn.Module, example: arrays.Arrays, pick: Pick = all_outputs) -> Export:
    modes = {part: part.training for part in module.modules()}
    try:
        export = Export(module.eval(), example, pick)
    finally:
        for part, mode in modes.items():
            part.training = mode
    if export.changed_buffers:
        raise Refusal(
            f"each call of the module changes its buffers {sorted(export.changed_buffers)}, which a graph "
            "cannot"
        )
    return export


def export_for_tokens(module: torch.nn.Module) -> Export:
    """For a language model, whose first argument takes token ids."""
    names = argument_names(module)
    tokens = torch.ones(2, 13, dtype=torch.int64)
    example = {names[0]: tokens, "attention_mask": tokens, "token_type_ids": tokens * 0, "use_cache": False}
    if hasattr(module, "generate"):
        del example["token_type_ids"]
    return export_for_inference(
        module, {name: example[name] for name in example if name in names}, first_output
    )
