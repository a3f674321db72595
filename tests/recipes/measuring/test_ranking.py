"""How often a ranking tells models apart, on scores that are drawn at random."""

import math

import numpy as np
import pytest
from scipy import stats

from gatefuse.recipes.measuring.comparison.ranking import rank

TRIALS = 2000
SAMPLING_ERROR = 2 * math.sqrt(0.05 * 0.95 / TRIALS)  # of a measured rate of 5%


def rankings(means, seeds, trials=TRIALS):
    """Of groups whose seeds have a deviation of 1."""
    random = np.random.default_rng(0)
    groups = list(enumerate(zip(means, seeds, strict=True)))
    for _ in range(trials):
        yield rank({str(name): random.normal(mean, 1, count) for name, (mean, count) in groups})


@pytest.mark.parametrize(
    "seeds", [*([n] * groups for groups in (2, 6) for n in (2, 3, 10)), [2, 10]], ids=str
)
def test_equal_models_are_told_apart_in_at_most_one_trial_of_twenty(seeds):
    told_apart = [any(gap.resolved for gap in r.gaps) for r in rankings([0] * len(seeds), seeds)]
    assert np.mean(told_apart) <= 0.05 + SAMPLING_ERROR


def test_gap_of_two_deviations_is_almost_always_found_with_ten_seeds():
    winners = [ranking.winner for ranking in rankings([2, 0], [10, 10])]
    assert winners.count("1") >= 0.98 * TRIALS
    assert "0" not in winners


def test_interval_is_welchs_at_a_level_shared_among_all_pairs():
    scores = {"a": [0.9, 0.8, 0.85], "b": [0.5, 0.7, 0.4], "c": [0.1, 0.3, 0.2]}
    ranking = rank(scores, higher_is_better=True)
    welch = stats.ttest_ind(scores["a"], scores["b"], equal_var=False)
    assert (ranking.leader, ranking.gaps[0].name) == ("a", "b")
    assert ranking.gaps[0].interval == pytest.approx(welch.confidence_interval(1 - 0.05 / 3))


def test_winner_must_beat_every_group_and_not_only_the_second():
    ranking = rank({"a": [1.0, 1.01, 1.02], "b": [2.0, 2.01, 2.02], "c": [0.5, 3.0, 9.0]})
    assert ([gap.resolved for gap in ranking.gaps], ranking.winner) == ([True, False], None)
