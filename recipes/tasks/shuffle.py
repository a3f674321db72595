"""Random orders: of more sequences than memory should list, and of a text that is still read."""

import functools
import math

import numpy as np

ROUNDS = 6
SMALLEST_WINDOW = 1024  # sequences
WINDOW_GROWTH = 8  # a window adds one part in so many to the sequences before it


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


def window_of(number: int) -> range:
    """The sequences among which this one is shuffled, where a source is read on demand."""
    window = range(SMALLEST_WINDOW)
    while number >= window.stop:
        size = max(SMALLEST_WINDOW, window.stop // WINDOW_GROWTH)
        window = range(window.stop, window.stop + size)
    return window


class WindowedPermutation:
    """Shuffles window by window, so the order of a whole window is the same for any `size`."""

    def __init__(self, size: int, seed: int) -> None:
        self.size, self.seed = size, seed
        self._order = functools.lru_cache(maxsize=2)(self._shuffle)

    def _shuffle(self, window: range) -> np.ndarray:
        random = np.random.default_rng([self.seed, 0, window.start])
        return window.start + random.permutation(min(window.stop, self.size) - window.start)

    def __getitem__(self, number: int) -> int:
        window = window_of(number)
        return int(self._order(window)[number - window.start])
