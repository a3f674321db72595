"""A model folder's tokenizer, set up to give the model what it saw in training."""

from typing import Any

import transformers
from tokenizers.processors import TemplateProcessing

from ..recipes.data.tokens.markers import PAIR, end_token


class GatefuseTokenizer(transformers.PreTrainedTokenizerFast):
    """Starts each text with the end-of-text token, as training does, and pads on the left."""

    padding_side = "left"

    @classmethod
    def from_pretrained(cls, *args: Any, **options: Any) -> "GatefuseTokenizer":
        # Not in `__init__`: given one, transformers reads only a part of tokenizer.json.
        self = super().from_pretrained(*args, **options)
        # A chat template gives its markers as text, and itself keeps a user's from being matched.
        if "split_special_tokens" not in self.init_kwargs and not self.chat_template:
            self.init_kwargs["split_special_tokens"] = self.split_special_tokens = True
            self.backend_tokenizer.encode_special_tokens = True
        is_bare = self.bos_token is None  # after `save_pretrained` it has the user's settings
        for role in ("bos_token", "eos_token", "pad_token"):
            if getattr(self, role) is None:
                setattr(self, role, end_token(self.backend_tokenizer))
        if is_bare or options.keys() & {"add_bos_token", "add_eos_token"}:
            self.add_eos_token = options.get("add_eos_token", False)
            self.add_bos_token = options.get("add_bos_token", True)
        if PAIR in self.get_added_vocab() and self.add_bos_token and not self.add_eos_token:
            self.backend_tokenizer.post_processor = TemplateProcessing(
                single=[self.bos_token, "$A"],
                pair=[self.bos_token, "$A", PAIR, "$B"],
                special_tokens=[(n, self.convert_tokens_to_ids(n)) for n in (self.bos_token, PAIR)],
            )
        return self
