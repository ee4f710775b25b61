"""The header of a converted GGUF: its metadata, its tokenizer and its list of tensors."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.gguf_model import ARCHITECTURE, keys_of
from ..checkpoint.tensors import Tensor
from ..config.presets import variant_of
from ..errors import Error
from ..loading import tokenizer_of
from ..text import releases
from ..text.tokenizer import from_gguf

ALIGNMENT = 32
"""GGUF's default, for the start of each tensor."""

_PROBE = 'It\'s 12345.6 km,\r\n\n\tx_y = f("a");  深度求索のカタカナ naïve 🙂 <think>the</think>'
"""Text that meets each of the pre-tokenizer's rules."""


def metadata_of(checkpoint: Checkpoint) -> dict[str, Any]:
    import gguf  # Slow to import, and only GGUF files need it.

    # No key names the release, which decides the chat format, so its date goes in the name.
    dated = releases.detect(checkpoint.metadata, str(checkpoint)) is releases.V4_0731
    keys = keys_of(checkpoint.config) | {
        "general.type": "model",
        "general.name": variant_of(checkpoint.config) + " (0731 chat format)" * dated,
        "general.file_type": int(gguf.LlamaFileType.MOSTLY_IQ2_XXS),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    if type(heads := checkpoint.metadata.get("num_nextn_predict_layers")) is int and heads >= 0:
        keys[f"{ARCHITECTURE}.nextn_predict_layers"] = heads
    return keys | _tokenizer_keys(checkpoint)


def _tokenizer_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    from gguf import TokenType

    source, label = tokenizer_of(checkpoint), checkpoint.folder.label("tokenizer.json")
    spec = json.loads(source.backend_tokenizer.to_str())
    texts = {number: text for text, number in source.get_vocab().items()}
    kinds = dict.fromkeys(texts, TokenType.NORMAL) | {
        token["id"]: TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        for token in spec["added_tokens"]
    }
    numbers = range(max(checkpoint.config.vocab_size, max(texts) + 1))
    own = {
        "model": "gpt2",
        "pre": "joyai-llm",
        "tokens": [texts.get(n, f"[PAD{n}]") for n in numbers],
        "token_type": [int(kinds.get(n, TokenType.UNUSED)) for n in numbers],
        "merges": [" ".join(pair) for pair in spec["model"].get("merges", ())],
        "bos_token_id": source.bos_token_id,
        "eos_token_id": source.eos_token_id,
        "padding_token_id": source.pad_token_id,
        "add_bos_token": False,
        "add_eos_token": False,
    }
    keys = {f"tokenizer.ggml.{key}": value for key, value in own.items() if value is not None}
    # A GGUF only names its pre-tokenizer, so any other than DeepSeek's would change in silence.
    want = source.encode(_PROBE, add_special_tokens=False)
    if not own["merges"] or from_gguf(keys, label).encode(_PROBE) != want:
        raise Error(
            f"{label} does not split text as DeepSeek's tokenizer does, so a GGUF cannot hold it. "
            "Convert with --mlx-path."
        )
    return keys


def write_header(path: Path, metadata: dict[str, Any], tensors: Sequence[Tensor]) -> None:
    """Write all that comes before the padding and the data."""
    import gguf

    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        if key != "general.architecture":
            writer.add_key_value(key, value, kind)
    for tensor in tensors:
        stored = gguf.GGMLQuantizationType[tensor.type]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), tensor.nbytes, stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
