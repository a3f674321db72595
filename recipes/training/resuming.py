"""Where a run starts: from its newest checkpoint, if that is of the same run, or else afresh."""

import contextlib

from lightning.fabric import Fabric

from ...models.registry import choices_of
from ..base import migrate, ownership
from ..base.errors import UserError
from ..base.formats import Record
from ..config.arguments import for_shell
from ..config.plugins import patching
from ..config.stored import changes_since
from ..data.tokens.stored import remove_tokenizer
from ..folders import checkpoints
from ..folders.model import MODEL_FILES
from .job import Job
from .parallel import require_agreement


def starting_point(job: Job, fabric: Fabric) -> tuple[Record | None, Record]:
    """The newest checkpoint, if there is one, and the settings that have changed since."""
    checkpoint = checkpoints.newest(job.folder, quiet=not fabric.is_global_zero)
    found = {"the newest checkpoint": checkpoint and checkpoint["step"]}
    require_agreement(fabric, found, "put run_dir on storage that every node sees")
    if checkpoint is None:
        if fabric.is_global_zero:
            _discard_kept_models(job)
        return None, {}
    _require_same_plugins(job, checkpoint)
    same_tokens = checkpoint["data_fingerprint"] == job.corpus.fingerprint
    try:
        changes = changes_since(checkpoint["settings"], job.settings, same_tokens)
    except UserError as error:
        cause = "" if same_tokens else migrate.why_tokens_may_differ(checkpoint)
        raise UserError(f"{error}{cause}") from None
    _require_budget_for(job, checkpoint["step"])
    _require_same_last_batch(job, checkpoint)
    return checkpoint, changes


def _require_budget_for(job: Job, taken: int) -> None:
    steps = job.settings.train.steps
    if steps < taken:
        raise UserError(
            f"{job.folder} holds a run that has taken {taken:,} steps, and this budget is of "
            f"{steps:,}: give train.steps={taken} to end it there, a larger budget, or another "
            "run_dir"
        )


def _require_same_last_batch(job: Job, checkpoint: Record) -> None:
    """Text that was added or removed anywhere before it has moved its tokens."""
    if checkpoint.get("last_batch") not in (None, job.batch_digest(checkpoint["step"])):
        raise UserError(
            f"the hub's text has changed since the run in {job.folder} read it: give the "
            "data.revision or the cache_dir that it had. To start a new run from it, give another "
            f"run_dir and {for_shell('checkpoint', job.folder)}"
        )


def _require_same_plugins(job: Job, checkpoint: Record) -> None:
    """A plugin that only offers kernels may come and go, like the kernels themselves."""
    if checkpoint["plugins"] is None:
        return
    settings = job.settings
    layers_are_built_in = all(choice.is_built_in for choice in choices_of(settings.model))
    is_built_in = layers_are_built_in and settings.optimizer.is_built_in
    changed = set(patching(settings)) - checkpoint["plugins"].keys()
    changed |= set(checkpoint["patches"]) - job.plugins.keys()
    for name, digest in checkpoint["plugins"].items():
        if digest not in job.plugins.values() and (name in job.plugins or not is_built_in):
            changed.add(name)
    if changed:
        raise UserError(
            f"{job.folder} holds a run of other code: {', '.join(sorted(changed))} has been "
            "edited, added or left out since. Give the plugins as they were, or another run_dir; "
            f"to start from this run's weights, add {for_shell('checkpoint', job.folder)}"
        )


def _discard_kept_models(job: Job) -> None:
    """Those of a run that failed before its first checkpoint would pass for this run's."""
    folder = job.folder
    kept = [name for name in ownership.written(folder.path) if name.startswith(("best", "models/"))]
    if job.start and job.start.path.resolve() in [(folder / name).resolve() for name in kept]:
        raise UserError(f"this run would replace checkpoint={job.start.path}: give another run_dir")
    for name in kept:
        remove_tokenizer(folder / name)
        for file in MODEL_FILES:
            (folder / name / file).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # the user has put a file of their own there
            (folder / name).rmdir()
