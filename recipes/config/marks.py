"""What a key's annotation can say beside its type. A mark on a section holds for all its keys."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

TEXT = "is taken literally"
PATHS = "one such text, or a list of them"
FIXED = "a resume cannot change it"
STEERED = "a resume may change it, though the rest of its section is fixed"
TOKENS = "a resume may change it, such as a path, as long as the tokens stay the same"
MACHINE = "belongs to the machine, so a resume decides it afresh"
LOCAL = "never taken from a file or from a stored run"


@dataclass(frozen=True)
class ReadBy:
    """The recipes that read a key, besides those that read its section. Unmarked means all."""

    recipes: tuple[str, ...]


@dataclass(frozen=True)
class Only:
    """A key has an effect only where `applies(settings)`. Elsewhere, giving it earns a warning."""

    condition: str
    applies: Callable[[Any], object]


@dataclass(frozen=True)
class Rule:
    """A value other than null is refused unless `holds(value)`."""

    wanted: str
    holds: Callable[[Any], bool]


def read_by(*recipes: str) -> ReadBy:
    return ReadBy(recipes)


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


def up_to(most: float) -> Rule:
    return Rule(f"more than 0 and at most {most:,}", lambda value: 0 < value <= most)


T = TypeVar("T")
Text = Annotated[str | None, TEXT]
Paths = Annotated[Any, PATHS]
Positive = Annotated[T, Rule("more than 0", lambda value: 0 < value < math.inf)]
NonNegative = Annotated[T, Rule("0 or more", lambda value: 0 <= value < 2**63)]
Fraction = Annotated[float, Rule("from 0 to 1", lambda value: 0 <= value <= 1)]
BelowOne = Annotated[float, Rule("at least 0 and less than 1", lambda value: 0 <= value < 1)]
