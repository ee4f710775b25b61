"""What V4.1 needs beside token ids, and only the host can make: Engram rows and image spans."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...cache.history import History
from ...cache.images import Image
from ...errors import Error
from .vision import embed_image


class _Arrays(Mapping[str, mx.array]):
    """Each is made when it is first asked for."""

    def __init__(self, makers: Mapping[str, Callable[[], np.ndarray]], made: dict[str, mx.array]):
        self._makers, self._made, self._names = makers, made, [*makers, *made]

    def __getitem__(self, name: str) -> mx.array:
        if name not in self._made:
            self._made[name] = mx.array(self._makers[name]())
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class HostInputs:
    def __init__(self) -> None:
        self._latest: tuple[Image, mx.array] | None = None
        """Kept, since a span can reach over several chunks."""

    def __deepcopy__(self, memo: dict[int, Any]) -> HostInputs:
        return HostInputs()

    def gather(
        self, model: nn.Module, tokens: mx.array, histories: Sequence[History]
    ) -> Mapping[str, mx.array]:
        """`Step.inputs` for the tokens that follow each history."""
        ngrams, images = model.ngrams, any(history.images for history in histories)
        if model.config.engram and not ngrams:
            raise Error("This model has no Engram tables. Build it with dsv4_mlx.load.")
        if not ngrams and not images:
            return {}
        behind = ngrams.behind if ngrams else 0
        earlier = np.stack([history.tokens.last(behind) for history in histories])
        ids, inputs = np.concatenate([earlier, _on_host(tokens)], axis=1), {}
        if images:
            visual = np.stack(
                [
                    in_images(model, history, row, history.length - behind)
                    for history, row in zip(histories, ids, strict=True)
                ]
            )
            ids, visual = np.where(visual, -1, ids), visual[:, behind:]
            if visual.any():
                rows = [self._embedded(model, history, tokens.shape[1]) for history in histories]
                inputs = {"visual": mx.array(visual), "embedded": mx.stack(rows)}
        reads = ngrams.lookup(ids) if ngrams else []
        return _Arrays({f"engram.{table}": read for table, read in enumerate(reads)}, inputs)

    def _embedded(self, model: nn.Module, history: History, count: int) -> mx.array:
        """`[count, hidden]`: the images' embeddings at the next positions, and zeros elsewhere."""
        out, at = mx.zeros((count, model.config.hidden_size), model.dtype), history.length
        for image in history.images:
            start, stop = max(image.start, at), min(image.end, at + count)
            if start < stop:
                whole = self._embedding(model, image).astype(model.dtype)
                out[start - at : stop - at] = whole[start - image.start : stop - image.start]
        return out

    def _embedding(self, model: nn.Module, image: Image) -> mx.array:
        if self._latest is None or self._latest[0] is not image:
            vision, (height, width, _) = model.config.vision, image.pixels.shape
            assert vision is not None
            if height % vision.patch_size or width % vision.patch_size:
                raise Error(
                    f"An image of {width}x{height} pixels is not made of whole patches. "
                    f"Resize each side to a multiple of {vision.patch_size}."
                )
            embedding = embed_image(model, image.pixels)
            if len(embedding) != image.span:
                raise Error(
                    f"An image of {width}x{height} pixels takes {len(embedding)} tokens, "
                    f"not {image.span}. Give it a span of that length."
                )
            # Now, so that the tower's scratch is free again before the language model's is taken.
            mx.eval(embedding)
            self._latest = image, embedding
        return self._latest[1]


def in_images(model: nn.Module, history: History, ids: np.ndarray, first: int) -> np.ndarray:
    """Which of `ids`, the first of them at position `first`, belong to an image."""
    inside = np.zeros(len(ids), bool)
    for image in history.images:
        inside[max(image.start - first, 0) : max(image.end - first, 0)] = True
    # Text may follow a trim into the middle of a span.
    return inside & (ids == model.config.image_token_id)


def _on_host(tokens: mx.array) -> np.ndarray:
    try:
        mx.eval(tokens)
    except ValueError as error:
        raise Error(
            "Engram reads its tables on the host, so V4.1 cannot run inside mx.compile or mx.vmap. "
            "Call the model outside them, or import mlx-lm's `train` after loading the model."
        ) from error
    return np.array(tokens)
