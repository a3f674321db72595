"""What a layer may read beside its input, and what it may report beside its output."""

import inspect
import re
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

Values = list[tuple[str, Tensor]]  # a name stands once for each layer that gave it


class Report(NamedTuple):
    """What the layers have added to the loss and logged, in one forward pass."""

    losses: Values
    logs: Values

    @classmethod
    def joined(cls, reports: Iterable["Report"]) -> "Report":
        whole = cls([], [])
        for report in reports:
            whole.losses.extend(report.losses)
            whole.logs.extend(report.logs)
        return whole

    def summed_losses(self) -> dict[str, Tensor]:
        return {name: values.sum() for name, values in _by_name(self.losses).items()}

    def mean_logs(self) -> dict[str, Tensor]:
        return {name: values.mean() for name, values in _by_name(self.logs).items()}


def _by_name(values: Values) -> dict[str, Tensor]:
    grouped: dict[str, list[Tensor]] = {}
    for name, value in values:
        grouped.setdefault(name, []).append(value)
    # The layers of a large model may lie on several devices.
    return {name: torch.stack([v.to(own[0].device) for v in own]) for name, own in grouped.items()}


class Context:
    """Given to each layer whose `forward` has a parameter called `context`.

    `resets` is `[B, T]` and true where a document starts, or None. `block` counts from 0.
    """

    def __init__(
        self, tokens: Tensor | None, resets: Tensor | None, block: int, device: torch.device
    ) -> None:
        self._tokens = tokens
        self._device = device
        self.resets = resets
        self.block = block
        self.report = Report([], [])

    @property
    def tokens(self) -> Tensor:
        """The input ids, `[B, T]`."""
        if self._tokens is None:
            raise ValueError("a layer reads context.tokens, so give input_ids, not inputs_embeds")
        return self._tokens

    def add_loss(self, name: str, loss: Tensor) -> None:
        """Train on `loss`, a mean over the tokens. It is logged as `train/NAME`."""
        self.report.losses.append((name, self._scalar(name, loss)))

    def log(self, name: str, value: Tensor | float) -> None:
        """Log `value` as `layers/NAME`: the mean over the layers that give it."""
        self.report.logs.append((name, self._scalar(name, value).detach()))

    def _scalar(self, name: str, value: Tensor | float) -> Tensor:
        if not torch.compiler.is_compiling() and not re.fullmatch(r"[\w./-]+", name):
            raise ValueError(f"a metric's name is of letters, digits and _./-, got {name!r}")
        if not isinstance(value, Tensor):
            return torch.full((), float(value), device=self._device)
        if value.numel() != 1:
            raise ValueError(f"{name!r} must be one number, got a tensor of {list(value.shape)}")
        return value.reshape(()).to(torch.promote_types(value.dtype, torch.float32))


def takes_context(layer: nn.Module) -> bool:
    return "context" in inspect.signature(layer.forward).parameters
