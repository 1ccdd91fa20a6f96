"""Compare class names that may differ in type, letter case or spacing."""

from end2_lightning.utils.text_normalization import normalize_name


def format_label(label: object) -> str:
    """Return `label` as text, so that the directory name `7` and the numbers 7 and 7.0 are one class."""
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    return str(label)


def normalize_label(label: object) -> str:
    """Return `format_label(label)` with letter case and spacing normalized."""
    return normalize_name(format_label(label))
