"""V4.1's vision tower, and the aligner that turns its patches into tokens."""

from __future__ import annotations

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...config.v41 import Config41, VisionConfig
from ...layers.linear import Norm

_EPS = 1e-6
_QUERIES = 2048
"""Patches that attend at a time. Where MLX has no fused attention, this bounds the scores."""


class Projection(nn.Module):
    """A matrix that stays in its stored type, whatever that of the activations."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = True) -> None:
        super().__init__()
        self.weight = mx.zeros((outputs, inputs))
        if bias:
            self.bias = mx.zeros((outputs,))

    def __call__(self, x: mx.array) -> mx.array:
        weight = self.weight.astype(x.dtype).T
        return mx.addmm(self.bias.astype(x.dtype), x, weight) if "bias" in self else x @ weight


class PatchEmbedding(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.proj = Projection(3 * config.patch_size**2, config.hidden_size)
        self.side = config.patch_size

    def __call__(self, image: mx.array) -> mx.array:
        return self.proj(_squares(image, self.side))


class PatchAttention(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.wqkv = Projection(config.hidden_size, 3 * config.hidden_size)
        self.wo = Projection(config.hidden_size, config.hidden_size)
        self.heads = config.num_attention_heads

    def __call__(self, x: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
        def rotate(vectors: mx.array) -> mx.array:
            a, b = mx.split(vectors, 2, axis=-1)
            return mx.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)

        q, k, v = mx.split(self.wqkv(x).reshape(len(x), 3, self.heads, -1).transpose(1, 2, 0, 3), 3)
        q, k, scale = rotate(q), rotate(k), q.shape[-1] ** -0.5
        parts = [
            mx.fast.scaled_dot_product_attention(q[:, :, n : n + _QUERIES], k, v, scale=scale)
            for n in range(0, len(x), _QUERIES)
        ]
        return self.wo(mx.concatenate(parts, axis=2)[0].swapaxes(0, 1).flatten(1))


class PatchMLP(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.w1 = Projection(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.w2 = Projection(config.intermediate_size, config.hidden_size, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        gate, up = mx.split(self.w1(x), 2, axis=-1)
        return self.w2(gate * mx.sigmoid(gate) * up)


class PatchBlock(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.norm1, self.attn = Norm(config.hidden_size, _EPS), PatchAttention(config)
        self.norm2, self.mlp = Norm(config.hidden_size, _EPS), PatchMLP(config)

    def __call__(self, x: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
        x = x + self.attn(self.norm1(x), cos, sin)
        return x + self.mlp(self.norm2(x))


class Vision(nn.Module):
    def __init__(self, config: Config41) -> None:
        super().__init__()
        assert config.vision is not None
        self.config = vision = config.vision
        self.patch_embed = PatchEmbedding(vision)
        self.blocks = [PatchBlock(vision) for _ in range(vision.num_hidden_layers)]
        self.norm = Norm(vision.hidden_size, _EPS)

    def __call__(self, image: mx.array) -> mx.array:
        """`[height, width, 3]` from -1 to 1 -> a vector for each patch, `[rows, columns, ...]`."""
        grid = self.patch_embed(image)
        rows, columns, width = grid.shape
        # Half of a head's pairs turn with the patch's row, and half with its column.
        count = width // self.config.num_attention_heads // 4
        frequencies = self.config.rope_theta ** (-np.arange(count) / count)
        angles = np.indices((rows, columns)).reshape(2, -1).T[..., None] * frequencies
        cos, sin = (mx.array(f(angles).astype(np.float32)).flatten(1) for f in (np.cos, np.sin))
        x = grid.flatten(0, 1)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.norm(x).reshape(grid.shape)


class Aligner(nn.Module):
    def __init__(self, config: Config41) -> None:
        super().__init__()
        assert config.vision is not None
        self.side = config.vision.downsample_ratio
        self.w1 = Projection(config.vision.hidden_size * self.side**2, config.hidden_size)
        self.w2 = Projection(config.hidden_size, config.hidden_size)

    def __call__(self, grid: mx.array) -> mx.array:
        """The tower's grid -> a coarser one, of the language model's width."""
        padding = [(0, -length % self.side) for length in grid.shape[:2]]
        x = self.w1(_squares(mx.pad(grid, [*padding, (0, 0)]), self.side))
        wide = x.astype(mx.float32)
        return self.w2((wide * (1 + mx.erf(wide * 0.5**0.5)) / 2).astype(x.dtype))


def embed_image(model: nn.Module, pixels: np.ndarray) -> mx.array:
    """uint8 `[height, width, 3]`, in whole patches -> its span's embeddings, `[span, hidden]`."""
    image = (mx.array(pixels).astype(mx.float32) / 255 - 0.5) / 0.5
    grid = model.aligner(model.vision(image.astype(model.dtype)))
    newlines = mx.broadcast_to(model.image_newline, (len(grid), 1, grid.shape[2]))
    lines = mx.concatenate([grid, newlines], axis=1).flatten(0, 1)
    return mx.concatenate([model.image_start[None], lines, model.image_end[None]]).astype(
        grid.dtype
    )


def _squares(grid: mx.array, side: int) -> mx.array:
    """`[rows, columns, channels]` cut into squares, each flattened channel first."""
    rows, columns, channels = grid.shape
    squares = grid.reshape(rows // side, side, columns // side, side, channels)
    return squares.transpose(0, 2, 4, 1, 3).flatten(2)


def add_tower(model: nn.Module, config: Config41) -> None:
    """Give `model` the parameters that `embed_image` uses."""
    model.vision, model.aligner = Vision(config), Aligner(config)
    for name in ("image_start", "image_newline", "image_end"):
        model[name] = mx.zeros((config.hidden_size,))
