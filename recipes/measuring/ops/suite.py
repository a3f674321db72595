"""Every workload through the harness, beside its floor on this GPU."""

import gc
from collections.abc import Iterator, Mapping, Sequence

import torch

from .... import kernels
from ....kernels.plugins import PLUGINS
from ....models.precision import DTYPES
from ...base.formats import VERSIONS, Record
from ...base.terminal import say
from ...config.arguments import shell_command
from ...config.plugins import source_digests
from ...config.settings import Settings
from ...training import hardware
from ...training.provenance import running_code
from .harness import Harness, Implementation
from .timing import copy_bandwidth, matmul_seconds
from .workloads import Workload, workloads

SQUARE = 8192  # the side of the matmuls that give the GPU's FLOP/s


def measure_ops(
    settings: Settings, ops: list[str], peers: Mapping[str, Sequence[Implementation]]
) -> Iterator[Record]:
    """The results so far, after each workload, and then the complete ones."""
    device, dtype = torch.device(settings.device), DTYPES[str(settings.precision)]
    gpu = device.type == "cuda"
    rounds = settings.bench.rounds
    compiled = gpu if settings.bench.compiled is None else settings.bench.compiled
    torch.manual_seed(settings.seed)
    flops = 6 * SQUARE**3 / matmul_seconds((SQUARE,) * 3, device, dtype, rounds) if gpu else None
    bandwidth = copy_bandwidth(device, rounds) if gpu else None
    results: Record = {
        "format_version": VERSIONS["bench"],
        "command": shell_command(settings),
        "plugins": list(PLUGINS),
        "device": hardware.device_name(device),
        "precision": settings.precision,
        "plugin_digests": source_digests(settings),
        **running_code(),
        "copy_bytes_per_second": bandwidth,
        "matmul_flops_per_second": flops,
        "rows": [],
    }
    for workload in workloads(ops, device, dtype):
        say(f"{workload.op} {workload.label}")
        implementations = [*_own(workload.op, compiled), *peers.get(workload.op, ())]
        try:
            results["rows"] += _rows(workload, implementations, bandwidth, rounds)
        except torch.OutOfMemoryError:
            names = {"op": workload.op, "shape": workload.label, "name": "fused"}
            why = {"status": "unchecked", "reason": "its fp32 reference does not fit on this GPU"}
            results["rows"].append(names | why | {"floor_seconds": None, "share_of_floor": None})
        gc.collect()
        yield results | {"complete": False}
    yield results | {"complete": True}


def _own(op: str, compiled: bool) -> list[Implementation]:
    eager = getattr(kernels.eager, op)
    implementations = [
        Implementation("fused", lambda *inputs: getattr(kernels.fused, op)(*inputs)),
        Implementation("eager", eager),
    ]
    implementations += [Implementation(name, own[op]) for name, own in PLUGINS.items() if op in own]
    if compiled:
        torch.compiler.reset()
        compiled_eager = torch.compile(eager, fullgraph=True, dynamic=False)
        implementations.append(Implementation("eager+compile", compiled_eager))
    return implementations


def _rows(
    workload: Workload, implementations: list[Implementation], bandwidth: float | None, rounds: int
) -> list[Record]:
    harness = Harness(workload, getattr(kernels.eager, workload.op), rounds)
    floor = None
    if bandwidth and workload.matmuls:
        floor = matmul_seconds(workload.matmuls, harness.device, harness.dtype, rounds)
    elif bandwidth:
        floor = workload.elements_moved * harness.dtype.itemsize / bandwidth
    rows = []
    for entry in implementations:
        interpreted = entry.name == "fused" and harness.device.type != "cuda"
        figures = harness.measure(entry, timed=not interpreted)
        share = floor / figures["seconds"] if floor and figures["status"] == "ok" else None
        names = {"op": workload.op, "shape": workload.label, "name": entry.name}
        rows.append(names | figures | {"floor_seconds": floor, "share_of_floor": share})
    return rows
