"""Puts groups in order, and says which gaps to the best are more than the noise of the seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

ERROR_RATE = 0.05  # of a whole comparison: the chance that it tells any two equal models apart


@dataclass(frozen=True)
class Gap:
    """How far a group is behind the best."""

    name: str
    size: float
    interval: tuple[float, float] | None  # None if the seeds show no spread

    @property
    def resolved(self) -> bool:
        return self.interval is not None and self.interval[0] > 0


@dataclass(frozen=True)
class Ranking:
    leader: str
    gaps: list[Gap]  # of the others, in order

    @property
    def winner(self) -> str | None:
        return self.leader if all(gap.resolved for gap in self.gaps) else None


def rank(scores: Mapping[str, Sequence[float]], higher_is_better: bool = False) -> Ranking:
    """`scores` has, for each of two or more groups, one score a seed.

    The best is picked after the fact, so any pair could have been compared. The error rate is
    shared among all of them (Bonferroni).
    """
    sign = -1 if higher_is_better else 1
    losses = {name: sign * np.array(own, np.float64) for name, own in scores.items()}
    leader, *others = sorted(losses, key=lambda name: losses[name].mean())
    error_rate = ERROR_RATE / math.comb(len(scores), 2)
    gaps = []
    for name in others:
        size = float(losses[name].mean() - losses[leader].mean())
        margin = _margin(losses[leader], losses[name], error_rate)
        gaps.append(Gap(name, size, (size - margin, size + margin) if margin else None))
    return Ranking(leader, gaps)


def _margin(one: np.ndarray, other: np.ndarray, error_rate: float) -> float | None:
    """Half the width of Welch's interval for the difference of two means."""
    fewest = min(len(one), len(other))
    if fewest < 2 or not (np.ptp(one) or np.ptp(other)):
        return None
    a, b = one.var(ddof=1) / len(one), other.var(ddof=1) / len(other)
    degrees = (a + b) ** 2 / (a**2 / (len(one) - 1) + b**2 / (len(other) - 1))
    # With 2 seeds against 10, Welch's degrees of freedom alone would double the error rate.
    if len(one) != len(other):
        degrees = min(degrees, fewest - 1)
    return float(stdtrit(degrees, 1 - error_rate / 2) * math.sqrt(a + b))
