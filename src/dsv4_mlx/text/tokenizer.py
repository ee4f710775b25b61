"""Builds the tokenizer from a checkpoint's data.

transformers' `AutoTokenizer` is avoided: it parses the model's config, and offers to run code that
a checkpoint names.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from mlx_lm.tokenizer_utils import BPEStreamingDetokenizer, TokenizerWrapper
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from ..errors import Error
from .chat import Messages, encode_pieces
from .releases import BOS, EOS, PREVIEW, Release, detect
from .template import Template, ToolParser

# GGUF stores only the pre-tokenizer's name. It splits digits, CJK and kana, then words.
_SPLIT_NAMES = ("joyai-llm", "deepseek-v3")
_SPLITS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
_CONTROL, _USER_DEFINED = 3, 4  # Values of tokenizer.ggml.token_type.


class ChatTokenizer(TokenizerWrapper):
    """mlx-lm's wrapper, except that a control token typed in a message stays plain text."""

    def __init__(self, tokenizer: Any, stops: list[int], release: Release) -> None:
        parser = ToolParser(release)
        super().__init__(
            tokenizer,
            BPEStreamingDetokenizer,
            eos_token_ids=stops,
            chat_template=Template(release),
            tool_call_start=parser.start,
            tool_call_end=parser.end,
            tool_parser=parser,
            response_format=parser.response_format,
        )

    @property
    def chat_template(self) -> Template:
        """Callers such as mlx-lm skip the chat format if this is None, so it must be set."""
        return self._chat_template

    def apply_chat_template(
        self, conversation: Messages, *, tokenize: bool = True, **options: Any
    ) -> list[int] | str:
        prompt = self.chat_template.pieces(conversation, **options)
        return encode_pieces(self, prompt) if tokenize else "".join(prompt)


def parse(spec: Mapping[str, Any], label: str) -> Tokenizer:
    try:
        return Tokenizer.from_str(json.dumps(spec))
    # The library raises nothing more specific.
    except Exception as error:
        raise Error(f"The tokenizer in {label} is damaged: {error}. Download it again.") from None


def from_json(
    spec: Mapping[str, Any],
    settings: Mapping[str, Any],
    stops: Any,
    label: str,
    release: Release = PREVIEW,
) -> TokenizerWrapper:
    """From tokenizer.json, tokenizer_config.json and the config's `eos_token_id`."""
    backend, special = parse(spec, label), {}
    for role, default in {"bos_token": BOS, "eos_token": EOS, "pad_token": EOS}.items():
        token = settings.get(role) or default
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and backend.token_to_id(token) is not None:
            special[role] = token
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, clean_up_tokenization_spaces=False, **special
    )
    stops = [n for n in (stops if isinstance(stops, list) else [stops]) if type(n) is int]
    return ChatTokenizer(tokenizer, stops, release)


def from_gguf(metadata: Mapping[str, Any], label: str) -> TokenizerWrapper:
    spec, settings = gguf_as_json(metadata, label)
    stops = metadata.get("tokenizer.ggml.eos_token_id")
    return from_json(spec, settings, stops, label, detect(metadata, label))


def gguf_as_json(metadata: Mapping[str, Any], label: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """What tokenizer.json and tokenizer_config.json would hold for a GGUF's tokenizer."""

    def listed(key: str, kind: type) -> list[Any]:
        values = metadata.get(f"tokenizer.ggml.{key}")
        if not isinstance(values, list) or (values and type(values[0]) is not kind):
            raise Error(
                f"{label} has no usable tokenizer.ggml.{key}. "
                "Use a file that has its tokenizer, or dsv4_mlx.load_model, which needs none."
            )
        return values

    tokens, kinds, merges = listed("tokens", str), listed("token_type", int), listed("merges", str)
    model, pre = (metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    if model != "gpt2" or pre not in _SPLIT_NAMES or len(kinds) != len(tokens):
        raise Error(
            f"The tokenizer in {label} (model {model!r:.40}, pre {pre!r:.40}, {len(tokens)} "
            f"tokens, {len(kinds)} types) is not DeepSeek V4's. "
            "Use a GGUF made for ds4 or llama.cpp."
        )
    if _USER_DEFINED not in kinds:
        # ds4's V4.1 files list `<think>` and its like as ordinary tokens. They can be told
        # apart because no BPE merge produces them.
        merged = {merge.replace(" ", "") for merge in merges}
        kinds = [
            kind if kind == _CONTROL or len(token) == 1 or token in merged else _USER_DEFINED
            for token, kind in zip(tokens, kinds, strict=True)
        ]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    splits = [
        {"type": "Split", "pattern": {"Regex": rule}, "behavior": "Isolated", "invert": False}
        for rule in _SPLITS
    ]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": token, "special": kind == _CONTROL, **flags}
            for n, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
            if kind in (_CONTROL, _USER_DEFINED)
        ],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*splits, as_bytes | {"use_regex": False}],
        },
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": merges},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for role in ("bos", "eos"):
        number = metadata.get(f"tokenizer.ggml.{role}_token_id")
        if type(number) is int and 0 <= number < len(tokens):
            settings[f"{role}_token"] = tokens[number]
    return spec, settings
