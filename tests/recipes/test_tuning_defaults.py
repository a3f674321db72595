"""The defaults of a run that starts from a trained model."""

from pathlib import Path

import pytest

from running import read_config, settings_of, train


def test_length_is_the_checkpoints_unless_a_command_a_file_or_a_resume_has_one(small, trained):
    start = [each for each in small if "seq_len" not in each] + [f"checkpoint={trained}"]
    assert settings_of(*start).train.seq_len == read_config(trained)["train"]["seq_len"] == 40
    assert settings_of(*start, "train.seq_len=128").train.seq_len == 128
    Path("a.yaml").write_text("train: {seq_len: 24}")
    run_dir = train(*start, "config=a.yaml", "train.steps=1")
    assert read_config(run_dir)["train"]["seq_len"] == 24
    assert settings_of(*start, f"run_dir={run_dir}").train.seq_len == 24


def test_chat_takes_a_lower_learning_rate_unless_one_is_given(small, trained):
    tuning = (*small, "optimizer=tuned", "recipe=finetune", f"checkpoint={trained}")
    chat = (*tuning, "finetune.task=chat")
    assert settings_of(*chat).optimizer.lr == pytest.approx(settings_of(*tuning).optimizer.lr / 10)
    assert settings_of(*chat, "optimizer.lr=0.02").optimizer.lr == 0.02
