"""The conventions by which transformers calls a model, which differ between its releases."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

# Later releases renamed `past_key_values`, both as an argument and as an output.
_FIELDS = {field.name for field in dataclasses.fields(CausalLMOutputWithPast)}
CACHE = "cache" if "cache" in _FIELDS else "past_key_values"


def rename_cache(options: dict[str, Any], name: str) -> dict[str, Any]:
    """`options` with the cache under `name`, whichever of its names it came by."""
    new, old = options.pop("cache", None), options.pop("past_key_values", None)
    cache = old if new is None else new
    return options if cache is None else options | {name: cache}


def share_of_step(targets: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor | float:
    """Under gradient accumulation, `Trainer` passes the number of targets in the whole step."""
    if num_items_in_batch is None:
        return 1.0
    return (targets != -100).sum() / torch.as_tensor(num_items_in_batch, device=targets.device)


def transformers_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `forward` its cache as `cache`, and honours `return_dict`.

    Libraries pass many arguments that mean nothing here. Those that would change the result are
    refused.
    """

    @functools.wraps(forward)
    def call(self: Any, input_ids: Any = None, *args: Any, **options: Any) -> Any:
        if options.get("output_attentions") or self.config.output_attentions:
            raise ValueError("output_attentions: a gatefuse model never forms attention weights")
        if options.get("is_causal") is False or not getattr(self.config, "is_causal", True):
            raise ValueError("is_causal=False: a gatefuse model reads only from left to right")
        for name in ("cu_seq_lens_q", "seq_idx"):
            if options.get(name) is not None and options.get("position_ids") is None:
                raise ValueError(f"{name} is not read: also give position_ids that restart at 0")
        as_dict = options.pop("return_dict", None)
        if as_dict is None:
            as_dict = self.config.return_dict
        output = forward(self, input_ids, *args, **rename_cache(options, "cache"))
        return output if as_dict else output.to_tuple()

    return call
