"""Normalize column and class names for comparison."""

import unicodedata

# The full-width form of each printable ASCII character is at this offset from it.
FULL_WIDTH_OFFSET = 0xFEE0
PRINTABLE_ASCII_CODES = range(ord("!"), ord("~") + 1)
FULL_WIDTH_TO_ASCII = {code + FULL_WIDTH_OFFSET: code for code in PRINTABLE_ASCII_CODES}


def normalize_name(name: object) -> str:
    """Return `name` with letter case, character width, spacing and Unicode composition normalized."""
    text = " ".join(str(name).split())
    if not text.isascii():
        text = compose_unicode(text).translate(FULL_WIDTH_TO_ASCII)
    return text.casefold()


def compose_unicode(text: str) -> str:
    """Return `text` in Unicode NFC. macOS stores file names decomposed."""
    return unicodedata.normalize("NFC", text)
