"""`recipe=pretrain`: train a language model, and show a sample of it."""

from .base import machine
from .base.formats import Record
from .base.terminal import say
from .config.settings import Settings
from .training.job import Job
from .training.launch import launch


def run(settings: Settings) -> Record:
    job = Job.prepare(settings)
    summary = launch(job)
    if machine.is_first_rank():
        from .inference.loading import load

        # Eager kernels write the sample: it is short, and they have nothing to compile.
        model = load(job.folder / "model", "eager", settings.device)
        prompt = job.corpus.tokenizer.decode(job.corpus.valid.tokens[:12].tolist())
        say("\nSample", "bold")
        say(prompt + model.generate(prompt, max_new_tokens=64, seed=settings.seed))
    return summary
