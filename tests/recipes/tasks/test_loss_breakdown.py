import numpy as np

from gatefuse.recipes.tasks import loss_breakdown


def test_recall_takes_rare_bigrams_that_the_same_document_had_before(monkeypatch):
    monkeypatch.setattr(loss_breakdown, "DISTANCES", (3,))
    #                0  1  2  3  4  5  6  7  8  9 10 11 12 13 14 15 16
    text = np.array([0, 1, 2, 3, 4, 1, 2, 5, 6, 5, 6, 3, 4, 0, 3, 4, 7])
    tokens, targets, losses = text[None, :-1], text[None, 1:], np.arange(16.0)[None]
    # (5, 6) and (1, 2) come again after 2 and 4 tokens. Another document has (3, 4) too.
    assert loss_breakdown.recall_by_distance(tokens, targets, losses, boundary=0) == [
        {"first": 1, "last": 3, "tokens": 1, "loss": 9},
        {"first": 4, "last": 16, "tokens": 1, "loss": 5},
    ]
