"""Writes `stored/` with release 2: `python record.py CHECKOUT`, where CHECKOUT is at 6de7786.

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

COMMON = ["cache_dir=cache", "wandb.mode=disabled", "experiment=cpu"]
SHORT = [*COMMON, "train.steps=8", "train.seq_len=32", "train.batch_size=2"]
SHORT += ["train.validation_tokens=64"]
NARROW = ["model.width=16", "model.mlp_width=16", "model.pooled_head_dim=8", "model.pooled_chunk=4"]
NARROW += ["model.pooled_local=6", "model.pooled_top=2"]
TEXTS = ["data=files", "data.train=texts.jsonl"]
TUNED = [*SHORT, *NARROW, *TEXTS, "optimizer=tuned"]
# Only fused casts use the stored scales. The other ops are eager, which is quicker on a CPU.
FP8 = ["precision=fp8", "kernels=eager"]
FP8 += [f"kernels.{op}=fused" for op in ("scan", "norm", "swiglu", "loss")]
MIXTURE = ["data=mixture", "data.sources.a.source=files", "data.sources.a.train=texts.jsonl"]
MIXTURE += ["data.sources.b.source=files", "data.sources.b.train=numbers.jsonl"]
MIXTURE += ["data.sources.b.weight=0.5"]
STOPPED = {
    "gated": [*TUNED, "model.dropout=0.1", "train.micro_batch_size=1"],
    "fp8": [*TUNED, *FP8],
    "transformer": [*TUNED, "architecture=transformer", "model.attention_window=6"],
    "mixture": [*SHORT, *NARROW, *MIXTURE],
    "fp8-plugin": [*TUNED, *FP8, "plugins=[codes.py]", "model.mixers=[codes,recurrence]"],
    "fp8-means": [
        *(*TUNED, *FP8, "architecture=means", "model.mixers=[window]"),
        *("model.layers=1", "model.pooled_every=1"),
    ],
}
STOP_AT = 4
BASE = [*TUNED, "train.steps=60", "train.batch_size=4", "optimizer.lr=0.02"]
TUNING = [*COMMON, "recipe=finetune", "checkpoint=base", "data=files", "train.steps=20"]
TUNING += ["train.seq_len=64", "train.batch_size=4", "optimizer.lr=0.01"]
TUNED_MODELS = {
    "chat": [*TUNING, "finetune.task=chat", "data.train=chats.jsonl"],
    "regression": [*TUNING, "finetune.task=regress", "data.train=numbers.jsonl"],
}
GREEDY = ["prompt_file=prompts.json", "generate.temperature=0", "generate.max_new_tokens=12"]
RESULTS = {
    "chat": ["recipe=generate", "checkpoint=chat", *GREEDY],
    "regression": ["recipe=predict", "checkpoint=regression", "predict.input=prompts.json"],
    "export": ["recipe=generate", "checkpoint=export", *GREEDY],
    "evaluation": [*COMMON, *TEXTS, "recipe=evaluate", "checkpoint=export"],
    "comparison": ["recipe=compare", "compare.runs=compared", "wandb.mode=disabled"],
}
ABLATION = [*TUNED, "recipe=ablate", "ablate.arms=[eager]", "train.steps=2"]

PLUGIN = '''"""A mixer with an embedding, linear layers and a weight of three axes."""

import torch
from torch import nn

from gatefuse.models import register_mixer


@register_mixer("codes")
class Codes(nn.Module):
    def __init__(self, config, *, ops):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1, 1, config.width))
        self.register_buffer("offset", torch.full((1, 8), 0.1))
        self.choose = nn.Linear(config.width, 8)
        self.codes = nn.Embedding(8, config.width)
        self.out = nn.Linear(config.width, config.width, bias=False)

    def forward(self, x, resets=None, state=None):
        shares = (self.choose(x) + self.offset).softmax(-1)
        return self.out(self.gain * (shares @ self.codes.weight)), None
'''


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_inputs():
    words, choose = ["the", "gate", "holds", "state", "a", "café", "scan"], random.Random(0)
    texts = [" ".join(choose.choices(words, k=choose.randint(1, 6))) for _ in range(180)]
    write_lines("texts.jsonl", ({"text": text} for text in texts[:100]))
    write_lines("numbers.jsonl", ({"text": text, "label": len(text)} for text in texts[100:]))
    turns = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": text.split()[0]}]
        for text in texts[:60]
    ]
    write_lines("chats.jsonl", ({"messages": messages} for messages in turns))
    Path("prompts.json").write_text(json.dumps(["the gate holds the state the", "a café"]))
    Path("codes.py").write_text(PLUGIN)


def run_until_stopped(*arguments):
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import gatefuse

    steps = []

    def count(optimizer, *_):
        steps.append(isinstance(optimizer, torch.optim.AdamW))
        if steps[-1] and sum(steps) == STOP_AT:
            os.kill(os.getpid(), signal.SIGTERM)

    with register_optimizer_step_post_hook(count):
        try:
            gatefuse.run(*arguments)
        except KeyboardInterrupt:
            return
    raise AssertionError("the run was not stopped")


def exported_logits():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import gatefuse.hf  # noqa: F401

    inputs = AutoTokenizer.from_pretrained("export")("the gate holds", return_tensors="pt")
    return AutoModelForCausalLM.from_pretrained("export")(**inputs).logits[0, -1].tolist()


def record(stored):
    import gatefuse

    write_inputs()
    metrics = {}
    for name, arguments in STOPPED.items():
        gatefuse.run(*arguments, f"run_dir=whole/{name}")
        lines = Path("whole", name, "metrics.jsonl").read_text().splitlines()
        metrics[name] = [json.loads(line) for line in lines]
        run_until_stopped(*arguments, f"run_dir={name}")

    gatefuse.run(*BASE, "run_dir=base")
    for name, arguments in TUNED_MODELS.items():
        gatefuse.run(*arguments, f"run_dir=whole/{name}")
        shutil.copytree(f"whole/{name}/model", name)
    gatefuse.run("recipe=export", "checkpoint=base", "run_dir=export")
    shutil.make_archive("export", "xztar", base_dir="export")  # it holds that release's code

    for name in ("gated", "transformer"):  # a comparison reads no weights
        weights = shutil.ignore_patterns("checkpoints", "*.safetensors", "tokenizer.json")
        shutil.copytree(f"whole/{name}", f"compared/{name}", ignore=weights)
    results = {
        name: gatefuse.run(*arguments, f"run_dir=out/{name}") for name, arguments in RESULTS.items()
    }
    results["logits"] = exported_logits()
    gatefuse.run(*ABLATION, "run_dir=out/ablation")
    Path("results").mkdir()
    shutil.copy("out/ablation/results.json", "results")
    shutil.copy("out/comparison/comparison.json", "results")

    commands = STOPPED | RESULTS | {"ablation": ABLATION}
    for name, value in {"commands": commands, "metrics": metrics, "outputs": results}.items():
        Path(f"{name}.json").write_text(json.dumps(value) + "\n")
    scratch = ("cache", "whole", "out", "base", "export", "*.lock", "__pycache__")
    shutil.copytree(Path(), stored, ignore=shutil.ignore_patterns(*scratch))


if __name__ == "__main__":
    sys.path.insert(0, str(Path(sys.argv[1], "src").absolute()))
    os.environ.update(TRITON_INTERPRET="1", OMP_NUM_THREADS="1")
    destination = Path(__file__).absolute().with_name("stored")
    with tempfile.TemporaryDirectory() as scratch_folder:
        os.chdir(scratch_folder)
        record(destination)
