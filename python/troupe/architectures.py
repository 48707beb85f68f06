"""Builds a checkpoint's module from the code of `transformers`, with no memory for its weights."""

import pathlib
from typing import Any

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode

from troupe.errors import Refusal
from troupe.exporting import export_for_tokens

LENGTH_MAX = 1 << 17


def class_of(config: Any, embeds: bool) -> Any:
    named = (getattr(transformers, name, None) for name in config.architectures or [])
    own = next(
        (kind for kind in named if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)),
        None,
    )
    if config.is_encoder_decoder:
        raise Refusal(
            f"{config.model_type} is an encoder and a decoder; export it with Optimum, and use a Pipeline"
        )
    if embeds or own is None:
        return (transformers.MODEL_MAPPING if embeds else transformers.MODEL_FOR_CAUSAL_LM_MAPPING)[
            type(config)
        ]
    return own


def module_without_weights(kind: Any, config: Any) -> Any:
    """Its parameters are made on the meta device. Buffers are real, since no file has a rotary table."""

    def to_meta(_module: Any, _name: str, parameter: Any) -> Any:
        return (
            None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        )

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        module = kind._from_config(config, dtype=torch.float32)
    if module._can_set_experts_implementation():
        module.set_experts_implementation("batched_mm")
    # The exporter wants one device throughout, so the parameters then claim to be on the host.
    parameters = list(module.parameters())
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = {
            id(one): torch.nn.Parameter(torch.empty(one.shape, dtype=one.dtype), one.requires_grad)
            for one in parameters
        }
    for part in module.modules():
        part._parameters.update(
            {name: fakes[id(one)] for name, one in part._parameters.items() if one is not None}
        )
    return module


def stored_name(aliases: list[str], prefix: str, stored: set[str]) -> str | None:
    """A checkpoint has one name for a tied weight, and may be of the model with or without its head."""
    for alias in aliases:
        older = alias.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        )
        for name in (alias, older):
            for form in (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}"):
                if form in stored:
                    return form
    return None


def export_without_weights(
    folder: pathlib.Path, stored: set[str], embeds: bool, path: pathlib.Path
) -> dict[str, Any]:
    """Gives what must be known besides the graph."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.use_cache = False
        module = module_without_weights(class_of(config, embeds), config)
    except (KeyError, ValueError) as error:
        raise Refusal(
            f"transformers has no such model, and troupe runs no code from a repository: {error}"
        ) from error
    if module.main_input_name != "input_ids":
        raise Refusal(
            f"{config.model_type} takes no tokens; load it with transformers, and give troupe the module"
        )
    export = export_for_tokens(module)
    aliases: dict[int, list[str]] = {}
    for name, tensor in export.state.items():
        aliases.setdefault(id(tensor), []).append(name)
    locations = {
        name: stored_name(aliases[id(export.state[name])], module.base_model_prefix, stored)
        for name in export.weights
    }
    if missing := [name for name, location in locations.items() if location is None]:
        raise Refusal(
            f"the checkpoint has no {missing[0]}, or lays it out otherwise; load it with transformers, and "
            "give troupe the module"
        )
    export.write(path, {name: location for name, location in locations.items() if location is not None})
    positions = min(getattr(config, "max_position_embeddings", LENGTH_MAX), LENGTH_MAX)
    return {"generates": module.can_generate(), "longest": export.conditions.longest_sequence(positions)}
