"""A small tokenizer of each family, laid out as the well-known ones are."""

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from gatefuse.recipes.data.tokens.markers import CHAT
from gatefuse.recipes.data.tokens.tokenizer import Tokenizer

LETTERS = [*"abcdehst.,'</>", "é"]


def _tokenizer(model, special, **parts):
    tokenizer = tokenizers.Tokenizer(model)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.add_special_tokens(special)
    return Tokenizer(tokenizer)


def _numbered(pieces):
    return {piece: number for number, piece in enumerate(pieces)}


def byte_fallback():
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁a", *LETTERS]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return _tokenizer(
        models.BPE(_numbered(pieces), [("▁", "a")], unk_token="<unk>", byte_fallback=True),
        ["<unk>", "</s>"],
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        decoder=decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)]),
    )


def word_piece():
    pieces = ["[UNK]", "[SEP]", *LETTERS, *(f"##{letter}" for letter in LETTERS), "n't"]
    return _tokenizer(
        models.WordPiece(_numbered(pieces), unk_token="[UNK]"),
        ["[UNK]", "[SEP]"],
        pre_tokenizer=pre_tokenizers.BertPreTokenizer(),
        decoder=decoders.WordPiece(),
    )


def unigram():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((p, -3.0) for p in ["▁", "▁a", "▁the", *LETTERS])]
    return _tokenizer(
        models.Unigram(pieces, 0),
        ["<unk>", "</s>"],
        pre_tokenizer=pre_tokenizers.Metaspace(),
        decoder=decoders.Metaspace(),
    )


def byte_level():
    return Tokenizer.train_bpe(["a café, 日本語 🙂 the cat"] * 3, 280)


def _mistral(special=("<unk>", "</s>"), **parts):
    """Only the first word of a whole string gets a prefix."""
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁a", *LETTERS]
    return _tokenizer(
        models.BPE(_numbered(pieces), [("▁", "a")], unk_token="<unk>", byte_fallback=True),
        list(special),
        pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        decoder=byte_fallback().model.decoder,
        **parts,
    )


def first_word():
    return _mistral()


def first_word_normalised():
    return _mistral(normalizer=normalizers.NFKC())


def own_markers():
    """As Phi-3: it has our markers already, and they take the spaces after them."""
    markers = [AddedToken(name, rstrip=True, special=True) for name in CHAT]
    return _mistral(["<unk>", "</s>", *markers])


def added_tokens():
    """Some are plain text, as Qwen's `<think>`, and a special one is matched once normalised."""
    model = _mistral(["<unk>", "</s>", AddedToken("<s>", normalized=True, special=True)]).model
    model.add_tokens([AddedToken("<think>", normalized=False), "cat"])
    return Tokenizer(model)


FAMILIES = {
    family.__name__: family() for family in (byte_level, byte_fallback, word_piece, unigram)
}
# These differ from the others only around a special token.
CHAT_FAMILIES = FAMILIES | {
    family.__name__: family()
    for family in (first_word, first_word_normalised, own_markers, added_tokens, Tokenizer.of_bytes)
}
