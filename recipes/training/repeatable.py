"""An embedding's gradient with the same bits on every run.

On a GPU, torch adds that of a small table with atomics unless it is in deterministic mode. That
mode would slow or refuse other ops, so it is on for this one alone. The fused `embed` needs none
of it, and would step aside for the hook.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ...models import LanguageModel
from ...models.embedding import trains_plain_embedding


@contextlib.contextmanager
def repeatable_embeddings(model: LanguageModel) -> Iterator[None]:
    """Around forward and backward passes."""
    usual = torch.get_deterministic_debug_mode()
    is_fused = model.ops.backends["norm"] == "fused" and trains_plain_embedding(model)

    def around_backward(module: nn.Module, inputs: object, output: Tensor) -> None:
        if not torch.compiler.is_compiling() and output.is_cuda and output.grad_fn:
            output.grad_fn.register_prehook(lambda _: torch.set_deterministic_debug_mode("warn"))
            output.grad_fn.register_hook(lambda _, __: torch.set_deterministic_debug_mode(usual))

    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_deterministic_debug_mode, usual)
        for module in model.modules():
            if isinstance(module, nn.Embedding) and not (is_fused and module is model.embedding):
                stack.enter_context(module.register_forward_hook(around_backward))
        yield
