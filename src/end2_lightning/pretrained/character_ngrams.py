"""Character n-gram features that are computed from token IDs, so that an exported model needs no further input."""

import json

import torch
from torch import Tensor, nn
from torch.nn import functional

MIN_NGRAM_LENGTH = 2
MAX_NGRAM_LENGTH = 5
#: The multiplier of each position of an n-gram in its hash. They are arbitrary, and saved models depend on them.
HASH_MULTIPLIERS = (1_299_709, 15_485_863, 32_452_843, 49_979_687, 86_028_121)
#: A prime, so that the hashes are spread evenly.
BUCKET_COUNT = 8191
#: The L2 norm of a text's bucket indicators, which is close to that of its other features.
INDICATOR_NORM = 10.0

#: A token's spelling is truncated to this many character codes, and padded with `PADDING_CODE`.
MAX_SPELLING_LENGTH = 16
PADDING_CODE = 0
SPACE_CODE = 1
#: The number of codes for all other characters, which follow `SPACE_CODE`. It is a prime.
CHARACTER_CODE_COUNT = 251
#: The characters with which SentencePiece and byte-level BPE start a word.
WORD_START_MARKERS = ("▁", "Ġ")
#: The prefix with which WordPiece continues a word.
CONTINUATION_PREFIX = "##"


def compute_spellings(tokenizer_json: str, vocabulary_size: int) -> Tensor:
    """Spell each token of a tokenizer in lowercase, with a space at the start of a word.

    Args:
        tokenizer_json: The content of tokenizer.json. The result depends on no training text.
        vocabulary_size: The number of token IDs, V.

    Returns:
        The character codes [V, MAX_SPELLING_LENGTH], in uint8. A special token is a single space.
    """
    from tokenizers import Tokenizer

    vocabulary = Tokenizer.from_str(tokenizer_json).get_vocab()
    added_tokens = json.loads(tokenizer_json)["added_tokens"]
    special_ids = {token["id"] for token in added_tokens if token["special"]}
    marks_word_starts = any(token.startswith(WORD_START_MARKERS) for token in vocabulary)

    spellings = [" "] * vocabulary_size
    for token, token_id in vocabulary.items():
        if token_id not in special_ids:
            spellings[token_id] = _spell_token(token, marks_word_starts)
    codes = [_encode_spelling(spelling) for spelling in spellings]
    return torch.tensor(codes, dtype=torch.uint8)


def _spell_token(token: str, marks_word_starts: bool) -> str:
    """Return the characters of `token`. Unless its vocabulary `marks_word_starts`, it marks continuations."""
    if token.startswith(WORD_START_MARKERS):
        return f" {token[1:]}".lower()
    if marks_word_starts:
        return token.lower()
    if token.startswith(CONTINUATION_PREFIX) and token != CONTINUATION_PREFIX:
        return token.removeprefix(CONTINUATION_PREFIX).lower()
    return f" {token}".lower()


def _encode_spelling(spelling: str) -> list[int]:
    codes = [PADDING_CODE] * MAX_SPELLING_LENGTH
    for position, character in enumerate(spelling[:MAX_SPELLING_LENGTH]):
        code = SPACE_CODE + 1 + ord(character) % CHARACTER_CODE_COUNT
        codes[position] = SPACE_CODE if character == " " else code
    return codes


class CharacterNgramEncoder(nn.Module):
    """Maps tokens [W, L] to a linear projection [W, feature_count] of the hashed 2- to 5-grams of their words.

    A tokenizer splits a misspelled word into unrelated tokens, but most of its n-grams are unchanged. `torch.export`
    can trace this module.

    Args:
        vocabulary_size: The number of token IDs.
        feature_count: The number of outputs.

    Attributes:
        spellings: The owner fills it with the result of `compute_spellings`.
    """

    spellings: Tensor

    def __init__(self, vocabulary_size: int, feature_count: int) -> None:
        super().__init__()
        spellings = torch.full(
            (vocabulary_size, MAX_SPELLING_LENGTH), SPACE_CODE, dtype=torch.uint8
        )
        self.register_buffer("spellings", spellings)
        self.projection = nn.Linear(BUCKET_COUNT, feature_count, bias=False)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Encode the windows `tokens` [W, L], whose attention mask is `mask` [W, L]."""
        indicators = self.compute_indicators(tokens, mask)
        norms = indicators.sum(1, keepdim=True).sqrt()
        return self.projection(indicators) * (INDICATOR_NORM / norms)

    def compute_indicators(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Return [W, BUCKET_COUNT], with 1 in the bucket of each n-gram of `tokens` [W, L] under `mask`, and else 0."""
        token_codes = functional.embedding(tokens, self.spellings).long() * mask[..., None]
        window_codes = token_codes.flatten(1)
        window_indices, positions = window_codes.nonzero().unbind(1)
        # `torch.export` cannot infer these bounds.
        torch._check(window_indices.shape[0] >= 1)
        torch._check(window_indices.shape[0] < 2**31)
        codes = window_codes[window_indices, positions]  # [Q], the characters of all windows

        # Each character starts an n-gram of the maximum length. Beyond the end of its window, that has spaces.
        starts = torch.arange(codes.shape[0], device=codes.device)
        offsets = torch.arange(MAX_NGRAM_LENGTH, device=codes.device)
        indices = starts[:, None] + offsets
        padding = (0, MAX_NGRAM_LENGTH)
        following_windows = functional.pad(window_indices, padding, value=-1)[indices]
        following_codes = functional.pad(codes, padding)[indices]
        is_same_window = following_windows == window_indices[:, None]
        ngrams = torch.where(is_same_window, following_codes, SPACE_CODE)

        # Column j hashes the first j + 2 characters. An n-gram with an interior space goes to bucket 0.
        prefix_hashes = (ngrams * ngrams.new_tensor(HASH_MULTIPLIERS)).cumsum(1)
        hashes = prefix_hashes[:, MIN_NGRAM_LENGTH - 1 :]
        is_interior_space = (ngrams[:, 1:-1] == SPACE_CODE).long()
        interior_space_counts = functional.pad(is_interior_space, (1, 0)).cumsum(1)
        buckets = torch.where(interior_space_counts == 0, hashes % BUCKET_COUNT, 0)

        indicators = self.projection.weight.new_zeros(tokens.shape[0], BUCKET_COUNT)
        ones = torch.ones_like(buckets, dtype=indicators.dtype)
        return indicators.index_put((window_indices[:, None], buckets), ones)
