"""The decoding state, kept as the one layer of a transformers `DynamicCache`.

A state cannot be rewound. So the cache also keeps the tokens that it stands for, and whatever the
state cannot do is done by reading them again.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from ..kernels.steps import PointerRing
from ..models.pointer import PointerCache
from ..models.states import State, map_tensors
from .rows import Rows


class StateLayer(DynamicLayer):
    def __init__(self) -> None:
        super().__init__()
        self.reset()

    @classmethod
    def of(cls, cache: Any) -> "StateLayer":
        """The layer in `cache`. An empty cache is taken over in place, since its owner keeps it."""
        if not isinstance(cache, DynamicCache) or cache.offloading:
            raise ValueError(
                "a gatefuse model keeps its state in a DynamicCache that is not offloaded; "
                f"got a {type(cache).__name__}"
            )
        if not (cache.layers and hasattr(cache.layers[0], "rows")):
            if cache.get_seq_length():
                raise ValueError(
                    "the cache holds keys and values from another model or from prefix tuning, "
                    "which a gatefuse model cannot read: give an empty one, or one that it returned"
                )
            cache.layers[:] = [cls()]
        return cache.layers[0]

    def reset(self) -> None:
        self.rows: Rows | None = None
        self.state: State | None = None
        self.pointer: PointerCache | PointerRing | None = None  # it counts only beside a state

    def can_continue(self, whole: Rows) -> bool:
        """Not if the mask has changed, or if new padding follows a sequence's text."""
        if self.rows is None or self.state is None:
            return False
        before, new = whole.mask[:, : self.rows.length], whole.mask[:, self.rows.length :]
        has_changed = (before != self.rows.mask).any()
        is_padded_after_text = (before.any(1) & ~new.all(1)).any()
        return not (has_changed | is_padded_after_text)

    def get_seq_length(self) -> int:
        return 0 if self.rows is None else self.rows.length

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop(-n) removes the last n tokens; got {tokens_to_remove}")
        if tokens_to_remove and self.rows is not None:
            self.rows, self.state = self.rows.span(None, tokens_to_remove), None

    def batch_select_indices(self, indices: Tensor) -> None:
        self.rows, self.state, self.pointer = map_tensors(
            lambda part: part[torch.as_tensor(indices, device=part.device)],
            (self.rows, self.state, self.pointer),
        )

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.rows is not None:
            self.batch_select_indices(torch.arange(len(self.rows.mask)).repeat_interleave(repeats))
