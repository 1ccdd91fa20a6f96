"""Keep the resident memory of a long pass over streamed batches constant.

A pass keeps a small result of each batch. glibc's malloc allocates those between the batch's large temporaries, whose
freed blocks it then cannot reuse, so the heap would grow by more than the size of the decoded inputs.
"""

import ctypes
import itertools
import platform
from functools import cache

#: Returning the pages after every batch would make each batch fault its memory in again.
BATCHES_PER_TRIM = 32

_batch_numbers = itertools.count(1)


def trim_heap_periodically() -> None:
    """Return the heap's free pages to the system on every `BATCHES_PER_TRIM`-th call. Call it once for each batch."""
    if next(_batch_numbers) % BATCHES_PER_TRIM == 0 and _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _has_glibc() -> bool:
    libc_name, _ = platform.libc_ver()
    return libc_name == "glibc"
