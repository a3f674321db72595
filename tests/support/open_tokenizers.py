"""Small open models with a tokenizer whose start and end tokens occur in every turn of a chat."""

import json

import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors

from open_folders import open_folder

END, TURN, END_OF_TURN = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
MERGES = [("Ċ", "Ċ"), ("Ġ", "H"), ("t", "h")]  # two line breaks; a space and a letter
SPARE_ROWS = 4  # of the embedding, as in Qwen

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITH_TOOLS = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def text_folder(path, template=None, bos=False, eos=END, stops=(), special=(TURN, END_OF_TURN)):
    """Its BOS is the token that opens a turn. `stops` are those of its generation config."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    backend = tokenizers.Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END, *special])
    start = TURN if special else END
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            f"{start} $A", special_tokens=[(start, backend.token_to_id(start))]
        )
    ids = {"bos_token_id": backend.token_to_id(start), "eos_token_id": backend.token_to_id(eos)}
    open_folder(path, vocab_size=backend.get_vocab_size() + SPARE_ROWS * bool(special), **ids)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=start, eos_token=eos, chat_template=template
    ).save_pretrained(path)
    ids["eos_token_id"] = [backend.token_to_id(name) for name in (eos, *stops)]
    (path / "generation_config.json").write_text(json.dumps(ids))
    return path


def in_transformers(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(path)
