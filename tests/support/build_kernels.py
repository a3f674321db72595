"""Compile kernels for a GPU that need not be there: `build_kernels.py TARGET cases|lengths`.

The ops run on CPU tensors, with each launch replaced by a compilation of exactly that launch.
Prints, as JSON, the shared memory of each kernel's builds.
"""

import collections
import importlib
import json
import pkgutil
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from cases import CASES, function, targets
from comparison import evaluate, randn
from gatefuse.kernels import fused

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
# These take long to build, and launch no kernel that another case does not.
SLOW_REPEATS = {"linear_scan", "gated_scan", "gated_scan-slices", "linear_cross_entropy-per-token"}


class AbsentGpu:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def build_instead_of_launching(target):
    """Returns the builds by kernel name, which fills as ops are called."""
    builds = collections.defaultdict(dict)

    def build(kernel, programs, device, /, **arguments):
        compiled = kernel.warmup(**arguments, enable_fp_fusion=True, grid=(1,))
        builds[kernel.__name__][compiled.hash] = compiled

    triton.runtime.driver.set_active(AbsentGpu(TARGETS[target]))
    for found in pkgutil.walk_packages(fused.__path__, f"{fused.__name__}."):
        module = importlib.import_module(found.name)
        module.launch, module.use_tma_matmul = build, lambda device: True
        builds.update({name: {} for name in vars(module) if name.endswith("_kernel")})
    return builds


def run_cases():
    for case, arguments in CASES.items():
        if case not in SLOW_REPEATS:
            evaluate(function(fused, case), arguments(torch.bfloat16))


def run_lengths():
    for length in range(3, 3 + 50 * 7, 7):
        x = randn(2, length, 32, dtype=torch.bfloat16)
        evaluate(fused.gated_scan, {"gate": x, "value": x})
        evaluate(fused.swiglu, {"packed": x})
        evaluate(fused.softmax, {"x": x})
        evaluate(fused.mean_pool, {"x": x, "chunk_size": 16})
        evaluate(fused.add_rms_norm, {"x": x, "residual": x, "weight": x[0, 0]})
        evaluate(fused.cross_entropy, {"logits": x, "target": targets(32, 2, length)})
        loss = {"x": x, "weight": x[0, :3], "target": targets(3, 2, length)}
        evaluate(fused.linear_cross_entropy, loss)


if __name__ == "__main__":
    builds = build_instead_of_launching(sys.argv[1])
    {"cases": run_cases, "lengths": run_lengths}[sys.argv[2]]()
    shared = {name: [b.metadata.shared for b in each.values()] for name, each in builds.items()}
    print(json.dumps(shared))
