"""Image files decode to the same pixels, whatever their color mode, bit depth and EXIF orientation."""

import numpy as np
import torch
from PIL import ExifTags, Image
from torch.testing import assert_close

from end2_lightning.pretrained.image_files import decode_images

ROTATE_CLOCKWISE = 6  # the EXIF orientation


def test_decode_images_normalizes_mode_and_orientation(tmp_path):
    pixels = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
    image = Image.fromarray(pixels)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = ROTATE_CLOCKWISE
    image.save(tmp_path / "gray.png")
    image.convert("RGBA").save(tmp_path / "rgba.png")
    image.convert("P").save(tmp_path / "palette.gif")
    image.rotate(90).save(tmp_path / "rotated.png", exif=exif)
    Image.fromarray(pixels.astype(np.uint16) << 8).save(tmp_path / "16_bit.png")

    chunks = list(decode_images(sorted(tmp_path.iterdir()), (8, 8, 3)))

    expected = torch.tensor(pixels)[..., None].expand(5, 8, 8, 3)
    assert_close(torch.tensor(np.concatenate(chunks)), expected)
