"""Decode image files to arrays of a fixed shape, with support for EXIF orientation, transparency and 16-bit depth."""

import io
import os
import re
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from end2_lightning.utils import console
from end2_lightning.utils.errors import UserError

MODE_BY_CHANNEL_COUNT = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
#: Maps the range of uint16 to that of uint8: 65,535 / 255.
UINT16_TO_UINT8_DIVISOR = 257
#: The RGB weights of grayscale conversion in ITU-R 601, which Pillow uses too.
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
ELEMENTS_PER_BATCH = 2**22
MAX_THREAD_COUNT = 8
MAX_JPEG_PIXELS = 500_000_000
PIXELS_PER_MEGAPIXEL = 10**6
#: The transposition that makes an image upright, for each EXIF orientation.
EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
#: The formats of an `ImageBuffer`. It has no suffix, and some of Pillow's other decoders start external programs.
BUFFER_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")

# Pillow's pixel limit is a global, which `_open_large_jpeg` raises while it parses a header.
_PIXEL_LIMIT_LOCK = threading.Lock()

ResizeFunction = Callable[[Image.Image], Image.Image]


class ImageBuffer(io.BytesIO):
    """The `content` of an image file. Like a `Path`, it is formatted as its name, `source_name`."""

    def __init__(self, content: bytes, source_name: str) -> None:
        super().__init__(content)
        self._source_name = source_name

    def __repr__(self) -> str:
        return self._source_name


ImageSource = Path | ImageBuffer


