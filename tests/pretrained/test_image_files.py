"""Listing and decoding image files, and detecting split directories."""

import struct
import warnings

import pytest
from helpers import raises_user_error
from PIL import Image

from end2_lightning.config import ImageDataConfig
from end2_lightning.ingestion.image_ingestor import open_image_directory, set_default_test_directory
from end2_lightning.ingestion.labeled_files import read_raw_dataset
from end2_lightning.pretrained.image_directories import list_image_paths
from end2_lightning.pretrained.image_files import decode_images
from end2_lightning.tasks.base import get_task_class

# An EXIF tag is its ID, its type, its count and its value. This one requests a clockwise rotation by 90°.
ORIENTATION_TAG = (0x0112, 3, 1, b"\6")


def decode_image(path, center_crop=False):
    (batch,) = decode_images([path], (16, 16, 3), center_crop)
    return batch[0]


def create_image_with_dark_left_edge(width, height):
    image = Image.new("RGB", (width, height), "white")
    image.paste("black", (0, 0, width // 10, height))
    return image


def assert_left_edge_is_dark(path):
    left_column = decode_image(path)[:, 0]
    assert left_column.max() < 30


def encode_exif(*tags):
    header = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags))
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return header + entries + bytes(4)


@pytest.mark.parametrize(("width", "height"), [(160, 120), (160, 90)])
@pytest.mark.parametrize("file_name", ["photo.jpg", "photo.avif", "photo.AVIF"])
def test_decode_keeps_edges_unless_center_cropping(tmp_path, width, height, file_name):
    create_image_with_dark_left_edge(width, height).save(tmp_path / file_name)

    (path,) = list_image_paths(tmp_path)

    assert_left_edge_is_dark(path)
    assert decode_image(path, center_crop=True).min() > 220


def test_list_image_paths_detects_images_by_header_or_suffix(tmp_path):
    create_image_with_dark_left_edge(20, 20).save(tmp_path / "scan", "JPEG")
    (tmp_path / "phone.heic").write_bytes(bytes(40))

    paths = list_image_paths(tmp_path)

    assert [path.name for path in paths] == ["phone.heic", "scan"]


def test_decode_names_unreadable_file(tmp_path):
    path = tmp_path / "phone.heic"
    path.write_bytes(bytes(40))

    with raises_user_error("unreadable_file", match=r"phone\.heic"):
        decode_image(path)


def test_pixel_limit_applies_only_to_formats_other_than_jpeg(tmp_path, monkeypatch):
    image = create_image_with_dark_left_edge(1920, 1080)
    image.save(tmp_path / "huge.jpg")
    image.save(tmp_path / "huge.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500_000)

    assert_left_edge_is_dark(tmp_path / "huge.jpg")
    with raises_user_error(
        "limit_exceeded", match=r"huge\.png .* 500 megapixels for JPEG, and 1 for"
    ):
        decode_image(tmp_path / "huge.png")


@pytest.mark.parametrize(
    "malformed_tag",
    [
        (0x011A, 2, 3, b"72"),
        (0x0131, 3, 1, b"\5"),
        (0x8769, 4, 1, b"\xff\xff"),
        (0x013B, 2, 900, b"\xff"),
    ],
)
def test_decode_applies_orientation_despite_malformed_tag(tmp_path, malformed_tag):
    path = tmp_path / "rotated.jpg"
    image = create_image_with_dark_left_edge(160, 120)
    rotated_image = image.transpose(Image.Transpose.ROTATE_90)
    rotated_image.save(path, exif=encode_exif(ORIENTATION_TAG, malformed_tag))

    assert_left_edge_is_dark(path)


def test_decode_ignores_truncated_exif(tmp_path):
    path = tmp_path / "truncated.png"
    create_image_with_dark_left_edge(160, 120).save(path, exif=b"Exif\0\0II*\0\x08")

    assert_left_edge_is_dark(path)


def test_decode_leaves_warning_filters_unchanged(tmp_path, monkeypatch):
    path = tmp_path / "a.png"
    Image.new("RGB", (4, 4)).save(path)
    expected_filters = list(warnings.filters)
    observed_filters = []
    open_image = Image.open

    def record_filters(image_path, formats):
        observed_filters.append(list(warnings.filters))
        return open_image(image_path, formats=formats)

    monkeypatch.setattr(Image, "open", record_filters)
    decode_image(path)

    assert observed_filters == [expected_filters]


@pytest.mark.parametrize(
    ("directories", "train_labels", "test_labels"),
    [
        ("Training/cat Training/dog Testing/cat", "cat dog", "cat"),
        (
            "seg_train/seg_train/cat seg_train/seg_train/dog seg_test/seg_test/dog seg_pred",
            "cat dog",
            "dog",
        ),
        ("train/cat train/dog valid/dog", "cat dog", "dog"),
        ("train/cat train/dog val/dog test/cat", "cat dog dog", "cat"),
        ("train/cat train/dog test", "cat dog", None),
        ("bus car train", "bus car train", None),
    ],
)
def test_classes_are_read_below_split_directories(tmp_path, directories, train_labels, test_labels):
    for relative_path in directories.split():
        directory = tmp_path / relative_path
        directory.mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(directory / "0.png")
    task = get_task_class("classification")()

    config = set_default_test_directory(ImageDataConfig(path=str(tmp_path)))
    input_kind, train_dataset = open_image_directory(tmp_path, config, task)
    test_dataset = read_raw_dataset(input_kind.reader, tmp_path, task, None)

    assert train_dataset.labels.tolist() == train_labels.split()
    if test_labels is None:
        assert config.test is None
        assert test_dataset.labels.tolist() == train_labels.split()
    else:
        assert config.test == str(tmp_path)
        assert test_dataset.labels.tolist() == test_labels.split()
