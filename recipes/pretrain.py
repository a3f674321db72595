"""`recipe=pretrain`: train a language model, and show a sample of it."""

import shlex
import sys
from pathlib import Path

from .base import machine
from .base.formats import Record
from .base.terminal import say
from .config.arguments import as_typed
from .config.settings import Settings
from .data.mixture import corpora_of
from .inference.loading import load
from .training.job import Job
from .training.launch import launch

# Without a repetition penalty, an undertrained model repeats one word. The copy pointer gives
# log-probabilities, and those of likely tokens are near 0, so the same factor moves them less.
PENALTY, PENALTY_WITH_POINTER = 1.3, 2.0


def run(settings: Settings) -> Record:
    job = Job.prepare(settings)
    summary = launch(job)
    if machine.is_first_rank() and not settings.in_sweep:
        _show_sample(job)
        _show_next_commands(settings)
    return summary


def _show_sample(job: Job) -> None:
    # Eager kernels write the sample: it is short, and they have nothing to compile.
    model = load(job.folder / "model", "eager", job.settings.device)
    prompt = job.corpus.tokenizer.decode(corpora_of(job.corpus)[0].valid.tokens[:12].tolist())
    penalty = PENALTY_WITH_POINTER if job.settings.model.pointer_reach else PENALTY
    text = prompt + model.generate(
        prompt, max_new_tokens=64, top_k=20, repetition_penalty=penalty, seed=job.settings.seed
    )
    say("\nSample", "bold")
    # An undertrained model writes stray bytes, and the prompt may end inside a character.
    say("".join(c for c in text if c in "\n\t" or (c.isprintable() and c != "\ufffd")))


def _show_next_commands(settings: Settings) -> None:
    program = ["python", "train.py"] if Path(sys.argv[0]).name == "train.py" else ["gatefuse"]
    plugins = [as_typed("plugins", settings.plugins)] if settings.plugins else []
    generate = ["recipe=generate", as_typed("checkpoint", settings.run_dir), *plugins, "prompt=The"]
    sweep = ["-m", "architecture=gated,transformer", "seed=0,1,2", "train.seconds=10"]
    commands = {
        "continue a text": generate,
        "fused against eager": ["recipe=ablate"],
        "against a Transformer": sweep,
    }
    say("\nNext", "bold")
    for purpose, arguments in commands.items():
        say(f"{shlex.join([*program, *arguments])}  # {purpose}")
