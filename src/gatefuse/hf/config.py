"""A model folder's `config.json`, as transformers reads and writes it."""

from typing import Any

import transformers

from ..recipes.base.formats import current

DERIVED = ("hidden_size", "num_hidden_layers", "num_attention_heads")  # from `model`


class GatefuseConfig(transformers.PretrainedConfig):
    """`from_pretrained(..., kernels="fused")` chooses the kernels, which are never stored."""

    model_type = "gatefuse"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012

    def __init__(self, kernels: str = "eager", **stored: Any) -> None:
        if "model" in stored:  # transformers also makes an empty one, to find the defaults
            stored = current(stored, "model", "config.json")
        # `Trainer` and users move `eos_token_id`, but documents still start at the trained token.
        end = stored.get("end_of_text_id", stored.get("eos_token_id"))
        defaults: dict[str, Any] = {"tie_word_embeddings": True, "labels": []}
        defaults |= dict.fromkeys(("end_of_text_id", "bos_token_id", "pad_token_id"), end)
        labels = stored.get("labels")
        if labels and "id2label" not in stored and stored.get("num_labels") in (None, len(labels)):
            stored["id2label"] = dict(enumerate(labels))
            stored["label2id"] = {label: index for index, label in enumerate(labels)}
        super().__init__(**defaults | {key: stored[key] for key in stored if key not in DERIVED})
        self.kernels, self.use_cache = kernels, stored.get("use_cache", True)

    @property
    def hidden_size(self) -> int:
        return self.model["width"]

    @property
    def num_hidden_layers(self) -> int:
        return self.model["layers"]

    @property
    def num_attention_heads(self) -> int:
        filling = max(self.hidden_size // self.model["pooled_head_dim"], 1)
        return self.model.get("query_heads") or filling

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        return super().from_dict(current(config_dict, "model", "config.json"), **options)

    def to_dict(self) -> dict[str, Any]:
        """With the usual names of the sizes, since peft looks for them here."""
        stored = super().to_dict()
        del stored["kernels"]
        return stored | {key: getattr(self, key) for key in DERIVED if "model" in stored}
