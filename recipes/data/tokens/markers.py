"""The special tokens: at the end of a text, between a pair of texts, and around a chat's turns."""

import tokenizers

END_OF_TEXT = "<|endoftext|>"
USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
PAIR = "<|pair|>"
ROLES = {role: f"<|{role}|>" for role in ("system", "user", "assistant")}
END_OF_TURN = "<|end|>"
CHAT = (*ROLES.values(), END_OF_TURN)

Part = tuple[str, str]  # a marker, and the text after it


def special_tokens(model: tokenizers.Tokenizer) -> set[str]:
    return {token.content for token in model.get_added_tokens_decoder().values() if token.special}


def end_token(model: tokenizers.Tokenizer) -> str:
    """The name of the token that ends a text: the model's own, or else ours."""
    added = special_tokens(model)
    return next((name for name in USUAL_END_TOKENS if name in added), END_OF_TEXT)
