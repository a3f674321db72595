"""Writes `stored/` with release 1: `python record.py CHECKOUT`, where CHECKOUT is at 8d6cd0c.

`stored/` is what users of that release have on disk, so it never changes. This script says how
it was made. Every path in it is relative to the folder itself.
"""

import json
import os
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

DATA = ["data=files", "data.train=texts.jsonl", "cache_dir=cache", "wandb.mode=disabled"]
LABELLED = [*DATA, "recipe=finetune", "data.train=labelled.csv", "checkpoint=model"]
NARROW = ["model.width=16", "model.mlp_width=24", "model.pooled_head_dim=8", "model.pooled_chunk=4"]
SHORT = ["experiment=cpu", "train.steps=10", "train.seq_len=48", "train.batch_size=4"]
MUON = ["optimizer=muon", "model.dropout=0.1", "train.micro_batch_size=2"]
RUNS = {
    "adamw": DATA,  # leaves all that it can to the defaults
    "muon": [*DATA, *SHORT, "model=tiny", *NARROW, *MUON],
    "finetune-adamw": [*LABELLED, *SHORT],
    "finetune-muon": [*LABELLED, *SHORT, *MUON],
}
STOPPED, STOP_AT = ("adamw", "muon", "finetune-adamw"), 5
MODEL = [*DATA, *SHORT, *NARROW, "tokenizer=bpe", "tokenizer.vocab_size=270", "train.steps=60"]
RESULTS = {
    "evaluation.json": [*DATA, "recipe=evaluate", "checkpoint=model"],
    "classifier-evaluation.json": [*LABELLED, "recipe=evaluate", "checkpoint=classifier"],
    "predictions.jsonl": ["recipe=predict", "checkpoint=classifier", "predict.input=prompts.json"],
    "embedding-predictions.jsonl": [
        *("recipe=predict", "checkpoint=model", "predict.input=prompts.json")
    ],
    "generations.jsonl": [
        *("recipe=generate", "checkpoint=model", "prompt_file=prompts.json"),
        *("generate.temperature=0", "generate.max_new_tokens=12"),
    ],
    "results.json": [
        *(*DATA, *SHORT, *NARROW, "recipe=ablate", "ablate.arms=[eager,fused]"),
        *("train.steps=2", "train.batch_size=1", "train.validation_tokens=48"),
    ],
    "bench.json": ["recipe=bench", "bench.ops=[swiglu]", "bench.rounds=1"],
}


def write_inputs():
    words = {"cell": ["the", "gate", "holds", "state"], "text": ["a", "café", "token", "scan"]}
    choose = random.Random(0)
    rows = [(" ".join(choose.choices(words[k], k=choose.randint(1, 12))), k) for k in [*words] * 60]
    Path("texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text, _ in rows))
    Path("labelled.csv").write_text(
        "text,label\n" + "".join(f"{a},{b}\n" for a, b in rows), "utf-8"
    )
    Path("prompts.json").write_text(json.dumps(["the gate holds the state the", "a café"]))


def run(*arguments):
    from gatefuse.recipes import cli

    sys.argv[1:] = arguments
    cli.main()


def run_until_stopped(*arguments):
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = []

    def count(optimizer, *_):
        steps.append(isinstance(optimizer, torch.optim.AdamW))
        if steps[-1] and sum(steps) == STOP_AT:
            os.kill(os.getpid(), signal.SIGTERM)

    with register_optimizer_step_post_hook(count):
        try:
            run(*arguments)
        except SystemExit as stop:
            assert stop.code == 128 + signal.SIGTERM


def record(stored):
    write_inputs()
    run(*MODEL, "optimizer.lr=0.02", "run_dir=pretrained")
    shutil.copytree("pretrained/model", "model")
    metrics = {}
    for name, arguments in RUNS.items():
        run(*arguments, f"run_dir=whole/{name}")
        lines = Path("whole", name, "metrics.jsonl").read_text().splitlines()
        metrics[name] = [json.loads(line) for line in lines]
    for name in STOPPED:
        run_until_stopped(*RUNS[name], f"run_dir={name}")
    shutil.copytree("whole/finetune-muon/model", "classifier")
    Path("results").mkdir()
    shutil.copy("whole/adamw/summary.json", "results")
    shutil.copy("whole/finetune-muon/summary.json", "results/classifier-summary.json")
    for name, arguments in RESULTS.items():
        run(*arguments, f"run_dir=out/{name}")
        shutil.copy(Path("out", name, name.rpartition("-")[2]), Path("results", name))
    expected = {"commands": RUNS | RESULTS, "metrics": metrics}
    for name, value in expected.items():
        Path(f"{name}.json").write_text(json.dumps(value) + "\n")
    left_out = shutil.ignore_patterns("cache", "whole", "out", "pretrained", ".lock")
    shutil.copytree(Path(), stored, ignore=left_out)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(sys.argv[1], "src").absolute()))
    destination = Path(__file__).absolute().with_name("stored")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        record(destination)
