"""Freed blocks between live ones are returned to the system."""

import mmap
import platform
from pathlib import Path

import numpy as np
import pytest

from end2_lightning.utils.heap import BATCHES_PER_TRIM, trim_heap_periodically

# Smaller than the size from which glibc maps a block separately.
BLOCK_BYTES = 100_000
BLOCK_COUNT = 400


def get_resident_bytes():
    resident_page_count = int(Path("/proc/self/statm").read_text().split()[1])
    return resident_page_count * mmap.PAGESIZE


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_trimming_releases_fragmented_heap():
    blocks = [np.ones(BLOCK_BYTES, np.uint8) for _ in range(2 * BLOCK_COUNT)]
    del blocks[::2]
    resident_bytes = get_resident_bytes()

    for _ in range(BATCHES_PER_TRIM):
        trim_heap_periodically()

    assert get_resident_bytes() < resident_bytes - BLOCK_COUNT * BLOCK_BYTES / 2
