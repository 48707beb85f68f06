"""A graph knows nothing of autograd. What a module tells it is written into the graph, or refused."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from troupe.errors import Refusal


def refuse_backward_hooks(module: torch.nn.Module) -> None:
    hooked = [
        name for name, part in module.named_modules() if part._backward_hooks or part._backward_pre_hooks
    ]
    hooked += [
        name
        for name, parameter in module.named_parameters()
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    ]
    if hooked:
        raise Refusal(f"{hooked[0] or 'the module'} has a backward hook, which troupe cannot run")


class ExplicitDetach(torch.overrides.TorchFunctionMode):
    """Turns `no_grad` and `.data` into `detach`, which the exporter keeps."""

    def __init__(self) -> None:
        super().__init__()
        self.cut_off = WeakIdKeyDictionary()  # What was made without a gradient from what had one.

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        if function is torch.Tensor.register_hook:
            raise Refusal("the module puts a hook on a gradient, which troupe cannot run")
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            return function(*args, **kwargs or {})
        given = [one for one in pytree.tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        changes_first = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if not torch.is_grad_enabled():
            if changes_first and given and given[0].requires_grad:
                raise Refusal(f"the module calls {name} under no_grad on a tensor that has a gradient")
            result = function(*args, **kwargs or {})
            if any(one.requires_grad or one in self.cut_off for one in given):
                made = (one for one in pytree.tree_leaves(result) if isinstance(one, torch.Tensor))
                self.cut_off.update({one: True for one in made if not any(one is old for old in given)})
            return result
        if changes_first and given and given[0] in self.cut_off and any(one.requires_grad for one in given):
            raise Refusal(f"the module calls {name} on a result of no_grad; write it out of place")
        args, kwargs = self.detached((args, kwargs or {}))
        return function(*args, **kwargs)

    def detached(self, values: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self.detached_tensor, values)

    def detached_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
            raise Refusal(
                f"the module has a gradient of its own, {type(tensor.grad_fn).__name__}, and troupe takes "
                "each gradient from the forward pass"
            )
        return tensor.detach() if tensor in self.cut_off else tensor
