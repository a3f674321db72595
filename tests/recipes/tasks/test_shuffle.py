import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from gatefuse.recipes.tasks.shuffle import LazyPermutation


@given(st.integers(1, 2000), st.integers(0, 99))
@example(1, 0)
@example(1024, 0)
def test_every_row_comes_once(size, seed):
    order = LazyPermutation(size, np.random.default_rng(seed))
    assert sorted(order[number] for number in range(size)) == list(range(size))


def test_neighbours_in_the_order_lie_anywhere_in_the_corpus():
    order = LazyPermutation(10**7, np.random.default_rng(0))
    places = np.array([order[number] for number in range(2000)]) / 10**7
    assert np.histogram(places, 10, (0, 1))[0].min() > 150
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 0.1
