"""Derive independent, reproducible random streams from one seed."""

import zlib

import numpy as np
import torch


def derive_seed(seed: int, purpose: str, index: int = 0) -> int:
    """Return the 32-bit seed of an independent random stream.

    Args:
        seed: The configured seed.
        purpose: The name of the stream, such as `"holdout"`. It is hashed, so renaming it changes the results.
        index: Distinguishes streams of the same purpose, such as those of ensemble members.
    """
    purpose_hash = zlib.crc32(purpose.encode())
    sequence = np.random.SeedSequence([seed, purpose_hash, index])
    return int(sequence.generate_state(1)[0])


def create_generator(seed: int, purpose: str, index: int = 0) -> torch.Generator:
    """Return a CPU generator that is seeded with `derive_seed(seed, purpose, index)`."""
    return torch.Generator().manual_seed(derive_seed(seed, purpose, index))
