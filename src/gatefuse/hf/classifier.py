"""The classifier in transformers: a linear head on the mean of a text's final hidden states.

A folder calls that layer `head`. Here it is `score`, since peft trains and saves it by that name.
"""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import SequenceClassifierOutput

from ..models.layers import linear
from .calls import share_of_step, transformers_forward
from .config import GatefuseConfig
from .model import GatefusePreTrainedModel
from .rows import Rows

STORED, OURS = "head.weight", "score.weight"


class GatefuseForSequenceClassification(GatefusePreTrainedModel):
    def __init__(self, config: GatefuseConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.score = linear(config.hidden_size, config.num_labels)
        self.register_load_state_dict_pre_hook(_rename_stored_head)
        self.post_init()

    @classmethod
    def from_pretrained(cls, *args: Any, **options: Any) -> Any:
        options["key_mapping"] = {f"^{STORED}": OURS} | (options.get("key_mapping") or {})
        return super().from_pretrained(*args, **options)

    def save_pretrained(self, *args: Any, **options: Any) -> Any:
        if not self._hf_peft_config_loaded:  # or else only the adapter is saved
            weights = options.get("state_dict") or self.state_dict()
            options["state_dict"] = {
                STORED if name == OURS else name: weight for name, weight in weights.items()
            }
        return super().save_pretrained(*args, **options)

    def _labels(self) -> list[str]:
        """Those that mean the same to `gatefuse.load`."""
        one_a_text = self.config.problem_type in (None, "single_label_classification")
        labels = [str(self.config.id2label[index]) for index in range(self.num_labels)]
        if (one_a_text and len(labels) > 1) or self._dense_task() == "multilabel":
            return labels
        return []

    def _dense_task(self) -> str | None:
        match getattr(self.config, "task", None), self.config.problem_type, self.num_labels:
            case ("multilabel", "multi_label_classification", _) | ("regress", "regression", 1):
                return self.config.task
        return None

    @transformers_forward
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: None = None,
        output_hidden_states: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **_: Any,
    ) -> SequenceClassifierOutput:
        if cache is not None:
            raise ValueError("a classifier takes the mean over a whole text, so it takes no cache")
        rows = self._rows(input_ids, inputs_embeds)
        read = self._read(rows, attention_mask, position_ids, output_hidden_states, use_cache=False)
        hidden = read.output.last_hidden_state
        counted = self._counted(rows.masked(attention_mask)).to(hidden.device)[..., None]
        total = (hidden * counted).sum(1, dtype=torch.promote_types(hidden.dtype, torch.float32))
        logits = self.score((total / counted.sum(1).clamp(min=1)).to(hidden.dtype))
        if self._dense_task() == "regress":
            logits = self.config.scale[0] + self.config.scale[1] * logits.float()
        loss = None
        if labels is not None:
            loss = self.loss_function(labels, logits.float(), self.config)
            # transformers' own loss honours `num_items_in_batch` for one kind of label alone.
            share = share_of_step(labels.to(loss.device), num_items_in_batch)
            loss = self._with_added(share * loss, read.added, share)
        return SequenceClassifierOutput(
            loss=loss, logits=logits, hidden_states=read.output.hidden_states
        )

    def _counted(self, rows: Rows) -> Tensor:
        """`[B, T]`: the tokens of the mean. An end-of-text token that starts no text is padding."""
        is_text = rows.mask & ~rows.resets
        counted = is_text | (rows.mask & F.pad(is_text[:, 1:], (0, 1)))
        limit = getattr(self.config, "seq_len", None)
        if (self.config.labels or self._dense_task()) and limit and (counted.sum(1) > limit).any():
            warnings.warn(
                f"gatefuse cuts a text to {limit} tokens for this classifier, and one is longer: "
                f"for the same result, tokenise with truncation=True, max_length={limit}",
                stacklevel=2,
            )
        return torch.where(counted.any(1, keepdim=True), counted, rows.mask)


def _rename_stored_head(_: Any, weights: dict[str, Tensor], prefix: str, *__: Any) -> None:
    """`Trainer` resumes through `load_state_dict`."""
    if prefix + STORED in weights:
        weights[prefix + OURS] = weights.pop(prefix + STORED)
