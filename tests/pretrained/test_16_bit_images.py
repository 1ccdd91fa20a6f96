"""16-bit image files keep their precision, also in a batch with 8-bit images."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from end2_lightning.pretrained.image_files import decode_images

IMAGE_SHAPE = (8, 8, 3)
#: Every value is below 257, so all of them would round to 0 or 1 in 8 bits.
GRAY_PIXELS = np.random.default_rng(0).integers(60, 200, (8, 8)).astype(np.uint16)
RGB_PIXELS = np.dstack([GRAY_PIXELS] * 3)
RGBA_PIXELS = np.dstack([RGB_PIXELS, np.full_like(GRAY_PIXELS, 65535)])
PNG_COLOR_TYPES_BY_CHANNEL_COUNT = {3: 2, 4: 6}


def read_images(paths):
    chunks = list(decode_images(paths, IMAGE_SHAPE))
    return torch.from_numpy(np.concatenate(chunks))


def encode_png_chunk(chunk_type, content):
    length = struct.pack(">I", len(content))
    checksum = struct.pack(">I", zlib.crc32(chunk_type + content))
    return length + chunk_type + content + checksum


def encode_color_png(pixels):
    """Return `pixels` [H, W, C] as a 16-bit color PNG, which Pillow cannot write."""
    height, width, channel_count = pixels.shape
    color_type = PNG_COLOR_TYPES_BY_CHANNEL_COUNT[channel_count]
    # Width, height, bit depth, color type, and the default compression, filter and interlace methods.
    header = struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0)
    scanlines = [b"\0" + row.astype(">u2").tobytes() for row in pixels]
    chunks = [
        encode_png_chunk(b"IHDR", header),
        encode_png_chunk(b"IDAT", zlib.compress(b"".join(scanlines))),
        encode_png_chunk(b"IEND", b""),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


IMAGE_WRITERS = {
    "gray.png": lambda path: Image.fromarray(GRAY_PIXELS).save(path),
    "gray.tif": lambda path: Image.fromarray(GRAY_PIXELS).save(path),
    "gray.pgm": lambda path: path.write_bytes(
        b"P5 8 8 65535\n" + GRAY_PIXELS.astype(">u2").tobytes()
    ),
    "color.png": lambda path: path.write_bytes(encode_color_png(RGB_PIXELS)),
    "opaque.png": lambda path: path.write_bytes(encode_color_png(RGBA_PIXELS)),
}


@pytest.fixture(params=IMAGE_WRITERS)
def path_16_bit(request, tmp_path):
    path = tmp_path / request.param
    IMAGE_WRITERS[request.param](path)
    return path


def test_16_bit_image_keeps_precision(path_16_bit):
    (image,) = read_images([path_16_bit])
    expected = torch.tensor(RGB_PIXELS.astype(np.float32))
    assert_close(257 * image, expected, atol=0.02, rtol=0)


def test_mixed_bit_depths_are_batch_independent(tmp_path, path_16_bit):
    path_8_bit = tmp_path / "8_bit.png"
    Image.fromarray(GRAY_PIXELS.astype(np.uint8)).save(path_8_bit)
    (expected_8_bit,) = read_images([path_8_bit])
    (expected_16_bit,) = read_images([path_16_bit])

    image_8_bit, image_16_bit = read_images([path_8_bit, path_16_bit])
    assert image_8_bit.equal(expected_8_bit.float())
    assert image_16_bit.equal(expected_16_bit)
