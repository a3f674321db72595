"""Rotary position embeddings (RoPE) as Llama has them, with the scalings that extend a context.

A scaling slows some pairs of channels down by its `factor`. Its keys are those of transformers.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

CONTEXT = "original_max_position_embeddings"  # the length that was trained before the scaling
REQUIRED_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", CONTEXT, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", CONTEXT),
}
OPTIONAL_KEYS = {"yarn": ("attention_factor", "beta_fast", "beta_slow")}


def check_scaling(scaling: dict[str, Any]) -> None:
    """Raises ValueError unless it is empty, or a scaling that `Rope` implements in full."""
    if not scaling:
        return
    kind = scaling.get("rope_type")
    if not isinstance(kind, str) or kind not in REQUIRED_KEYS:
        raise ValueError(
            f"model.rope_scaling.rope_type must be one of {', '.join(REQUIRED_KEYS)}; got {kind!r}"
        )
    for key in dict.fromkeys([*REQUIRED_KEYS[kind], *scaling]):
        if key == "rope_type":
            continue
        if key not in (*REQUIRED_KEYS[kind], *OPTIONAL_KEYS.get(kind, ())):
            raise ValueError(f"model.rope_scaling.{key} is not implemented for {kind}")
        value = scaling.get(key)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"model.rope_scaling.{key} must be a positive number, got {value!r}")
    if kind == "llama3" and scaling["high_freq_factor"] <= scaling["low_freq_factor"]:
        raise ValueError("model.rope_scaling.high_freq_factor must be above low_freq_factor")


@dataclass(frozen=True)
class Rope:
    """It keeps no tensor, so casting a model to 16 bits cannot round its frequencies."""

    head_dim: int
    theta: float
    scaling: dict[str, Any]

    def table(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and the sines `[..., head_dim / 2]` of `positions` `[...]`, in fp32."""
        angles = positions[..., None] * self.frequencies(positions.device)
        if self.magnitude == 1:
            return angles.cos(), angles.sin()
        return self.magnitude * angles.cos(), self.magnitude * angles.sin()

    @property
    def magnitude(self) -> float:
        """Of the cosines and the sines."""
        if self.scaling.get("rope_type") != "yarn":
            return 1.0
        usual = 1 + 0.1 * math.log(max(self.scaling["factor"], 1))
        return self.scaling.get("attention_factor", usual)

    def frequencies(self, device: torch.device) -> Tensor:
        pairs = torch.arange(self.head_dim // 2, dtype=torch.float32, device=device)
        frequencies = 1 / self.theta ** (pairs / (self.head_dim // 2))
        scaling = self.scaling
        if not scaling:
            return frequencies
        slowed = frequencies / scaling["factor"]
        if scaling["rope_type"] == "linear":
            return slowed
        if scaling["rope_type"] == "llama3":
            turns = frequencies * (scaling[CONTEXT] / math.tau)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            share_slowed = (high - turns) / (high - low)
        else:
            first = max(math.floor(self._pair_that_turns(scaling.get("beta_fast", 32))), 0)
            last = math.ceil(self._pair_that_turns(scaling.get("beta_slow", 1)))
            share_slowed = (pairs - first) / (min(last, self.head_dim - 1) - first or 1e-3)
        return frequencies.lerp(slowed, share_slowed.clamp(0, 1))

    def _pair_that_turns(self, turns: float) -> float:
        """The index of the pair that makes so many turns over the original context."""
        period = self.scaling[CONTEXT] / turns
        return self.head_dim / 2 * math.log(period / math.tau) / math.log(self.theta)
