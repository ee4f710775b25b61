"""Books -> a tokenizer and token files -> training batches."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
from network import CONFIG
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

BOS, EOS, PAD = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
# DeepSeek does not flag these as special, so decoding keeps them.
MARKERS = [USER, ASSISTANT, "<think>", "</think>", "｜DSML｜", "<｜latest_reminder｜>"]
# The splits of DeepSeek's own tokenizer: digits, CJK and kana, then words and punctuation.
SPLITS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]
HELD_OUT = 0.02
CHAT_SHARE = 0.07


def paragraphs_of(path: Path) -> list[str]:
    """Unwrapped paragraphs, without headings, emphasis marks or Project Gutenberg's notices."""
    text = path.read_text(encoding="utf-8", errors="ignore")
    text = re.split(r"(?i)End of (?:the |this )?Project Gutenberg", text)[0].replace("_", "")
    unwrapped = (" ".join(block.split()) for block in re.split(r"\n\s*\n", text))
    heading = re.compile(r"\[|(?i:chapter|volume) \w+\.?$|[IVX]+\. |[^a-z]*$")
    return [paragraph for paragraph in unwrapped if not heading.match(paragraph)]


def train_tokenizer(paragraphs: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=CONFIG["vocab_size"] - len(MARKERS),
        special_tokens=[BOS, EOS, PAD],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(paragraphs, trainer)
    tokenizer.add_tokens([AddedToken(marker, normalized=True) for marker in MARKERS])
    return tokenizer


def speech_of(paragraph: str) -> str:
    """The quoted words of a short paragraph that opens with some, or else nothing."""
    speech = " ".join(re.findall(r'"([^"]+)"', paragraph)).strip()
    whole = paragraph.startswith('"') and paragraph.count('"') % 2 == 0
    return re.sub(r"[,;]$", ".", speech) if whole and len(speech) < 400 else ""


def conversations(paragraphs: list[str]) -> Iterator[str]:
    """Runs of dialogue in DeepSeek's chat format. Nearby narration stands in for reasoning."""
    rng, thought = np.random.default_rng(0), ""
    for spoken, run in groupby(paragraphs, key=lambda paragraph: bool(speech_of(paragraph))):
        if not spoken:
            sentences = re.split(r"(?<=[a-z]{3}\.)(?<!Mrs\.) ", list(run)[-1])
            thought = next((s for s in sentences if '"' not in s and len(s) < 240), thought)
            continue
        lines = [speech_of(paragraph) for paragraph in run]
        for start in range(len(lines) - 1):
            part = lines[start : start + 2 * rng.choice([1, 1, 1, 2, 3])]
            turns = list(zip(part[::2], part[1::2], strict=False))
            # The chat format drops the reasoning of all turns but the last.
            thoughts = [""] * (len(turns) - 1) + [f"<think>{thought}" * (rng.random() < 0.3)]
            yield BOS + "".join(
                f"{USER}{line}{ASSISTANT}{reasoning}</think>{reply}{EOS}"
                for (line, reply), reasoning in zip(turns, thoughts, strict=True)
            )


def prepare(books: Path, data: Path) -> None:
    """Hold out the middle of each book, train the tokenizer on the rest, and encode both."""
    training, held = [], []
    for path in sorted(books.glob("*.txt")):
        book = paragraphs_of(path)
        start, stop = len(book) // 2, int(len(book) * (0.5 + HELD_OUT))
        training += book[:start] + book[stop:]
        held += book[start:stop]
    if not held:
        raise SystemExit(f"{books} has no .txt files, or too little text in them.")
    chats = list(conversations(training))
    np.random.default_rng(0).shuffle(chats)
    training, held = ([f"{paragraph}\n\n" for paragraph in part] for part in (training, held))
    tokenizer = train_tokenizer(training)

    arrays = {}
    for name, texts in {"prose": training, "chat": chats, "heldout": held}.items():
        pieces = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
        arrays[name] = np.array([token for piece in pieces for token in piece], np.uint16)
        arrays[f"{name}_starts"] = np.cumsum([0, *map(len, pieces[:-1])])
        print(f"{name}: {arrays[name].size:,} tokens")
    data.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(data / "tokens.npz", **arrays)
    tokenizer.save(str(data / "tokenizer.json"), pretty=False)
    (data / "heldout.txt").write_text("".join(held), encoding="utf-8")


def batches(arrays: dict[str, np.ndarray], batch: int, length: int) -> Iterator[np.ndarray]:
    """Random windows. Like prompts, they open anywhere or at a paragraph, with or without BOS."""
    rng = np.random.default_rng(0)

    def window() -> np.ndarray:
        name = "chat" if arrays["chat"].size > length and rng.random() < CHAT_SHARE else "prose"
        tokens, starts = arrays[name], arrays[f"{name}_starts"]
        aligned = name == "chat" or rng.random() < 0.5
        start = rng.choice(starts) if aligned else rng.integers(tokens.size)
        ids = tokens.take(np.arange(start, start + length), mode="wrap")
        if name == "prose" and rng.random() < 0.4:
            return np.concatenate([[CONFIG["bos_token_id"]], ids[:-1]])
        return ids

    while True:
        yield np.stack([window() for _ in range(batch)]).astype(np.int32)


def spread(tokens: np.ndarray, count: int, length: int) -> np.ndarray:
    """`count` windows, evenly spaced."""
    if tokens.size < length:
        raise SystemExit(f"The held-out text has {tokens.size} tokens, but needs {length}.")
    starts = np.linspace(0, tokens.size - length, count).astype(int)
    return tokens[starts[:, None] + np.arange(length)].astype(np.int32)
