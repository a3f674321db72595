"""`recipe=bench`: each op, forward and backward, against eager and against the hardware's floor."""

from collections.abc import Mapping, Sequence
from typing import Any

from .base import atomic
from .base.errors import UserError, VerdictFailed
from .base.formats import Record
from .base.terminal import say
from .config.settings import Settings
from .folders.run import RunFolder
from .reporting.tables import show


def run(settings: Settings, peers: Mapping[str, Sequence[Any]] | None = None) -> Record:
    """`peers` are further implementations, by op."""
    from .measuring.ops.report import answer, bench_table, failed_rows, write_report
    from .measuring.ops.suite import measure_ops
    from .measuring.ops.workloads import GPU_SHAPES

    ops, folder = settings.bench.ops or list(GPU_SHAPES), RunFolder.at(settings.run_dir)
    if unknown := [op for op in ops if op not in GPU_SHAPES]:
        raise UserError(f"bench.ops must be among {', '.join(GPU_SHAPES)}; got {unknown[0]!r}")
    with folder.expecting("bench.json", "bench.md", "bench.html").locked():
        for results in measure_ops(settings, ops, peers or {}):
            atomic.write_json(folder.claim("bench.json"), results)
        write_report(atomic.finite(results), folder.path)
    show(bench_table(results))
    say(f"\n{answer(results)}", "bold")
    say(f"The table, bench.json and bench.html are in {folder}")
    if failed_rows(results):
        raise VerdictFailed(results)
    return results
