"""The chat template, which gives transformers the ids that training saw.

Training tokenises each message apart, and puts the markers in by their ids. A template gives the
tokenizer one string, so the two must be made to agree.
"""

import json
import re
from collections.abc import Iterable

import tokenizers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from .markers import END_OF_TURN, ROLES, end_token, special_tokens

# What a message may hold. The template and the readers of chat data both go by these.
ROLE_NAMES = {"system": "system", "user": "user", "assistant": "assistant"}
ROLE_NAMES |= {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant"}
TEXT_TYPES = ("text", "input_text", "output_text")  # of the parts of a content
UNRENDERED = (  # fields that carry a part of the conversation, and have no place in the template
    *("tools", "tool_calls", "functions", "function_call", "function_calls", "documents"),
    *("reasoning_content", "image", "images", "audio", "audios", "video", "videos"),
)
UNRENDERED_IN_A_MESSAGE = (*UNRENDERED, "reasoning", "thinking", "thought", "refusal", "name")
LEARNING_FLAGS = ("weight", "loss", "train")  # an answer with one that is off is context only

# A special token that a user spelled out would be matched like ours. So the template breaks it with
# this noncharacter, and the normalizer, which runs after the matching, takes that out again.
BREAK = "\ufdd0"
WHITESPACE = [character for character in map(chr, range(0x3001)) if character.isspace()]

TEMPLATE = """\
{%- if tools or documents %}
    {{- raise_exception('this model takes neither tools nor documents') }}
{%- endif %}
{{- start }}
{%- for message in messages %}
    {%- set content = message['content'] %}
    {%- set role = role_names.get(message['role'] | lower) %}
    {%- if not role or content is undefined or content is none or content is mapping %}
        {{- raise_exception('a message needs a text, and the role system, user or assistant') }}
    {%- endif %}
    {%- for field in unrendered if message[field] %}
        {{- raise_exception('this model has no place for the ' + field + ' of a message') }}
    {%- endfor %}
    {%- set turn = namespace(text='', is_learned=role == 'assistant') %}
    {%- for part in ([content] if content is string else content) %}
        {%- if part is string %}
            {%- set turn.text = turn.text + part %}
        {%- elif part['text'] is string and (part['type'] or 'text') in text_types %}
            {%- set turn.text = turn.text + part['text'] %}
        {%- else %}
            {{- raise_exception('this model takes only the parts of type text') }}
        {%- endif %}
    {%- endfor %}
    {%- set turn.text = turn.text.replace('\\r\\n', '\\n').replace('\\r', '\\n') %}
    {%- if turn.text and not turn.text.startswith(never_prefixed) %}
        {%- set turn.text = prefix + turn.text %}
    {%- endif %}
    {%- for token in special if token in turn.text %}
        {%- set turn.text = turn.text.replace(token, token[0] + break_mark + token[1:]) %}
    {%- endfor %}
    {%- for flag in flags if message[flag] | lower in ['0', '0.0', 'false'] %}
        {%- set turn.is_learned = false %}
    {%- endfor %}
    {{- markers[role] }}
    {%- if turn.is_learned %}
        {%- generation %}{{- turn.text + end }}{%- endgeneration %}
    {%- else %}
        {{- turn.text + end }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- markers['assistant'] }}
{%- endif %}
"""


def chat_template(model: tokenizers.Tokenizer) -> str:
    """For a tokenizer that has been through `fit_to_template`."""
    prefix, never_prefixed = _first_word_prefix(model)
    values = {
        "start": end_token(model),
        "end": END_OF_TURN,
        "markers": ROLES,
        "role_names": ROLE_NAMES,
        "text_types": TEXT_TYPES,
        "unrendered": UNRENDERED_IN_A_MESSAGE,
        "flags": LEARNING_FLAGS,
        "special": sorted(special_tokens(model)),
        "break_mark": BREAK,
        "prefix": prefix,
    }
    literals = {name: _literal(value) for name, value in values.items()}
    literals["never_prefixed"] = f"({''.join(f'{_literal(each)}, ' for each in never_prefixed)})"
    return "".join(f"{{%- set {name} = {text} %}}\n" for name, text in literals.items()) + TEMPLATE


def _literal(value: object) -> str:
    # Jinja does not join the surrogate pairs of JSON's escapes.
    return json.dumps(value, ensure_ascii=False)


def _first_word_prefix(model: tokenizers.Tokenizer) -> tuple[str, list[str]]:
    """What the tokenizer puts before a text but not after a marker, and the starts that get none.

    That is Metaspace with `prepend_scheme="first"`.
    """
    matching = tokenizers.Tokenizer.from_str(model.to_str())
    matching.encode_special_tokens = False

    def is_prefixed(start: str) -> bool:
        alone = matching.encode(f"{start}a", add_special_tokens=False)
        after_marker = matching.encode(f"{END_OF_TURN}{start}a", add_special_tokens=False)
        return alone.ids != after_marker.ids[1:]

    if not is_prefixed(""):
        return "", []
    words = model.pre_tokenizer.pre_tokenize_str("a")
    prefix = "".join(word for word, _ in words).removesuffix("a")
    added = model.get_added_tokens_decoder().values()
    starts = [prefix, BREAK, *WHITESPACE, *sorted(t.content for t in added if not t.special)]
    return prefix, [start for start in starts if not is_prefixed(start)]


def fit_to_template(model: tokenizers.Tokenizer, pieces: Iterable[str]) -> None:
    """Makes the tokenizer find a special token only where the template wrote one.

    `pieces` are the special tokens that are pieces of the vocabulary too, as in T5's.
    """
    # As they come, some take the spaces beside them, or are matched after the normalizer.
    exact = [AddedToken(name, special=True, normalized=False) for name in special_tokens(model)]
    model.add_special_tokens(exact)

    own = model.normalizer
    if not own or BREAK in own.normalize_str(BREAK):
        unbreaking = normalizers.Replace(BREAK, "")
        model.normalizer = normalizers.Sequence([unbreaking, own]) if own else unbreaking

    words = model.pre_tokenizer or pre_tokenizers.Sequence([])
    whole = [p for p in pieces if any(p in word for word, _ in words.pre_tokenize_str(p))]
    if whole:
        piece = "|".join(map(re.escape, sorted(whole)))
        letter_of_a_piece = rf"\A(?=(?:{piece})\z).|\G(?!\A)."
        cuts = [
            pre_tokenizers.Split(Regex(each), "isolated") for each in (piece, letter_of_a_piece)
        ]
        model.pre_tokenizer = pre_tokenizers.Sequence([words, *cuts])
