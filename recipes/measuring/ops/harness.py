"""One implementation on one workload: check it against fp32 eager, then time it."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...base.errors import reason
from ...base.formats import Record
from .timing import seconds_per_call
from .workloads import Workload

TOLERANCE = {2: 3e-2, 4: 1e-4}  # relative error, by bytes per element
UNTIMED = dict.fromkeys(("forward_seconds", "seconds", "memory_bytes"))
CACHE_DEFEATING_BYTES = 2**28  # inputs are rotated until there are this many


@dataclass(frozen=True)
class Implementation:
    """`function` takes a workload's inputs, after `arrange` has put them as it likes them."""

    name: str
    function: Callable[..., Any]
    arrange: Callable[..., tuple[Any, ...]] = lambda *inputs: inputs  # not timed


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _leaves(inputs: Sequence[Any]) -> list[Any]:
    return [each.detach().clone().requires_grad_() if _is_float(each) else each for each in inputs]


def _outputs(op: str, result: Any) -> tuple[Tensor, ...]:
    """A scan's final state is left out: training does not use it, and peers may not have it."""
    outputs = result if isinstance(result, tuple) else (result,)
    return outputs[:1] if op.endswith("scan") else outputs


def _relative_error(got: Tensor, wanted: Tensor) -> Tensor:
    """Equal infinities, such as the log-sum-exp of an empty set, count as no error."""
    gap = (got - wanted).masked_fill_(got == wanted, 0).norm()
    return gap / wanted.masked_fill(wanted.isinf(), 0).norm()


class Harness:
    def __init__(self, workload: Workload, eager: Callable[..., Any], rounds: int) -> None:
        self.workload, self.rounds = workload, rounds
        self.inputs = workload.inputs()
        self.device, self.dtype = self.inputs[0].device, self.inputs[0].dtype
        exact = _leaves([each.float() if _is_float(each) else each for each in self.inputs])
        outputs = _outputs(workload.op, eager(*exact))
        # A loss gets 1, as in training, which lets some implementations skip a scaling pass.
        self.d_outputs = [
            torch.randn_like(y).to(self.dtype) if y.ndim else torch.ones_like(y) for y in outputs
        ]
        gradients = torch.autograd.grad(outputs, list(filter(_is_float, exact)), self.d_outputs)
        self.exact = [each.detach() for each in (*outputs, *gradients)]

    def measure(self, entry: Implementation, timed: bool) -> Record:
        """The implementation's figures, or why it has none."""
        try:
            error = self._error(entry)
            if not error <= TOLERANCE[self.dtype.itemsize]:
                return {"status": "wrong", "error": error}
            figures = self._time(entry) if timed else UNTIMED
            return {"status": "ok", "error": error, **figures}
        except ModuleNotFoundError as failure:
            return {"status": "missing", "reason": reason(failure)}
        except torch.OutOfMemoryError:
            return {"status": "out of memory"}
        except Exception as failure:  # one implementation's failure must not end the others' turn
            return {"status": "failed", "reason": f"{type(failure).__name__}: {reason(failure)}"}

    def _error(self, entry: Implementation) -> float:
        inputs = _leaves(self.inputs)
        outputs = _outputs(self.workload.op, entry.function(*entry.arrange(*inputs)))
        kept = [y.detach().clone() for y in outputs]  # some peers overwrite what they are given
        d_outputs = [g.to(y.dtype, copy=True) for g, y in zip(self.d_outputs, outputs, strict=True)]
        gradients = torch.autograd.grad(outputs, list(filter(_is_float, inputs)), d_outputs)
        pairs = zip((*kept, *gradients), self.exact, strict=True)
        return float(torch.stack([_relative_error(got, wanted) for got, wanted in pairs]).max())

    def _time(self, entry: Implementation) -> Record:
        on_gpu = self.device.type == "cuda"
        size = sum(each.nbytes for each in filter(_is_float, self.inputs))
        copies = math.ceil(CACHE_DEFEATING_BYTES / size) if on_gpu else 1
        sets = itertools.cycle([_leaves(entry.arrange(*self.inputs)) for _ in range(copies)])

        def forward(inputs: list[Any]) -> tuple[Tensor, ...]:
            return _outputs(self.workload.op, entry.function(*inputs))

        # In the layout of each output, as the layer after it would hand it back.
        d_outputs = [
            torch.empty_like(y).copy_(g)
            for g, y in zip(self.d_outputs, forward(next(sets)), strict=True)
        ]

        def both() -> None:
            inputs = next(sets)
            torch.autograd.grad(forward(inputs), list(filter(_is_float, inputs)), d_outputs)

        forward_seconds = seconds_per_call(lambda: forward(next(sets)), self.device, self.rounds)
        seconds = seconds_per_call(both, self.device, self.rounds)
        memory = None
        if on_gpu:
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            both()
            memory = torch.cuda.max_memory_allocated() - before
        return {"forward_seconds": forward_seconds, "seconds": seconds, "memory_bytes": memory}
