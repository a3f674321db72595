"""The Newton-Schulz iterations that both backends of Muon offer.

A step takes each singular value x of a matrix to a·x + b·x³ + c·x⁵. The matrix is first divided by
a norm that is at least its largest singular value. Runs store an iteration's name, so the numbers
under a name must never change.
"""

from typing import NamedTuple

MIN_NORM = 1e-7

Step = tuple[float, float, float]  # a, b and c


class Iteration(NamedTuple):
    rounds: list[list[Step]]  # the steps, in groups that may be taken on one Gram matrix
    tight_norm: bool  # (Σx⁴)^¼, which is nearer the largest value than the Frobenius norm is

    @property
    def steps(self) -> list[Step]:
        return [step for group in self.rounds for step in group]


JORDAN = (3.4445, -4.7750, 2.0315)  # of Jordan et al. (2024), which torch's Muon uses too

# The `express` steps follow Polar Express (Amsel et al., 2025): each is the minimax quintic for the
# range that the one before leaves, widened by 2 to 10% for the rounding of bf16. They take [0.008,
# 1] and [0.0025, 1] into [0.55, 1.25]. A steep first step is not safe in a round with another.
ITERATIONS = {
    "express3": Iteration(
        [
            [(4.0559, -10.9834, 7.7156)],
            [(3.9732, -10.3274, 6.9738), (4.5220, -9.9085, 6.3226)],
        ],
        tight_norm=True,
    ),
    "express4": Iteration(
        [
            [(3.6719, -8.2518, 5.2472), (3.8632, -9.5233, 6.2433)],
            [(3.7527, -8.7033, 5.2506), (4.4663, -9.5515, 5.9683)],
        ],
        tight_norm=True,
    ),
    "jordan5": Iteration([[JORDAN, JORDAN], [JORDAN, JORDAN], [JORDAN]], tight_norm=False),
}