def decode_images(
    paths: Sequence[Path], shape: Sequence[int], center_crop: bool = False
) -> Iterator[np.ndarray]:
    """Decode image files in a thread pool. Each image is made upright, composited on white and resized.

    Args:
        paths: The files, in output order.
        shape: The shape (H, W, C) of each result.
        center_crop: Whether to keep the aspect ratio by cropping, instead of stretching the image.

    Yields:
        Batches [n, H, W, C] from 0 to 255. A batch is uint8, or float32 if it has an image with 16-bit precision.

    Raises:
        UserError: If a file is corrupt or too large.
    """
    batch_size = max(1, ELEMENTS_PER_BATCH // int(np.prod(shape)))
    read_image = partial(decode_image, shape=shape, center_crop=center_crop)
    with (
        ThreadPoolExecutor(get_thread_count()) as pool,
        console.create_progress_bar("Reading images", len(paths)) as progress_bar,
    ):
        for start in range(0, len(paths), batch_size):
            batch_paths = paths[start : start + batch_size]
            # Pillow's warnings reach the caller: `warnings.catch_warnings` is not thread-safe.
            images = list(pool.map(read_image, batch_paths))
            yield np.stack(images)
            progress_bar.update(batch_size)


def decode_image(path: ImageSource, shape: Sequence[int], center_crop: bool = False) -> np.ndarray:
    """Return the image [H, W, C] of the file or buffer `path`. `shape` and `center_crop` are as in `decode_images`."""
    height, width, channel_count = shape
    resize_method = ImageOps.fit if center_crop else Image.Image.resize
    resize = partial(resize_method, size=(width, height))
    return _read_image(path, resize, channel_count).reshape(shape)


def get_thread_count() -> int:
    """Return the number of threads to decode with. Pillow releases the GIL while it decodes."""
    cpu_count = os.cpu_count()
    return min(cpu_count, MAX_THREAD_COUNT) if cpu_count else 1


def _read_image(path: ImageSource, resize: ResizeFunction, channel_count: int) -> np.ndarray:
    """Return the resized pixels of the file `path`, or raise `UserError`."""
    try:
        with _open_image(path) as file:
            pixels = _read_16_bit_pixels(file, path)
            if pixels is not None:
                return _convert_16_bit_pixels(pixels, resize, channel_count)
            image = _apply_exif_orientation(file)
            return _convert_8_bit_image(image, resize, channel_count)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the exceptions of Pillow's decoders have no common base class
        raise UserError(
            f"{path} cannot be read as an image ({error}). Save it as JPEG or PNG, or remove it.",
            code="unreadable_file",
        ) from error


def _open_image(path: ImageSource) -> ImageFile.ImageFile:
    """Open `path`. A JPEG above Pillow's pixel limit is decoded at 1/8 scale, which needs little memory."""
    formats = BUFFER_FORMATS if isinstance(path, ImageBuffer) else None
    with _PIXEL_LIMIT_LOCK:
        with suppress(Image.DecompressionBombError):
            return Image.open(path, formats=formats)
        with suppress(Image.DecompressionBombError, UnidentifiedImageError):
            return _open_large_jpeg(path)

        # Pillow raises at twice its limit.
        max_pixels = 2 * Image.MAX_IMAGE_PIXELS if Image.MAX_IMAGE_PIXELS else 0
        raise UserError(
            f"{path} is over the limit of {MAX_JPEG_PIXELS // PIXELS_PER_MEGAPIXEL} megapixels for JPEG, "
            f"and {max_pixels // PIXELS_PER_MEGAPIXEL} for other formats. Scale it down.",
            code="limit_exceeded",
        )


def _open_large_jpeg(path: ImageSource) -> ImageFile.ImageFile:
    """Open a JPEG of at most `MAX_JPEG_PIXELS`, at its smallest scale. The caller holds `_PIXEL_LIMIT_LOCK`."""
    default_limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS // 2  # Pillow raises at twice its limit
    try:
        file = Image.open(path, formats=["JPEG"])
    finally:
        Image.MAX_IMAGE_PIXELS = default_limit
    file.draft(None, (1, 1))
    return file


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Return `image` upright. `ImageOps.exif_transpose` is not used, as it fails on any malformed tag."""
    # Loading a TIFF applies its orientation and removes the tag.
    image.load()
    try:
        orientation = int(image.getexif()[ExifTags.Base.Orientation])
        return image.transpose(EXIF_TRANSPOSITIONS[orientation])
    except (LookupError, SyntaxError, TypeError, ValueError, struct.error):
        return image


def _read_16_bit_pixels(file: ImageFile.ImageFile, path: ImageSource) -> np.ndarray | None:
    """Return the upright float32 pixels [H, W, 1, 3 or 4] of a 16-bit `file`, or None if it has 8 bits."""
    is_16_bit_ppm = file.mode == "I" and file.format == "PPM"
    if file.mode.startswith("I;") or is_16_bit_ppm:
        return _to_upright_array(file)[..., None]
    if file.mode in ("I", "F"):
        raise ValueError(
            "its signed or 32-bit pixels have no known range; save it with 8 or 16 bits"
        )

    swapped_tiles = [tile._replace(args=_swap_byte_order(tile.args)) for tile in file.tile]
    if swapped_tiles == file.tile:
        return None

    # Pillow keeps only the high byte of 16-bit color. With the byte order swapped, it returns the low byte.
    with Image.open(path) as swapped_file:
        swapped_file.tile = swapped_tiles
        high_bytes = _to_upright_array(file)
        low_bytes = _to_upright_array(swapped_file)
    return 256 * high_bytes + low_bytes


def _to_upright_array(image: Image.Image) -> np.ndarray:
    return np.asarray(_apply_exif_orientation(image), np.float32)


def _swap_byte_order(decoder_arguments: Any) -> Any:
    """Swap the byte order of a 16-bit color raw mode, which is `decoder_arguments` or its first element."""
    if isinstance(decoder_arguments, tuple) and decoder_arguments:
        raw_mode, *other_arguments = decoder_arguments
        return (_swap_byte_order(raw_mode), *other_arguments)
    if not isinstance(decoder_arguments, str):
        return decoder_arguments

    match = re.fullmatch("(RGBA?;16)([BLN])", decoder_arguments)
    if match is None:
        return decoder_arguments
    layout, byte_order = match.groups()
    if byte_order == "N":  # native
        byte_order = "B" if sys.byteorder == "big" else "L"
    swapped_order = "L" if byte_order == "B" else "B"
    return layout + swapped_order


def _convert_8_bit_image(
    image: Image.Image, resize: ResizeFunction, channel_count: int
) -> np.ndarray:
    """Composite `image` on white, convert it to `channel_count` channels, and `resize` it."""
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    image = image.convert(MODE_BY_CHANNEL_COUNT[channel_count])
    return np.asarray(resize(image))


def _convert_16_bit_pixels(
    pixels: np.ndarray, resize: ResizeFunction, channel_count: int
) -> np.ndarray:
    """Convert `pixels` [H, W, 1, 3 or 4] from 0 to 65,535. The result is uint8 unless they need more than 8 bits."""
    high_bytes, low_bytes = np.divmod(pixels, 256)
    # An 8-bit image that was saved with 16 bits has low bytes that are zero, or that equal the high bytes.
    needs_16_bits = low_bytes.any() and (low_bytes != high_bytes).any()
    if needs_16_bits:
        return _convert_float_pixels(pixels / UINT16_TO_UINT8_DIVISOR, resize, channel_count)

    uint8_pixels = high_bytes.astype(np.uint8)
    if uint8_pixels.shape[2] == 1:
        uint8_pixels = uint8_pixels[..., 0]
    return _convert_8_bit_image(Image.fromarray(uint8_pixels), resize, channel_count)


def _convert_float_pixels(
    pixels: np.ndarray, resize: ResizeFunction, channel_count: int
) -> np.ndarray:
    """Apply the steps of `_convert_8_bit_image` to float `pixels` [H, W, 1, 3 or 4] from 0 to 255."""
    if pixels.shape[2] == 4:
        opacity = pixels[..., 3:] / 255
        pixels = 255 - (255 - pixels[..., :3]) * opacity
    if pixels.shape[2] == 3 and channel_count < 3:
        luma = pixels @ np.array(LUMA_WEIGHTS, np.float32)
        pixels = luma[..., None]

    # Pillow resizes float images only with one channel.
    channels = []
    for channel in np.moveaxis(pixels, 2, 0):
        resized = resize(Image.fromarray(channel))
        channels.append(np.asarray(resized))

    if len(channels) == 1 and channel_count >= 3:
        channels *= 3
    if len(channels) < channel_count:
        opaque_alpha = np.full_like(channels[0], 255)
        channels.append(opaque_alpha)
    return np.stack(channels, -1).clip(0, 255)
