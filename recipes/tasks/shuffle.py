"""A random order of more sequences than memory should list."""

import math

import numpy as np

ROUNDS = 6


class LazyPermutation:
    """A Feistel network on a square that just holds `size`, in memory of the order of its side."""

    def __init__(self, size: int, random: np.random.Generator) -> None:
        self.size, self.side = size, math.isqrt(size - 1) + 1
        self.rounds = random.integers(self.side, size=(ROUNDS, self.side))

    def __getitem__(self, number: int) -> int:
        while True:  # a number past the end is permuted again, until its cycle comes back inside
            left, right = divmod(number, self.side)
            for shifts in self.rounds:
                left, right = right, (left + int(shifts[right])) % self.side
            number = left * self.side + right
            if number < self.size:
                return number
