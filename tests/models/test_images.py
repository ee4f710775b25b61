"""Pictures as people save them, and the canvas that each is fitted onto."""

import io
import struct
import sys
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import dsv4_mlx
from dsv4_mlx.config.presets import V41
from dsv4_mlx.text.images import canvas_size, read_image, span_of

REAL = V41.vision
SMALL = replace(REAL, min_pixels=28 * 28, max_image_tokens=64)
PIXELS = np.random.RandomState(0).randint(0, 256, (42, 70, 3), np.uint8)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def test_a_path_its_bytes_and_a_pil_image_are_alike(tmp_path):
    image, path = Image.fromarray(PIXELS), tmp_path / "un café.jpg"
    path.write_bytes(saved(image))
    for source in (path, str(path), path.read_bytes(), image):
        pixels, span = read_image(source, SMALL)
        assert np.array_equal(pixels, PIXELS) and span == 1 * (2 + 1) + 2
    assert image.getpixel((0, 0)) == tuple(PIXELS[0, 0])


@pytest.mark.parametrize(
    ("size", "canvas", "span"),
    [
        ((1, 1), (546, 546), 184),
        ((640, 480), (644, 490), 206),
        ((4000, 3000), (1512, 1134), 1001),
        ((100_000, 20), (42882, 42), 1024),
        ((20, 100_000), (42, 21462), 1024),
    ],
)
def test_canvases_at_real_size(size, canvas, span):
    assert canvas_size(*size, REAL) == canvas and span_of(*canvas, REAL) == span


def test_every_canvas_is_whole_patches_within_the_budget():
    for width, height in np.exp(np.random.RandomState(0).uniform(0, 14, (3000, 2))).astype(int):
        canvas = canvas_size(int(width), int(height), REAL)
        assert all(side > 0 and side % 14 == 0 for side in canvas)
        assert span_of(*canvas, REAL) <= 1024


def test_the_margin_is_grey_unless_the_picture_is_squeezed():
    red = Image.new("RGB", (70, 30), "red")
    pixels = read_image(red, SMALL).pixels
    assert (pixels[6:36] == (255, 0, 0)).all() and (pixels[:6] == 127).all()
    pixels = read_image(red, replace(SMALL, max_wh_ratio=1)).pixels
    assert pixels.shape == (42, 42, 3) and (pixels == (255, 0, 0)).all()


@pytest.mark.parametrize("size", [(60_000, 1), (1, 60_000)])
def test_a_sliver_survives(size):
    assert (read_image(Image.new("L", size), SMALL).pixels == 0).any()


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_greyscale(scale):
    grey = PIXELS[..., :1]
    data = saved(Image.fromarray(grey[..., 0] * scale))
    assert np.array_equal(read_image(data, SMALL).pixels, grey.repeat(3, axis=2))


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF")])
def test_black_on_transparent_is_black_on_white(mode, format):
    layers = np.zeros((42, 70, 4), np.uint8)
    layers[:, :30, 3] = 255
    pixels = read_image(saved(Image.fromarray(layers).convert(mode), format), SMALL).pixels
    assert (pixels[:, :30] == 0).all() and (pixels[:, 30:] == 255).all()


@pytest.mark.parametrize(
    ("mode", "format"), [("CMYK", "JPEG"), ("P", "GIF"), ("RGB", "WEBP"), ("RGB", "TIFF")]
)
def test_other_modes_and_formats(mode, format):
    data = saved(Image.new("RGB", (70, 42), (204, 51, 0)).convert(mode), format)
    assert np.allclose(read_image(data, SMALL).pixels, (204, 51, 0), atol=4)


def test_a_photograph_is_turned_upright():
    upright, exif = np.zeros((42, 70, 3), np.uint8), Image.Exif()
    upright[:16, :32], exif[0x0112] = 255, 6
    data = saved(Image.fromarray(np.rot90(upright)), "JPEG", exif=exif, quality=100)
    assert np.allclose(read_image(data, SMALL).pixels, upright.astype(int), atol=4)


def claiming(side):
    """A PNG whose header gives this size."""
    data = saved(Image.fromarray(PIXELS))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


BAD = {
    "empty": (b"", "damaged, or is not one of PNG"),
    "svg": (b"<svg/>", "Save it as PNG or JPEG"),
    "postscript": (saved(Image.new("L", (4, 4)), "EPS"), "is not one of"),
    "half a png": (saved(Image.fromarray(PIXELS))[:4000], "damaged.*truncated"),
    "half a jpeg": (saved(Image.fromarray(PIXELS), "JPEG")[:1200], "damaged.*truncated"),
    "large": (claiming(12_000), "more than 128,000,000 pixels"),
    "huge": (claiming(100_000), "more than 128,000,000 pixels"),
    "no pixels": (Image.new("RGB", (0, 3)), "no pixels"),
    "missing": ("nowhere.png", "nowhere.png is not a file"),
    "array": (PIXELS, "type ndarray"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_images_are_refused(name):
    with pytest.raises(dsv4_mlx.Error, match=BAD[name][1]):
        read_image(BAD[name][0], SMALL)


def test_without_pillow_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(dsv4_mlx.Error, match=r"dsv4-mlx\[vision\]"):
        read_image(b"", SMALL)
