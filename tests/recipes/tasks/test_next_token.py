import numpy as np
import pytest

from gatefuse.recipes.tasks.next_token import TrainingBatches, ValidationRows
from gatefuse.recipes.tasks.task import IGNORED
from preparing import corpus_of


def test_an_epoch_visits_every_sequence_once_and_a_step_is_a_function_of_the_seed(short_documents):
    corpus = corpus_of(short_documents)
    batches = TrainingBatches(corpus, 50, 1, seed=3)
    epoch = [batches[step][0] for step in range(batches.sequences)]
    rows = np.array(corpus.train.tokens[: 50 * batches.sequences]).reshape(-1, 50)
    assert sorted(row[0].tolist() for row in epoch) == sorted(rows.tolist())
    assert all((row[0, 1:] == row[1, :-1]).all() for row in epoch)
    assert (TrainingBatches(corpus, 50, 1, seed=3)[7][0] == epoch[7]).all()
    assert (TrainingBatches(corpus, 50, 1, seed=4)[7][0] != epoch[7]).any()


@pytest.mark.parametrize("ranks", [1, 3, 50])
def test_ranks_share_the_validation_targets_without_overlap(short_documents, ranks):
    corpus = corpus_of(short_documents)
    rows = ValidationRows(corpus, 17, None)
    shares = [
        batch[:, 1].ravel() for rank in range(ranks) for batch in rows.batches(2, rank, ranks)
    ]
    targets = np.concatenate(shares)
    assert sorted(targets[targets != IGNORED]) == sorted(corpus.valid.tokens[1:])
