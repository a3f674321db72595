"""A command-line override is followed, refused or named in a warning."""

import pytest

from running import read_config, settings_of, train


@pytest.mark.parametrize(
    "typed",
    [
        "recipe=generate checkpoint=a trainer.devices=3",
        "recipe=predict checkpoint=a predict.input=b train.steps=0",
        "generate.top_k=3",
        "data.subset=a",
        "data.separator=tab",
        "data.label_column=kind",
        "tokenizer=bytes tokenizer.vocab_size=300",
        "optimizer=adamw optimizer.momentum=0.5",
        "optimizer.name=sgd optimizer.momentum=0.5",
        "optimizer=muon optimizer.options.nesterov=true",
        "data=files data.train=a data.valid=b data.valid_fraction=0.1",
        "activation_checkpointing=true cuda_graphs=true",
    ],
)
def test_key_that_the_job_does_not_read_is_named_and_not_refused(typed, capsys):
    settings_of(*typed.split())
    (warning,) = capsys.readouterr().err.splitlines()
    assert warning.endswith(": " + typed.split()[-1].partition("=")[0])


def test_keys_that_are_read_get_no_warning(small, capsys):
    settings_of(*small, "data.text_column=body", "optimizer=muon", "optimizer.momentum=0.9")
    settings_of("optimizer.name=sgd", "optimizer.options.nesterov=true", "cuda_graphs=false")
    assert not capsys.readouterr().err


def test_added_key_is_stored_with_a_warning_and_stays_with_its_run(small, capsys):
    added = ("+train.colour=red", "+model.size=2", "+rate=0.002", "optimizer.lr=${rate}")
    train(*small, *added, "train.steps=1", "run_dir=a")
    assert "only stored: model.size, train.colour, rate" in capsys.readouterr().err
    for run_dir in (
        train("run_dir=a", "train.steps=2"),
        train("config=a/config.yaml", "cache_dir=cache"),
    ):
        stored = read_config(run_dir)
        assert (stored["train"]["colour"], stored["optimizer"]["lr"]) == ("red", 0.002)
