"""The normalised vocabulary that V4.1's Engram hashes n-grams over: ` The` and `THE` are one."""

from __future__ import annotations

from tokenizers import Regex, Tokenizer, normalizers


def token_classes(tokenizer: Tokenizer) -> list[int]:
    """The class of each id. Classes are numbered as they first appear."""
    # The library's Unicode tables, not Python's, which change with its version.
    fold = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
        ]
    )
    trim = normalizers.Strip()

    def key_of(number: int) -> str:
        text: str = tokenizer.decode([number], skip_special_tokens=False)
        if "\ufffd" in text:
            # Partial UTF-8 always decodes to U+FFFD, so use the vocabulary's byte-level spelling.
            return str(tokenizer.id_to_token(number))
        folded: str = fold.normalize_str(text)
        return folded if folded == " " else trim.normalize_str(folded) or text

    numbers: dict[str, int] = {}
    return [numbers.setdefault(key_of(n), len(numbers)) for n in range(tokenizer.get_vocab_size())]
