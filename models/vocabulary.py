"""The tokenizer of a trained model: WordPiece, over the data's words and the vectors' tokens."""

import functools
import json
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable

UNKNOWN = "[UNK]"
MARKS = ("<e1>", "</e1>", "<e2>", "</e2>")
PIECE = "##"  # Starts a token that continues a word.

_MARK = re.compile(r"(</?e[12]>)")
_LONGEST_WORD = 100


def normalized(text: str, lower: bool) -> list[str]:
    """The words as the tokenizer will see them: BERT's rules, which it does not expose."""
    words: list[str] = []
    for index, part in enumerate(_MARK.split(text.lower() if lower else text)):
        spaced = part if index % 2 else "".join(map(_spaced, unicodedata.normalize("NFD", part)))
        words += spaced.split()
    return words


def own_tokens(counts: Counter[str], words: int) -> list[str]:
    """The marks, the characters, and up to this many words that recur.

    Any other word is spelled out in pieces, in training too.
    """
    marks = [mark for mark in MARKS if mark in counts]
    characters = sorted({character for word in counts for character in word})
    common = [word for word, count in counts.most_common(words) if count > 1]
    common = [word for word in common if len(word) <= _LONGEST_WORD]
    return [UNKNOWN, *marks, *characters, *(PIECE + c for c in characters), *common]


def definition(tokens: Iterable[str], lower: bool) -> str:
    """The text of a tokenizer.json."""
    ids = {token: index for index, token in enumerate(tokens)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [
                {"id": ids[mark], "content": mark, "normalized": True, **flags}
                for mark in MARKS
                if mark in ids
            ],
            "normalizer": {
                "type": "BertNormalizer",
                **dict.fromkeys(("clean_text", "handle_chinese_chars", "strip_accents"), True),
                "lowercase": lower,
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": {
                "type": "WordPiece",
                "vocab": ids,
                "unk_token": UNKNOWN,
                "continuing_subword_prefix": PIECE,
                "max_input_chars_per_word": _LONGEST_WORD,
            },
        },
        ensure_ascii=False,
        separators=(",", ":"),
    )


@functools.cache
def _spaced(character: str) -> str:
    kind = unicodedata.category(character)
    if kind == "Mn" or character == "\ufffd" or (kind[0] == "C" and character not in "\t\n\r"):
        return ""
    alone = kind[0] == "P" or character in string.punctuation
    return (
        f" {character} " if alone or "IDEOGRAPH-" in unicodedata.name(character, "") else character
    )
