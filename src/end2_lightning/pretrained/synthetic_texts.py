"""Generate synthetic auxiliary texts by recombining the words of the training texts.

Each transform takes `sample_text`, which returns the words of a random training text, and the generator `rng`.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

# A non-ASCII text with fewer words and more characters than these is assumed to be in a script without spaces.
MIN_SPACED_WORD_COUNT = 3
MAX_WORD_LENGTH = 8
# The ranges from which the transforms draw their parameter uniformly, once for each text.
SPLICE_FRACTION_RANGE = (0.25, 0.75)
KEEP_FRACTION_RANGE = (0.4, 0.9)
SWAP_PROBABILITY_RANGE = (0.15, 0.5)

Words = list[str]
TextSampler = Callable[[], Words]


def splice_texts(sample_text: TextSampler, rng: random.Random) -> Words:
    """Join the start of one text from `sample_text` to the end of another, at a fraction that `rng` draws."""
    first_words = sample_text()
    second_words = sample_text()
    fraction = rng.uniform(*SPLICE_FRACTION_RANGE)
    prefix_length = max(1, round(fraction * len(first_words)))
    suffix_start = int(fraction * len(second_words))
    return first_words[:prefix_length] + second_words[suffix_start:]


def drop_words(sample_text: TextSampler, rng: random.Random) -> Words:
    """Keep 40% to 90% of the words of a text from `sample_text`, chosen by `rng`, in their order."""
    words = sample_text()
    keep_fraction = rng.uniform(*KEEP_FRACTION_RANGE)
    keep_count = max(1, int(keep_fraction * len(words)))
    indices = rng.sample(range(len(words)), min(len(words), keep_count))
    return [words[index] for index in sorted(indices)]


def swap_words(sample_text: TextSampler, rng: random.Random) -> Words:
    """Replace 15% to 50% of the words of a text from `sample_text`, chosen by `rng`, with words of other texts."""
    swap_probability = rng.uniform(*SWAP_PROBABILITY_RANGE)
    words = []
    for word in sample_text():
        if rng.random() >= swap_probability:
            words.append(word)
            continue
        replacements = sample_text()
        if not replacements:
            replacements = [word]
        words.append(rng.choice(replacements))
    return words


def shuffle_words(sample_text: TextSampler, rng: random.Random) -> Words:
    """Draw words with `rng` from three texts of `sample_text`, as many as the first has, in random order."""
    words = sample_text()
    candidates = words + sample_text() + sample_text()
    return rng.sample(candidates, len(words))


#: `synthesize_texts` cycles through these.
TRANSFORMS = (splice_texts, drop_words, swap_words, splice_texts, shuffle_words)


def split_words(text: str) -> Words:
    """Split `text` into words with a trailing space, or into characters if its script has no spaces."""
    words = text.split()
    has_long_words = len(words) < MIN_SPACED_WORD_COUNT and len(text) > MAX_WORD_LENGTH
    if has_long_words and not text.isascii():
        return list(text)
    return [f"{word} " for word in words]


class SharedWordIndex:
    """An inverted index of `texts`. Texts with a rare word in common usually have the same topic."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts_by_word: dict[str, list[Words]] = defaultdict(list)
        for text in texts:
            words = split_words(text)
            distinct_words = dict.fromkeys(map(str.lower, words))
            for word in distinct_words:
                self.texts_by_word[word].append(words)

    def sample_related_text(self, words: Words, rng: random.Random) -> Words:
        """Draw a text that contains one of `words`, or return `words` if none occurs in another text.

        `rng` chooses a word with a probability proportional to `1 / sqrt(document frequency)`, and then a text with it.
        """
        posting_lists = []
        for word in words:
            texts = self.texts_by_word[word.lower()]
            if len(texts) > 1:
                posting_lists.append(texts)
        if not posting_lists:
            return words

        weights = [len(texts) ** -0.5 for texts in posting_lists]
        (related_texts,) = rng.choices(posting_lists, weights)
        return rng.choice(related_texts)


def synthesize_texts(
    texts: Sequence[str], count: int, seed: int, near_share: float = 0.0
) -> list[str]:
    """Generate new texts by applying each of `TRANSFORMS` in turn.

    Args:
        texts: The training texts.
        count: The number of texts to generate.
        seed: The seed of all random draws.
        near_share: The probability that a new text is made only from texts that are related to one training text.
    """
    rng = random.Random(seed)
    word_index = SharedWordIndex(texts if near_share else [])

    def sample_any_text() -> Words:
        return split_words(rng.choice(texts))

    synthetic_texts = []
    for text_index in range(count):
        sample_text: TextSampler = sample_any_text
        if near_share and rng.random() < near_share:
            anchor_words = sample_any_text()
            sample_text = partial(word_index.sample_related_text, anchor_words, rng)

        transform = TRANSFORMS[text_index % len(TRANSFORMS)]
        words = transform(sample_text, rng)
        synthetic_texts.append("".join(words).strip())
    return synthetic_texts
