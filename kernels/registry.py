"""Things by name, to which plugins add: backends here, and layers and optimisers elsewhere."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

Entry = TypeVar("Entry")
Function = TypeVar("Function")


class Origin(NamedTuple):
    """The function or class behind an entry, and the module that defines it."""

    definition: Any
    module: ModuleType | None

    @classmethod
    def of(cls, function: Any) -> "Origin":
        while isinstance(function, functools.partial):
            function = function.func
        if inspect.ismethod(function):  # such as the `apply` of an autograd function
            function = function.__self__
        function = inspect.unwrap(function)
        return cls(function, sys.modules.get(getattr(function, "__module__", "")))

    def repeats(self, earlier: "Origin") -> bool:
        """Whether this is the same file imported again, or a notebook's cell that runs again."""
        if self.definition is earlier.definition:
            return True
        file = getattr(self.module, "__file__", None)
        if file is None:
            return self.module is earlier.module
        return self.module is not earlier.module and file == getattr(earlier.module, "__file__", "")


class Registry(Mapping[str, Entry]):
    def __init__(self, kind: str, built_in: Mapping[str, Entry]) -> None:
        self.kind = kind
        self.built_in = built_in
        self.plugins: dict[str, Entry] = {}
        self.origins: dict[str, Origin] = {}

    def __getitem__(self, name: str) -> Entry:
        return self.built_in[name] if name in self.built_in else self.plugins[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self.built_in, *self.plugins])

    def __len__(self) -> int:
        return len(self.built_in) + len(self.plugins)

    def decorator(self, name: str) -> Callable[[Function], Function]:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII):
            call = f'@register_{self.kind.lower()}("mine")'
            raise ValueError(f"a new {self.kind} takes a name, as in {call}; got {name!r}")

        def register(function: Any) -> Any:
            self.add(name, function, function)
            return function

        return register

    def add(self, name: str, entry: Entry, function: Any) -> None:
        """`function` is the entry or a part of it. It shows whether the same code runs again."""
        origin = Origin.of(function)
        if name in self.built_in or (name in self and not origin.repeats(self.origins[name])):
            raise ValueError(f"the {self.kind} name {name!r} is taken: choose another")
        self.plugins[name] = entry
        self.origins[name] = origin

    def remove(self, name: str) -> None:
        self.plugins.pop(name, None)
        self.origins.pop(name, None)

    def require(self, key: str, name: str) -> Entry:
        """The entry that the setting `key` names."""
        if name not in self:
            raise ValueError(
                f"{key}: {name!r} is none of {', '.join(self)}. If it is a plugin's, give its "
                "file as plugins=[FILE.py], or in Python import that file first"
            )
        return self[name]
