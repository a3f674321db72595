"""Mixers by name. The built-in ones register as a plugin's do."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from ...kernels import Ops
from ...kernels.registry import Registry
from ..config import ModelConfig

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])
MIXERS = Registry[Callable[..., nn.Module]]("mixer", {})


def register_mixer(name: str) -> Callable[[Factory], Factory]:
    """A decorator that makes a module class a choice in `model.mixers`.

    It is built as `Mixer(config, ops=ops, **options)`, with `model.mixer_options.NAME`.
    `forward(x, resets, state)` takes `[B, T, width]`, and returns the same shape and a state.
    With an `initial_state(batch)` of tensors, or tuples of them, generation reads each token once.
    """
    MIXERS.check_name(name)

    def register(factory: Factory) -> Factory:
        MIXERS.add(name, factory, factory)
        return factory

    return register


def factory_of(name: str) -> Callable[..., nn.Module]:
    return MIXERS.require("model.mixers", name)


def build_mixer(name: str, config: ModelConfig, ops: Ops) -> nn.Module:
    return factory_of(name)(config, ops=ops, **config.mixer_options.get(name, {}))
