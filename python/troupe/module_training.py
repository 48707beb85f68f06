"""What PyTorch itself says of how a module is trained."""

from typing import Any

import torch

from troupe import arrays, autograd, exporting
from troupe.errors import Refusal

GROUP_NUMBERS = ("lr", "weight_decay", "momentum", "betas", "eps")

# The options that an optimizer of PyTorch's stands for.
OPTIMIZER_OPTIONS = {*GROUP_NUMBERS, "group", "no_decay", "trainable", "freeze"}


def rule_of(optimizer: torch.optim.Optimizer) -> str:
    kind = type(optimizer)
    if kind not in (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD):
        raise Refusal(f"troupe follows AdamW, Adam and SGD, and not {kind.__module__}.{kind.__qualname__}")
    rules = set()
    for group in optimizer.param_groups:
        if unknown := [
            key for key in ("amsgrad", "maximize", "dampening", "differentiable") if group.get(key)
        ]:
            raise Refusal(f"troupe does not follow the optimizer's {unknown[0]}={group[unknown[0]]}")
        if kind is torch.optim.SGD:
            rules.add("nesterov" if group["nesterov"] else "sgd")
        else:
            rules.add("adamw" if kind is torch.optim.AdamW or group.get("decoupled_weight_decay") else "adam")
    if len(rules) > 1:
        raise Refusal(f"the optimizer's groups must have one rule, but have {sorted(rules)}")
    return rules.pop()


def numbers_of(group: dict[str, Any]) -> dict[str, Any]:
    return {
        key: tuple(map(float, group[key])) if key == "betas" else float(group[key])
        for key in GROUP_NUMBERS
        if key in group
    }


def batch_normalization_buffers(module: torch.nn.Module) -> set[str]:
    parts = (part for part in module.modules() if isinstance(part, torch.nn.modules.batchnorm._BatchNorm))
    own = {id(buffer) for part in parts for buffer in part.buffers()}
    return {name for name, buffer in module.named_buffers(remove_duplicate=False) if id(buffer) in own}


class ModuleTraining:
    """A module and any optimizer, as the library's graph and options."""

    export: exporting.Export

    def __init__(
        self, module: torch.nn.Module, optimizer: torch.optim.Optimizer | None, options: dict[str, Any]
    ) -> None:
        self.module, self.optimizer, self.options = module, optimizer, options
        # With a loss of troupe's, the labels are not the module's to see, unless they are its input too.
        self.has_own_loss = not {"loss", "labels", "shift_labels"} & options.keys()
        if optimizer is None:
            return
        rule_of(optimizer)
        if any(optimizer.state.values()):
            raise Refusal(
                "the optimizer has taken steps, and troupe starts from none; resume from a checkpoint of "
                "troupe's"
            )
        if clash := sorted(OPTIMIZER_OPTIONS & options.keys()):
            raise TypeError(f"{clash[0]} is for the optimizer to say")
        if {"lora_rank", "adapter"} & options.keys():
            raise TypeError(
                "the optimizer does not know troupe's adapters; leave it out, or wrap the module with PEFT"
            )
        own = {id(parameter) for parameter in module.parameters()}
        if any(id(parameter) not in own for group in optimizer.param_groups for parameter in group["params"]):
            raise Refusal("the optimizer has a parameter that is not the module's")

    def trace(self, batch: arrays.Arrays) -> dict[str, Any]:
        """Exports the module for batches like this, and gives the library's options."""
        pick = exporting.own_loss if self.has_own_loss else exporting.first_output
        autograd.refuse_backward_hooks(self.module)
        self.export = exporting.Export(self.module, self.arguments_in(batch), pick, trains=True)
        if changed := sorted(self.export.changed_buffers - batch_normalization_buffers(self.module)):
            raise Refusal(
                f"the module changes its buffers {changed}, and troupe follows only batch normalisation's"
            )
        self.parts, self.parameters = list(self.module.modules()), list(self.module.parameters())
        if hidden := self.hidden_parameters():
            raise Refusal(f"the module's state_dict does not have its parameter {hidden[0]} as it is")
        self.modes = self.present_modes()
        self.names = {id(self.export.state[name]): name for name in self.export.weights}
        counters = (name for name in self.export.changed_buffers if name.endswith("num_batches_tracked"))
        self.counts = {name: self.export.state[name].clone() for name in counters}

        options = ({"loss": "output:loss"} if self.has_own_loss else {}) | self.options
        if self.optimizer is None:
            says_what = {"trainable", "lora_rank", "adapter"} & options.keys()
            return options if says_what else options | {"trainable": self.trained_among(self.parameters)}
        self.patterns = [self.trained_among(group["params"]) for group in self.optimizer.param_groups]
        trainable = [name for names in self.patterns for name in names]
        if not trainable:
            raise Refusal("the loss depends on none of the optimizer's parameters that require a gradient")
        return options | {
            "optimizer": rule_of(self.optimizer),
            "group": self.groups(),
            "trainable": trainable,
        }

    def hidden_parameters(self) -> list[str]:
        stored = {id(tensor) for tensor in self.module.state_dict(keep_vars=True).values()}
        return [
            name
            for name, one in self.module.named_parameters()
            if one.requires_grad and id(one) not in stored
        ]

    def trained_among(self, parameters: list[torch.nn.Parameter]) -> list[str]:
        return [self.names[id(one)] for one in parameters if one.requires_grad and id(one) in self.names]

    def present_modes(self) -> list[bool]:
        return [part.training for part in self.parts] + [
            parameter.requires_grad for parameter in self.parameters
        ]

    def arguments_in(self, batch: arrays.Arrays) -> arrays.Arrays:
        labels = self.options.get("labels", "labels")
        if self.has_own_loss or (labels in exporting.argument_names(self.module) and labels != "labels"):
            return batch
        return {name: value for name, value in batch.items() if name != labels}

    def arrays_of(self, batch: arrays.Arrays) -> dict[str, Any]:
        arguments = self.arguments_in(batch)
        return self.export.arrays_of(arguments) | {
            name: batch[name] for name in batch if name not in arguments
        }

    def groups(self) -> list[dict[str, Any]]:
        """As they are now."""
        if self.optimizer is None:
            return []
        if len(self.optimizer.param_groups) != len(self.patterns):
            raise Refusal("the optimizer has gained a group since the first step; make a new Trainer")
        return [
            numbers_of(group) | {"params": names}
            for group, names in zip(self.optimizer.param_groups, self.patterns, strict=True)
        ]

    def begin_step(self) -> list[dict[str, Any]]:
        if self.present_modes() != self.modes:
            raise Refusal(
                "train(), eval() or requires_grad has changed the module since the first step; change it "
                "back, or make a new Trainer"
            )
        if self.optimizer is not None:
            self.optimizer._opt_called = True  # Or a scheduler warns that it was stepped first.
        return self.groups()

    def state_dict(self, weights: dict[str, Any], steps: int) -> dict[str, torch.Tensor]:
        trained = {
            id(self.export.state[name]): arrays.to_torch(value)
            for name, value in weights.items()
            if name in self.export.state
        }
        trained |= {id(self.export.state[name]): count + steps for name, count in self.counts.items()}
        if any(name not in self.export.state for name in weights):
            raise Refusal("the module has no place for troupe's adapters; use save_adapter")
        state: Any = self.module.state_dict()
        for name, held in self.module.state_dict(keep_vars=True).items():
            state[name] = trained.get(id(held), state[name])
        return state  # type: ignore[no-any-return]
