"""`recipe=ablate`: train each variant in a fresh process, compare them, and judge parity."""

import tempfile
from dataclasses import replace
from pathlib import Path

from .base import atomic, ownership
from .base.errors import UserError, VerdictFailed
from .base.formats import Record, digest
from .base.terminal import say
from .config.settings import Settings
from .folders.run import SETTINGS_FILES
from .measuring.ablation.arms import plan
from .training.job import Job


def run(settings: Settings) -> Record:
    if settings.trainer.world_size > 1:
        raise UserError("an ablation compares kernels on one device: leave out trainer.devices")
    job = Job.prepare(settings)
    settings = job.settings
    arms = plan(settings)

    from .measuring.ablation import gate, publishing, report, results, running

    conditions = results.conditions_of(job)
    stored = settings.ablate.baseline
    baseline = gate.read_baseline(stored, conditions, arms) if stored else None
    running.check_arms(arms, job)
    folder = job.folder.expecting(*SETTINGS_FILES, "results.json", *report.FILES)
    key = digest(conditions)[:8]

    with tempfile.TemporaryDirectory() as caches:
        if folder.checkpoints():
            raise UserError(f"{folder} holds a training run: choose another run_dir")
        file = folder.claim("results.json")
        ownership.remove(folder.path, report.FILES)  # they are made anew from the results
        records = results.earlier_records(file, conditions)
        folder.write_settings(settings)
        group = settings.wandb.group or f"ablate-{folder.run_id()}-{key}"
        shared = replace(settings, wandb=replace(settings.wandb, group=group))
        labels = publishing.labels_of(conditions)

        missing = [arm for arm in arms if records.get(arm.name, {}).get("steps", 0) < arm.steps]
        for arm in missing:
            say(f"\nVariant {arm.name}: {arm.steps} steps", "bold")
            own = folder / "arms" / key / arm.name.replace("#", "-")
            records[arm.name] = running.run_arm(arm, shared, own, Path(caches), labels)
            results.require_same_code(records[arm.name], conditions)
            atomic.write_json(file, results.assemble(job, conditions, arms, records))
        final = atomic.finite(results.assemble(job, conditions, arms, records))
        final["gate"] = gate.judge(final, baseline) if baseline else None
        atomic.write_json(file, final)
        report.report(final, folder.path)
        if missing:
            publishing.publish(final, shared.wandb, folder.path)
    if results.has_failed(final):
        raise VerdictFailed(final)
    return final
