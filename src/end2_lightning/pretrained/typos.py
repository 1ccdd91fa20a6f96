"""`augmentation.typos`: misspell random words of the training texts, differently in each epoch."""

import random
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from end2_lightning.pretrained.text_reader import create_text_batch
from end2_lightning.utils.devices import move_to_device
from end2_lightning.utils.named_inputs import Named
from end2_lightning.utils.seeds import create_generator

#: A run of at least four letters, in any script. A typo in a shorter word or in a number often changes its meaning.
WORD_PATTERN = re.compile(r"[^\W\d_]{4,}")
MAX_SEED = 2**62


def misspell_word(word: str, letter: str, rng: random.Random) -> str:
    """Delete a letter of `word`, swap two, or insert or substitute `letter`. `rng` draws the edit and its position."""
    index = rng.randrange(1, len(word))
    prefix = word[:index]
    suffix = word[index + 1 :]
    deletion = prefix + suffix
    transposition = prefix[:-1] + word[index] + prefix[-1] + suffix
    insertion = prefix + letter + word[index:]
    substitution = prefix + letter + suffix
    return rng.choice([deletion, transposition, insertion, substitution])


def misspell_text(text: str, probability: float, seed: int) -> str:
    """Misspell each match of `WORD_PATTERN` in `text` with `probability`. All random draws depend only on `seed`.

    A new letter is drawn from the text's own words, so it has the right script.
    """
    rng = random.Random(seed)
    letters = "".join(WORD_PATTERN.findall(text))

    def replace_word(match: re.Match[str]) -> str:
        if rng.random() >= probability:
            return match[0]
        return misspell_word(match[0], rng.choice(letters), rng)

    return WORD_PATTERN.sub(replace_word, text)


@dataclass(frozen=True)
class TypoAugmentation:
    """The `Augmentation` of texts. A view's parameters [N, 1] are a seed for each text.

    Attributes:
        probability: The probability that a word gets a typo.
        view_count: The number of views of each text for which teacher outputs are computed.
    """

    probability: float
    view_count: int

    def draw_params(self, row_count: int, view_index: int, seed: int) -> Tensor:
        """Return the seeds [row_count, 1] of view `view_index`, which depend only on that index and `seed`."""
        generator = create_generator(seed, "typos", view_index)
        return torch.randint(MAX_SEED, (row_count, 1), generator=generator)

    def upload_params(self, augmentation_params: Tensor, device: torch.device) -> Tensor:
        """Move `augmentation_params` to `device`, where a loader indexes them."""
        return move_to_device(augmentation_params, device)

    def apply_params(self, raw: Named, augmentation_params: Tensor) -> Named:
        """Misspell each of the B texts of `raw` with its seed in `augmentation_params` [B, 1]."""
        seeds = augmentation_params.flatten().tolist()
        texts = []
        for text, seed in zip(raw["text"], seeds, strict=True):
            texts.append(misspell_text(text, self.probability, seed))
        return create_text_batch(texts)
