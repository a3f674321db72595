"""`recipe=bench`: each op, forward and backward, against eager and against the hardware's floor."""

from collections.abc import Mapping, Sequence
from typing import Any

from .base import atomic
from .base.errors import UserError, VerdictFailed
from .base.formats import Record
from .config.settings import Settings
from .folders.run import RunFolder


def run(settings: Settings, peers: Mapping[str, Sequence[Any]] | None = None) -> Record:
    """`peers` are further implementations, by op."""
    from .measuring.ops.report import failed_rows, report
    from .measuring.ops.suite import measure_ops
    from .measuring.ops.workloads import GPU_SHAPES

    ops = settings.bench.ops or list(GPU_SHAPES)
    if unknown := [op for op in ops if op not in GPU_SHAPES]:
        raise UserError(f"bench.ops must be among {', '.join(GPU_SHAPES)}; got {unknown[0]!r}")
    folder = RunFolder.at(settings.run_dir).expecting("bench.json", "bench.md", "bench.html")
    for results in measure_ops(settings, ops, peers or {}):
        atomic.write_json(folder.claim("bench.json"), results)
    report(atomic.finite(results), folder.path)
    if failed_rows(results):
        raise VerdictFailed(results)
    return results
