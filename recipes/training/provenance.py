"""What made a run's result: its code, its machine and what it was scored on."""

import functools

from ..base import machine
from ..base.errors import UserError
from ..base.formats import Record, digest, read_json
from ..config.arguments import given_for, within
from ..config.marks import MACHINE
from ..config.settings import BUDGETS, Settings, marked
from ..folders.run import RunFolder
from . import hardware
from .job import Job
from .state import TrainState

# Keys that a finished run may be given anew, since its result does not depend on them.
HARMLESS = (
    *BUDGETS,
    *("train.log_every", "train.checkpoint_every", "train.keep_checkpoints", "train.min_steps"),
    *("train.micro_batch_size", "trainer", "data", "tokenizer", "checkpoint", "profile"),
    "train.max_epochs",
)


@functools.cache
def running_code() -> Record:
    """Read once, since an edit during a sweep does not reach the code that is loaded."""
    source = {"source_digest": machine.source_digest(), **machine.source_state()}
    return {"versions": machine.versions(), **source}


def metadata_of(state: TrainState) -> Record:
    job, settings = state.job, state.settings
    device = hardware.device_name(state.fabric.device)
    return {
        "architecture": settings.architecture,
        "kernels": state.model.ops.backends,
        "plugins": job.plugins,
        "execution": job.execution,
        "compile": settings.compile,
        "cuda_graphs": settings.cuda_graphs,
        "precision": settings.precision,
        "parameters": sum(weight.numel() for weight in state.model.parameters()),
        "micro_batch_size": job.micro_batch_size,
        "data_fingerprint": job.corpus.fingerprint,
        "checkpoint_digest": job.start.digest() if job.start else None,
        "validation": _scored_on(job),
        "device": device,
        "devices": settings.trainer.world_size,
        "peak_flops": hardware.peak_flops(device, settings.precision),
        **running_code(),
        "source_digest": _as_one(code_that_trained(state)),
    }


def code_that_trained(state: TrainState) -> list[str]:
    """Of each version of gatefuse's code that has trained the run."""
    return list(dict.fromkeys([*state.source_digests, running_code()["source_digest"]]))


def _as_one(digests: list[str]) -> str:
    return digests[0] if len(digests) == 1 else digest(digests)[:12]


def _scored_on(job: Job) -> Record:
    """What tells a comparison whether two runs had the same targets."""
    return {
        "text": job.scored_text,
        "tokenizer": digest(job.corpus.tokenizer.to_json()),
        "size": job.validation.size,
        "targets": job.validation_targets,
    }


def stored_summary(folder: RunFolder) -> Record | None:
    return read_json(folder / "summary.json", "summary") if folder.holds("summary.json") else None


def require_unchanged(settings: Settings, changes: Record) -> None:
    """For a run with no step left, whose old result would pass for that of the new settings."""
    given = given_for(settings)

    def matters(key: str) -> bool:
        follows_the_machine = within(key, *marked(MACHINE)) and not within(key, *given)
        follows_the_budget = key == "train.validate_every" and "train.steps" in changes
        return not (follows_the_machine or follows_the_budget or within(key, *HARMLESS))

    if refused := [
        f"{key} ({old} to {new})" for key, (old, new) in changes.items() if matters(key)
    ]:
        raise UserError(
            f"{settings.run_dir} holds a finished run, so a change of {', '.join(refused)} would "
            "have no effect: give another run_dir, or a larger budget to train on"
        )
