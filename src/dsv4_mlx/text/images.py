"""Turns a picture into the pixels that V4.1's vision tower reads, and counts their tokens."""

from __future__ import annotations

import io
import math
import os
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..config.v41 import VisionConfig
from ..errors import Error

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 128_000_000
"""Room for a 108-megapixel photograph, which takes 0.4 GB once it is decoded."""
# Not every format that Pillow knows: for some, such as EPS, it would start another program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

_GREY = (127, 127, 127)
_MARKERS = 2
"""The start and end tokens around an image's span of tokens."""


class Picture(NamedTuple):
    pixels: np.ndarray
    """uint8 `[height, width, 3]`, in whole patches."""
    span: int
    """How many tokens it takes."""


def read_image(source: Any, config: VisionConfig, label: str = "The image") -> Picture:
    """`source` is a file's path or bytes, or a PIL image. Errors call the last two `label`."""
    image = decode_image(source, label)
    from PIL import ImageOps

    size = canvas_size(*image.size, config)
    if config.max_wh_ratio and image.width >= config.max_wh_ratio * image.height:
        image = image.resize(size)
    else:
        if (scale := min(size[0] / image.width, size[1] / image.height)) * min(image.size) < 1:
            # A sliver, whose short side Pillow would round to nothing.
            image = image.resize([max(1, round(side * scale)) for side in image.size])
        image = ImageOps.pad(image, size, color=_GREY)
    return Picture(np.asarray(image), span_of(*size, config))


def span_of(width: int, height: int, config: VisionConfig) -> int:
    """An image's token count: one per cell of merged patches, one per row's end, two markers."""
    cell = config.patch_size * config.downsample_ratio
    return math.ceil(height / cell) * (math.ceil(width / cell) + 1) + _MARKERS


def canvas_size(width: float, height: float, config: VisionConfig) -> tuple[int, int]:
    """The width and height, in whole patches, onto which a picture of this size is fitted."""
    patch, cell = config.patch_size, config.patch_size * config.downsample_ratio
    if config.max_wh_ratio:
        width = min(width, height * config.max_wh_ratio)
    if width * height < config.min_pixels:
        growth = (config.min_pixels / (width * height)) ** 0.5
        width, height = (max(1, int(side * growth)) for side in (width, height))
    size = patch * math.ceil(width / patch), patch * math.ceil(height / patch)
    if span_of(*size, config) <= config.max_image_tokens:
        return size
    # Solve for the grid of this aspect ratio that uses every token: rows * (columns + 1) = room.
    room, slope = config.max_image_tokens - _MARKERS, height / width
    columns = math.sqrt(room / slope + 0.25) - 0.5
    if columns < 1:
        return cell, cell * (room // 2)
    if columns * slope < 1:
        return cell * (room - 1), cell
    scale = min(int(columns) * cell / width, int(columns * slope) * cell / height)
    across, down = (max(1, int(side * scale / patch)) for side in (width, height))
    return patch * across, patch * down


def decode_image(source: Any, label: str = "The image") -> Image:
    """The image in RGB, with its EXIF rotation applied. Of an animation, the first frame."""
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError:
        raise Error("Images need Pillow. Run: pip install 'dsv4-mlx[vision]'") from None

    if isinstance(source, str | os.PathLike):
        label = source = os.path.expanduser(source)
        if not os.path.isfile(source):
            raise Error(f"{label:.200} is not a file. Give the path of an image on this machine.")
    elif isinstance(source, bytes | bytearray | memoryview):
        source = io.BytesIO(source)
    elif not isinstance(source, Image.Image):
        raise Error(
            f"{label} is of type {type(source).__name__}. Give a path, bytes or a PIL image."
        )
    too_large = Error(f"{label} has more than {MAX_PIXELS:,} pixels. Scale it down first.")
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"):
            image = source if isinstance(source, Image.Image) else Image.open(source, "r", formats)
            try:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                if not image.width * image.height:
                    raise Error(f"{label} has no pixels. Check how it was made.")
                return _in_rgb(ImageOps.exif_transpose(image))
            finally:
                if image is not source:
                    image.close()
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise Error(
            f"{label} is damaged, or is not one of {', '.join(formats)}. Save it as PNG or JPEG."
        ) from None
    except PermissionError:
        raise Error(f"Cannot read {label}. Check its permissions.") from None
    except Error:
        raise
    # Pillow's decoders raise errors of many kinds.
    except Exception as error:
        raise Error(f"{label} is damaged: {error}. Save or download it again.") from None


def _in_rgb(image: Image) -> Image:
    from PIL import Image

    if image.mode.startswith("I;16"):
        # Pillow would clip these at 255, which leaves nearly every pixel white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        # On white, as viewers show it: the colours under a transparent pixel are arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
