"""The special tokens: at the end of a text, between a pair of texts, and around a chat's turns."""

import json
from collections.abc import Iterable

import tokenizers

END_OF_TEXT = "<|endoftext|>"
USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
PAIR = "<|pair|>"
ROLES = {role: f"<|{role}|>" for role in ("system", "user", "assistant")}
END_OF_TURN = "<|end|>"
CHAT = (*ROLES.values(), END_OF_TURN)
# A chat template gives transformers one string, in which a marker that a user spelled would be
# matched like ours. So the template breaks such a marker with this noncharacter, and the
# tokenizer's normalizer, which runs after the matching, takes it out again.
BREAK = "\ufdd0"

Part = tuple[str, str]  # a marker, and the text after it

TEMPLATE = """\
{{- <start> }}
{%- for message in messages %}
    {%- if message['role'] not in <roles> or message['content'] is not string %}
        {{- raise_exception('a message needs a text, and the role system, user or assistant') }}
    {%- endif %}
    {{- <roles>[message['role']] }}
    {%- if message['role'] == 'assistant' %}
        {%- generation %}{{- <content> + <end> }}{%- endgeneration %}
    {%- else %}
        {{- <content> + <end> }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- <roles>['assistant'] }}
{%- endif %}
"""


def chat_parts(turns: Iterable[tuple[str, str]]) -> list[Part]:
    """`turns` are pairs of a role and a text."""
    return [part for role, text in turns for part in ((ROLES[role], text), (END_OF_TURN, ""))]


def special_tokens(model: tokenizers.Tokenizer) -> set[str]:
    return {token.content for token in model.get_added_tokens_decoder().values() if token.special}


def end_token(model: tokenizers.Tokenizer) -> str:
    """The name of the token that ends a text: the model's own, or else ours."""
    added = special_tokens(model)
    return next((name for name in USUAL_END_TOKENS if name in added), END_OF_TEXT)


def chat_template(end_of_text: str, special: Iterable[str]) -> str:
    """`chat_parts` in Jinja, for transformers."""
    breaks = "".join(
        f" | replace({json.dumps(first)}, {json.dumps(first + BREAK)})"
        for first in sorted({token[0] for token in special})
    )
    values = {"<start>": end_of_text, "<roles>": ROLES, "<end>": END_OF_TURN}
    text = TEMPLATE.replace("<content>", f"(message['content']{breaks})")
    for name, value in values.items():
        text = text.replace(name, json.dumps(value))
    return text
