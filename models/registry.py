"""Mixers and MLPs by name: the choices in `model.mixers` and `model.mlps`."""

import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from ..kernels import Ops
from ..kernels.registry import Registry
from .config import ModelConfig
from .layers import SwiGLUMLP
from .mixers.attention import Attention
from .mixers.llama import LlamaAttention
from .mixers.recurrence import Recurrence

Factory = Callable[..., nn.Module]
OwnFactory = TypeVar("OwnFactory", bound=Factory)

MIXERS = Registry[Factory](
    "mixer",
    {
        "recurrence": Recurrence.from_config,
        "attention": Attention.over_the_document,
        "window": Attention.over_a_window,
        "llama": LlamaAttention.over_the_document,
        "llama_window": LlamaAttention.over_a_window,
    },
)
MLPS = Registry[Factory]("MLP", {"swiglu": SwiGLUMLP.from_config})


def register_mixer(name: str) -> Callable[[OwnFactory], OwnFactory]:
    """A decorator that makes a module class a choice in `model.mixers`.

    It is built as `Mixer(config, ops=ops, **options)`, with `model.mixer_options.NAME`.
    `forward(x, resets, state)` takes `[B, T, width]`, and returns the same shape and a state.
    With an `initial_state(batch)` of tensors, or tuples of them, generation reads each token once.
    """
    return MIXERS.decorator(name)


def register_mlp(name: str) -> Callable[[OwnFactory], OwnFactory]:
    """A decorator that makes a module class a choice in `model.mlps`.

    It is built as `MLP(config, ops=ops, **options)`, with `model.mlp_options.NAME`.
    `forward(x)` takes `[B, T, width]`, and returns the same shape.
    """
    return MLPS.decorator(name)


@dataclass(frozen=True)
class Choice:
    """A layer as a config names it."""

    registry: Registry[Factory]
    name: str
    options: dict[str, Any]

    @classmethod
    def mixer(cls, name: str, config: ModelConfig) -> "Choice":
        return cls(MIXERS, name, config.mixer_options.get(name, {}))

    @classmethod
    def mlp(cls, name: str, config: ModelConfig) -> "Choice":
        return cls(MLPS, name, config.mlp_options.get(name, {}))

    def __str__(self) -> str:
        return f"{self.registry.kind} {self.name!r}"

    @property
    def is_mixer(self) -> bool:
        return self.registry is MIXERS

    @property
    def is_built_in(self) -> bool:
        return self.name in self.registry.built_in

    def factory(self) -> Factory:
        """Raises ValueError if there is none, or if it is built in and has been given options."""
        key = f"model.{self.registry.kind.lower()}"
        if self.options and self.is_built_in:
            raise ValueError(f"{key}_options.{self.name}: only a plugin's layer takes options")
        return self.registry.require(f"{key}s", self.name)

    def build(self, config: ModelConfig, vocab_size: int, ops: Ops) -> nn.Module:
        # A model that will be loaded is built on the meta device. But a plugin may have tensors
        # that are not stored, so its layer gets real ones.
        needs_values = torch.get_default_device().type == "meta" and not self.is_built_in
        with torch.device("cpu") if needs_values else nullcontext():
            return build_layer(self.factory(), config, vocab_size, ops, self.options)


def choices_of(config: ModelConfig) -> list[Choice]:
    """Each different mixer and MLP of a model."""
    mixers = [Choice.mixer(name, config) for name in dict.fromkeys(config.mixers)]
    return mixers + [Choice.mlp(name, config) for name in dict.fromkeys(config.mlps)]


def build_layer(
    factory: Factory, config: ModelConfig, vocab_size: int, ops: Ops, options: dict[str, Any]
) -> nn.Module:
    """A factory that requires a `vocab_size` is given the model's."""
    wanted = inspect.signature(factory).parameters.get("vocab_size")
    if wanted is not None and wanted.default is wanted.empty:
        options = {"vocab_size": vocab_size} | options
    return factory(config, ops=ops, **options)


def require_patches(plugins: list[str]) -> None:
    """Raises ValueError unless each of these files or modules has been imported."""
    for name in plugins:
        module = name.removesuffix(".py")
        if module not in sys.modules and f"gatefuse_plugin_{module}" not in sys.modules:
            raise ValueError(
                f"this model was trained with the plugin {name}, which changes gatefuse's own "
                f"code: give plugins=[{name}], or in Python import that first"
            )
