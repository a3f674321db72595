"""Compile kernels for a GPU that need not be there: `build_kernels.py TARGET WHAT`.

The ops run on CPU tensors, with each launch replaced by a compilation of exactly that launch.
Prints, as JSON, the shared memory of each kernel's builds: for all `cases`, for the `matmuls`, or
for wide `heads`. `lengths` compiles nothing, and prints how many builds fifty lengths would need.
`fp8` prints the instructions of the fp8 kernels that read an undefined value, and `pointer` how
many warpgroup matmuls and register spills the kernels of the pointer and its loss have.
"""

import collections
import importlib
import json
import pkgutil
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from cases import (
    CASES,
    FP8_CASES,
    fp8_sites,
    function,
    mixture_inputs,
    packed_heads,
    pointer_inputs,
    targets,
)
from comparison import evaluate, randn
from gatefuse.kernels import fused
from gatefuse.kernels.rotary import Norm
from gatefuse.kernels.steps import OpenKVCache, PointerRing

TARGETS = {
    **{f"sm_{n}": GPUTarget("cuda", n, 32) for n in (75, 80, 86, 89, 90, 100, 120)},
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
WITH_FP8 = ("sm_89", "sm_90", "sm_100", "sm_120")
# These take long to build, and launch no kernel that another case does not.
SLOW_REPEATS = {"linear_scan", "gated_scan", "gated_scan-plain", "linear_cross_entropy-per-token"}
MATMUL_CASES = ["swiglu_mlp", "linear_cross_entropy"]
# The widest head for each choice of attention tiles.
HEAD_SIZES = [(16, 64), (16, 128), (16, 256), (32, 64), (32, 256)]  # bits and channels


class AbsentGpu:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def replace_launches(target, action):
    """Call `action(kernel, arguments)` in place of each launch. Returns every kernel's name."""
    triton.runtime.driver.set_active(AbsentGpu(TARGETS[target]))
    names = set()
    for found in pkgutil.walk_packages(fused.__path__, f"{fused.__name__}."):
        module = importlib.import_module(found.name)
        module.launch = lambda kernel, programs, device, /, **arguments: action(kernel, arguments)
        module.is_hopper = lambda device: target == "sm_90"
        module.is_turing = lambda device: target == "sm_75"
        names |= {name for name in vars(module) if name.endswith("_kernel")}
    return names


def run_lengths():
    for length in range(3, 3 + 50 * 7, 7):
        x = randn(2, length, 32, dtype=torch.bfloat16)
        evaluate(fused.gated_scan, {"gate": x, "value": x})
        evaluate(fused.swiglu, {"packed": x})
        evaluate(fused.softmax, {"x": x})
        evaluate(fused.mean_pool, {"x": x, "chunk_size": 16})
        evaluate(fused.add_rms_norm, {"x": x, "residual": x, "weight": x[0, 0]})
        evaluate(fused.cross_entropy, {"logits": x, "target": targets(32, 2, length)})
        heads = dict.fromkeys("qkv", x[:, :, None])
        evaluate(fused.pooled_attention, heads | {"chunk_size": 16, "local": 16, "top": 2})
        ids = dict.fromkeys(("tokens", "targets"), targets(32, 2, length))
        evaluate(fused.pointer_logsumexp, {"q": x, "k": x, **ids})
        loss = {"x": x, "weight": x[0, :3], "target": targets(3, 2, length)}
        evaluate(fused.linear_cross_entropy, loss)


def run_cases(cases, half):
    for case in cases:
        evaluate(function(fused, case), CASES[case](half))


def run_fp8(cases):
    for case in cases:
        sites = fp8_sites(case.partition("-")[0])
        evaluate(function(fused, case), FP8_CASES[case]() | {"sites": sites})
    if len(cases) > 1:
        x = randn(2, 16, 768, dtype=torch.bfloat16)
        weight = randn(768, 768).requires_grad_()
        normed, summed = fused.fp8_norm(fused.fp8_linear(x, weight, sites), x, randn(768), sites[0])
        torch.autograd.backward([normed.node, summed], [x, x])
        weights = randn(256, 768), randn(768, 128)
        fused.fp8_mlp(normed._replace(stream=summed), *weights, fp8_sites("fp8_mlp"))


def run_decoding(half):
    keys, ids, resets = randn(1, 512, 2, 64, dtype=half), torch.zeros(1, 9).long(), randn(1, 1) > 0
    x, weight, norm = randn(1, 768), randn(3 * 768, 768, dtype=half), Norm(randn(768), 1e-6)
    cache = OpenKVCache(ids[:, :2], keys, keys, keys[:, 0], keys[:, :9], randn(32))
    options = {"scale": 1, "local": 256, "chunk_size": 64, "top": 4, "window": 128}
    options |= {"key_shift": randn(128), "norms": 2 * (Norm(randn(64), 1e-6),)}
    fused.step_attention(randn(1, 1, 6, 64, dtype=half), resets, cache, **options)
    fused.step_linear(x, weight[:768], x[0], norm=norm, residual=x)
    fused.step_recurrence(x, norm, weight, x[0], x, resets, "sigmoid", x[0])
    q, counter = randn(1, 1, 128, dtype=half), ids[:, 0]
    ring = PointerRing(randn(1, 9, 128), ids, q, counter, randn(1, 9), counter)
    scores = fused.step_pointer(q, q, ids[:, :1], resets, ring)
    fused.step_mixture(randn(1, 1, 5000), x[:, :1], scores, ids)
    with torch.no_grad():
        fused.swiglu_mlp(randn(1, 64, dtype=half), *(randn(n, 64, dtype=half) for n in (128, 64)))


def run_dense_attention(half):
    for dim in (64, 128):
        q, k, v = (randn(1, 256, heads, dim, dtype=half) for heads in (2, 1, 1))
        options = {"resets": randn(1, 256) > 2, "window": None, "scale": 0.1}
        evaluate(fused.dense_attention, {"q": q, "k": k, "v": v} | options)


def run_optimizers():
    tensors, scalar = [randn(256, 128), randn(128, 128)], torch.ones(())
    options = dict.fromkeys(("beta1", "beta2", "eps", "weight_decay"), 0.5)
    fused.adamw_step(*[tensors] * 4, [scalar] * 2, scalar, scalar, torch.zeros(()), **options)
    updates = fused.nesterov(tensors, tensors, scalar, 0.9)
    fused.descend(tensors, fused.orthogonalised(updates[None], "express4")[0], scalar, scalar)
    fused.descend_orthogonally(tensors, updates.view(3, 128, 128), "express4", scalar, scalar)
    fused.copy_all([each.bfloat16() for each in tensors], tensors)
    fused.norm_and_clip(tensors, 1.0)


def run_embedding(half):
    for dtype, classes in ((half, None), (torch.float32, torch.arange(64))):
        weight = randn(256, 768).requires_grad_()
        x, head = fused.embed(torch.arange(128), weight, classes, 1e-6, dtype)
        torch.autograd.backward([x, head], [torch.ones_like(x), torch.ones_like(head)])


def run_everything(target, half):
    run_cases([case for case in CASES if case not in SLOW_REPEATS], half)
    run_fp8(FP8_CASES if target in WITH_FP8 else ())
    run_optimizers()
    run_embedding(half)
    run_decoding(half)
    if target == "sm_90":
        run_dense_attention(half)


def run_head_sizes(half):
    for bits, head_dim in HEAD_SIZES:
        dtype = half if bits == 16 else torch.float32
        # The limit of sm_75 that docs/kernels.md states.
        narrow = min(head_dim, 128) if half == torch.float16 else head_dim
        evaluate(fused.pooled_attention, packed_heads(dtype, 1, 600, 2, narrow))
        evaluate(fused.pointer_logsumexp, pointer_inputs(dtype, 1, 600, narrow))


def shared_memory(target, run):
    builds = collections.defaultdict(dict)

    def build(kernel, arguments):
        compiled = kernel.warmup(**arguments, enable_fp_fusion=True, grid=(1,))
        builds[kernel.__name__][compiled.hash] = compiled.metadata.shared

    names = replace_launches(target, build)
    run()
    return {name: list(builds[name].values()) for name in names}


def padded_permutes(ptx):
    """How many byte permutes read a register that the PTX names nowhere else."""
    uses = collections.Counter(re.findall(r"%r\d+", ptx))
    sources = re.findall(r"prmt\.b32\s+%r\d+, (.*);", ptx)
    return sum(any(uses[name] == 1 for name in each.split(", ")) for each in sources)


def undefined_reads(target):
    """ptxas reads the stack pointer, R1, in place of a value that it has dropped.

    Triton pads packs of four with undefined values itself. So a conversion's own inputs do not
    count, and nor do as many permutes as have such padding in the PTX.
    """
    found = collections.defaultdict(list)

    def build(kernel, arguments):
        compiled = kernel.warmup(**arguments, enable_fp_fusion=True, grid=(1,))
        if "satfinite" in compiled.asm["ptx"]:
            code = re.sub(r"(F2FP\S* \S+), \S+, \S+,", r"\1,", compiled.asm["sass"])
            code = re.sub(r"\t\S+ R1, .*", "", code)  # these move the stack pointer
            reads = re.findall(r"^.*, R1\b.*$", code, re.MULTILINE)
            if sum("PRMT" in line for line in reads) <= padded_permutes(compiled.asm["ptx"]):
                reads = [line for line in reads if "PRMT" not in line]
            found[kernel.__name__] += reads

    replace_launches(target, build)
    run_fp8(FP8_CASES)
    return found


def instructions(target, run):
    found = {}

    def build(kernel, arguments):
        code = kernel.warmup(**arguments, enable_fp_fusion=True, grid=(1,)).asm["sass"]
        counts = found.setdefault(kernel.__name__, collections.Counter())
        counts.update(matmuls=code.count("HGMMA"), spills=code.count("STL"))

    replace_launches(target, build)
    run()
    return found


def run_pointer():
    arguments = pointer_inputs(torch.bfloat16, 2, 256, 128, documents=[(0, 9)])
    evaluate(fused.pointer_logsumexp, arguments)
    arguments = mixture_inputs(torch.bfloat16, 64, 384, 1024)
    evaluate(fused.mixture_loss, arguments)
    evaluate(fused.fp8_loss, arguments | {"sites": fp8_sites("fp8_loss")})


def run_newton_schulz():
    for shape in ((2, 768, 768), (2, 2048, 768), (2, 768, 2048)):
        stack, scalar = torch.empty(shape, dtype=torch.bfloat16), torch.ones(())
        fused.orthogonalised(stack, "express4")
        fused.descend_orthogonally(list(stack.float()), stack, "express4", scalar, scalar)


def count_builds(target):
    keys = collections.defaultdict(set)

    def record(kernel, key, *_, **__):
        keys[kernel.__name__].add(key)

    triton.JITFunction._do_compile = record
    replace_launches(target, lambda kernel, arguments: kernel.warmup(**arguments, grid=(1,)))
    run_lengths()
    return {name: len(each) for name, each in keys.items()}


if __name__ == "__main__":
    target, what = sys.argv[1:]
    if what == "lengths":
        print(json.dumps(count_builds(target)))
    elif what == "fp8":
        print(json.dumps(undefined_reads(target)))
    elif what == "pointer":
        print(json.dumps(instructions(target, run_pointer)))
    elif what == "newton-schulz":
        print(json.dumps(instructions(target, run_newton_schulz)))
    else:
        half = torch.float16 if target == "sm_75" else torch.bfloat16
        runs = {
            "cases": lambda: run_everything(target, half),
            "matmuls": lambda: (run_cases(MATMUL_CASES, half), run_fp8(["fp8_mlp"])),
            "heads": lambda: run_head_sizes(half),
        }
        print(json.dumps(shared_memory(target, runs[what])))
