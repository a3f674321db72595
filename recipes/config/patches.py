"""Finds what a plugin has replaced in gatefuse's models and kernels, and puts it back."""

import inspect
import sys
from typing import Any

PACKAGES = ("gatefuse.models", "gatefuse.kernels")
ABSENT = object()

Snapshot = dict[Any, dict[str, Any]]  # the attributes of each module and class


def snapshot() -> Snapshot:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(PACKAGES)]
    classes = [
        value
        for module in modules
        for value in vars(module).values()
        if inspect.isclass(value) and value.__module__.startswith(PACKAGES)
    ]
    return {owner: dict(vars(owner)) for owner in (*modules, *classes)}


def replaced_since(before: Snapshot) -> list[tuple[Any, str, Any]]:
    """Each owner and attribute, with what it was. A class may also gain one that it inherited."""
    found = []
    for owner, attributes in before.items():
        for name, value in vars(owner).items():
            old = attributes.get(name, ABSENT)
            is_own = name in attributes or (inspect.isclass(owner) and callable(value))
            if is_own and value is not old:
                found.append((owner, name, old))
    return found


def undo(replaced: list[tuple[Any, str, Any]]) -> None:
    for owner, name, old in reversed(replaced):
        if old is ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, old)
