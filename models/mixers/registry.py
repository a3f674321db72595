"""Mixers by name. The built-in ones register as a plugin's do."""

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from ...kernels import Ops
from ...kernels._plugins import is_rerun
from ..config import BUILT_IN_MIXERS, ModelConfig

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])
MIXERS: dict[str, Callable[..., nn.Module]] = {}
REGISTRARS: dict[str, dict[str, Any]] = {}  # the globals of the module behind each name


def register_mixer(name: str) -> Callable[[Factory], Factory]:
    """A decorator that makes a module class a choice in `model.mixers`.

    It is built as `Mixer(config, ops=ops, **options)`, with `model.mixer_options.NAME`.
    `forward(x, resets, state)` takes `[B, T, width]`, and returns the same shape and a state.
    With an `initial_state(batch)` of tensors, or tuples of them, generation reads each token once.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII):
        raise ValueError(
            f'register_mixer takes a name, as in @register_mixer("shift"); got {name!r}'
        )
    caller = inspect.stack(0)[1].frame.f_globals

    def register(factory: Factory) -> Factory:
        if name in MIXERS and not is_rerun(REGISTRARS[name], caller):
            raise ValueError(f"the mixer name {name!r} is taken: choose another")
        MIXERS[name], REGISTRARS[name] = factory, caller
        return factory

    return register


def factory_of(name: str) -> Callable[..., nn.Module]:
    if name not in MIXERS:
        known = ", ".join(dict.fromkeys([*BUILT_IN_MIXERS, *MIXERS]))
        raise ValueError(
            f"model.mixers: {name!r} is none of {known}. If it is a plugin's, give its file as "
            "plugins=[FILE.py], or in Python import that file first"
        )
    return MIXERS[name]


def build_mixer(name: str, config: ModelConfig, ops: Ops) -> nn.Module:
    return factory_of(name)(config, ops=ops, **config.mixer_options.get(name, {}))
