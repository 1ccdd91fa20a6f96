"""Split long token sequences into windows that a backbone embeds separately, and pool those embeddings."""

from dataclasses import dataclass

import torch
from torch import Tensor

from end2_lightning.pretrained.text_reader import MAX_WINDOWS

#: Mean embeddings vary less between texts than the embeddings of endings do, so they are scaled by this factor.
MEAN_EMBEDDING_SCALE = 2


@dataclass(frozen=True)
class TokenWindows:
    """Splits each text into at most `MAX_WINDOWS` windows, evenly spaced from its start to its end.

    Tokens are skipped only if that many windows cannot cover the text. Both methods can be traced by `torch.export`.

    >>> tokens = torch.tensor([[1, 11, 12, 13, 14, 2], [1, 21, 2, 0, 0, 0]])
    >>> splitter = TokenWindows(size=4, prefix_length=1, suffix_length=1)
    >>> windows, mask, is_used = splitter.split_tokens(tokens, tokens > 0)
    >>> (windows * mask).tolist(), is_used.sum(1).tolist()
    ([[1, 11, 12, 2], [1, 13, 14, 2], [1, 21, 2, 0]], [2, 1])

    Attributes:
        size: The maximum number of tokens in a window.
        prefix_length: The number of special tokens at the start of a text, which every window repeats.
        suffix_length: The number of special tokens at the end of a text, which every window repeats.
        ending_length: If it is not 0, an extra window holds this many tokens from the end of the text.
    """

    size: int
    prefix_length: int
    suffix_length: int
    ending_length: int = 0

    def split_tokens(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split a batch of texts into W windows.

        Args:
            tokens: Right-padded token IDs [B, T].
            mask: Their attention mask [B, T].

        Returns:
            The windows' token IDs [W, L], their attention mask [W, L], and a mask [B, S] of the slots that hold a
            window. A text has `MAX_WINDOWS` slots, and one more for its ending.
        """
        lengths = mask.sum(1, keepdim=True)
        is_used, slot_offsets, slot_sizes = self._plan_slots(lengths)

        text_indices, slot_indices = is_used.nonzero().unbind(1)
        # `torch.export` cannot infer this bound.
        torch._check(text_indices.shape[0] >= 1)
        window_sizes = slot_sizes[text_indices, slot_indices, None]
        window_offsets = slot_offsets[text_indices, slot_indices, None]
        text_lengths = lengths[text_indices]

        # The prefix is read from the text's start, the suffix from its end, and the rest at the window's offset.
        max_window_size = torch.sym_min(tokens.shape[1], self.size)
        positions = torch.arange(max_window_size, device=tokens.device)
        is_before_suffix = positions < window_sizes - self.suffix_length
        shifts = torch.where(is_before_suffix, window_offsets, text_lengths - window_sizes)
        is_after_prefix = positions >= self.prefix_length
        source_positions = torch.minimum(positions + shifts * is_after_prefix, text_lengths - 1)

        window_tokens = tokens[text_indices[:, None], source_positions]
        window_mask = (positions < window_sizes).long()
        return window_tokens, window_mask, is_used

    def _plan_slots(self, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return whether each slot [B, S] is used, its token offset and its size, for texts of `lengths` [B, 1]."""
        slot_indices = torch.arange(MAX_WINDOWS, device=lengths.device)
        excess_lengths = (lengths - self.size).clamp(min=0)
        content_size = max(self.size - self.prefix_length - self.suffix_length, 1)
        extra_window_counts = (excess_lengths + content_size - 1) // content_size
        last_slots = extra_window_counts.clamp(max=MAX_WINDOWS - 1)

        is_used = slot_indices <= last_slots
        offsets = slot_indices * excess_lengths // last_slots.clamp(min=1)
        sizes = (lengths - excess_lengths).expand(-1, MAX_WINDOWS)
        if self.ending_length:
            ending_sizes = lengths.clamp(max=min(self.ending_length, self.size))
            is_used = torch.cat([is_used, lengths > 0], 1)
            offsets = torch.cat([offsets, lengths - ending_sizes], 1)
            sizes = torch.cat([sizes, ending_sizes], 1)
        return is_used, offsets, sizes

    def pool_embeddings(self, embeddings: Tensor, is_used: Tensor) -> Tensor:
        """Average the window embeddings of each text.

        Args:
            embeddings: One embedding [W, E] for each window of `split_tokens`.
            is_used: The slot mask [B, S] of `split_tokens`.

        Returns:
            The means [B, E]. With `ending_length`, the scaled mean and then the ending's embedding, [B, 2 * E].
        """
        window_counts = is_used.long().flatten().cumsum(0)
        window_indices = window_counts.view_as(is_used) - 1
        slot_embeddings = embeddings[window_indices] * is_used.unsqueeze(-1)

        total = slot_embeddings[:, :MAX_WINDOWS].sum(1)
        mean = total / is_used[:, :MAX_WINDOWS].sum(1, keepdim=True)
        if not self.ending_length:
            return mean

        ending_embeddings = slot_embeddings[:, -1]
        return torch.cat([MEAN_EMBEDDING_SCALE * mean, ending_embeddings], 1)
