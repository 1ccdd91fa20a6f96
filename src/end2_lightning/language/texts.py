"""`data=language`: read, split and tokenize files of plain texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from end2_lightning.config import TextDataConfig
from end2_lightning.data.splitting import SplitConstraints, Splitter, resolve_row_count
from end2_lightning.language.tokens import pad_items
from end2_lightning.pretrained.text_reader import TextReader
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.table import to_name_list
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.text_normalization import normalize_name

DEFAULT_TEST_FRACTION = 0.1
MIN_TEXT_COUNT = 2


@dataclass(frozen=True)
class TokenizedTexts:
    """N sequences, stored end to end.

    Attributes:
        token_ids: The tokens of all sequences.
        offsets: The start of each sequence in `token_ids`, and then the total length, [N + 1].
    """

    token_ids: Tensor
    offsets: Tensor

    @classmethod
    def from_sequences(cls, sequences: Sequence[Tensor]) -> TokenizedTexts:
        """Concatenate `sequences`, each of which is [T]."""
        lengths = torch.tensor([0, *map(len, sequences)])
        return cls(torch.cat(list(sequences)), lengths.cumsum(0))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def fingerprint(self) -> list[Tensor]:
        """Return the fields that enter a cache key."""
        return [self.token_ids, self.offsets]

    def get_sequence(self, index: int) -> Tensor:
        """Return the tokens [T] of the sequence `index`."""
        return self.token_ids[self.offsets[index] : self.offsets[index + 1]]

    def select_sequences(self, indices: Tensor) -> TokenizedTexts:
        """Return the sequences `indices`."""
        return self.from_sequences([self.get_sequence(index) for index in indices.tolist()])

    def build_batch(self, indices: Tensor) -> dict[str, Tensor]:
        """Return the right-padded batch of the sequences `indices` [B].

        Its `token_indices` [B, T] hold each token's index in `token_ids`.
        """
        batch = pad_items([{"input_ids": self.get_sequence(index)} for index in indices.tolist()])
        columns = torch.arange(batch["input_ids"].shape[1])
        batch["token_indices"] = self.offsets[indices].unsqueeze(1) + columns
        return batch


def load_texts(config: TextDataConfig, data_directory: Path | None = None) -> dict[str, list[str]]:
    """Read the texts of each split.

    No held-out text equals a text of an earlier split, apart from letter case and spacing.

    Args:
        config: The keys under `data`.
        data_directory: Unused.

    Returns:
        The texts of `train`, `val`, `test` and, with `data.ood`, `ood`.
    """
    if not config.path:
        raise UserError(
            "data=language needs a table with a column of texts, or a .txt file with one text per line. "
            "Add data.path.",
            code="missing_setting",
        )
    test_size = config.test_size
    train_texts = _read_texts(config.path, config)
    if config.test:
        test_texts = _read_texts(config.test, config)
    else:
        held_out_size = DEFAULT_TEST_FRACTION if test_size is None else test_size
        train_texts, test_texts = _split_texts(train_texts, held_out_size, config.seed, "test")
        test_size = None
    if config.validation:
        validation_texts = _read_texts(config.validation, config)
    else:
        held_out_size = config.validation_size if config.validation_size else 0
        train_texts, validation_texts = _split_texts(train_texts, held_out_size, config.seed, "val")

    splits = {"train": _sample_texts(train_texts, config.train_size, config.seed, "train")}
    splits["val"] = _drop_duplicate_texts(validation_texts, splits, "validation")
    test_texts = _drop_duplicate_texts(test_texts, splits, "test")
    splits["test"] = _sample_texts(test_texts, test_size, config.seed, "test")
    if config.ood:
        ood_texts = []
        for path in to_name_list(config.ood):
            ood_texts += _read_texts(path, config)
        ood_texts = _drop_duplicate_texts(ood_texts, splits, "OOD")
        splits["ood"] = _sample_texts(ood_texts, len(splits["test"]), config.seed, "ood")

    for name, texts in splits.items():
        if len(texts) < MIN_TEXT_COUNT:
            raise UserError(
                f"The {name} split has {console.format_count(len(texts), 'text')}; expected at least "
                f"{MIN_TEXT_COUNT} that no other split has. Add texts, or change data.validation_size or "
                "data.test_size.",
                code="too_few_rows",
            )
    return splits


def tokenize_texts(texts: Sequence[str], tokenizer: Any, max_tokens: int) -> TokenizedTexts:
    """Return `texts` between a BOS and an EOS token, so that the model predicts each text whole, and its end.

    A sequence is truncated to `max_tokens` predicted tokens, with a warning.
    """
    end_id = tokenizer.eos_token_id
    start_id = end_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if end_id is None:
        raise UserError(
            "The tokenizer of net.name has no EOS token. Name a causal language model.",
            code="unsupported_pretrained_model",
        )
    encodings = tokenizer(
        list(texts),
        add_special_tokens=False,
        split_special_tokens=True,  # A text that contains the name of a special token stays text.
        truncation=True,
        max_length=max_tokens,
    )
    sequences = []
    truncated_count = 0
    for token_ids in encodings["input_ids"]:
        truncated_count += len(token_ids) == max_tokens
        sequence = [start_id, *token_ids, end_id]
        sequences.append(torch.tensor(sequence[: max_tokens + 1]))
    if truncated_count:
        diagnostics.emit_warning(
            "texts_cut",
            f"Only the first {max_tokens} tokens of {console.format_count(truncated_count, 'text')} are used.",
            "Raise net.max_tokens, or split the texts.",
        )
    return TokenizedTexts.from_sequences(sequences)


def _read_texts(path: str, config: TextDataConfig) -> list[str]:
    """Return the nonempty texts of the file `path`, without surrounding whitespace."""
    column_names = to_name_list(config.text)
    if len(column_names) != 1:
        raise UserError(
            f"data=language reads one column, and data.text={config.text}. Name one.",
            code="invalid_value",
        )
    reader = TextReader(
        column=column_names[0],
        parse_options=ParseOptions(encoding=config.encoding),
        sheet=config.sheet,
        encoding=config.encoding,
    )
    texts = []
    for chunk, _ in reader.read_file_texts(Path(path)):
        texts += [text.strip() for text in chunk if text.strip()]
    if not texts:
        raise UserError(f"{path} has only empty texts. Name another file.", code="empty_input")
    return texts


def _split_texts(
    texts: list[str], size: int | float, seed: int, split_name: str
) -> tuple[list[str], list[str]]:
    """Return the remaining texts and about `size` held-out texts. Equal texts stay together."""
    ids_by_text: dict[str, int] = {}
    group_ids = [ids_by_text.setdefault(normalize_name(text), len(ids_by_text)) for text in texts]
    splitter = Splitter(len(texts), SplitConstraints(torch.tensor(group_ids)))
    remaining_indices, held_out_indices = splitter.split_randomly(size, seed, f"texts/{split_name}")
    return _select_texts(texts, remaining_indices), _select_texts(texts, held_out_indices)


def _sample_texts(
    texts: list[str], size: int | float | None, seed: int, split_name: str
) -> list[str]:
    """Return a random sample of at most `size` texts, or all of them if `size` is None."""
    if size is None or resolve_row_count(size, len(texts)) >= len(texts):
        return texts
    _, indices = Splitter(len(texts)).split_randomly(size, seed, f"text_sample/{split_name}")
    return _select_texts(texts, indices)


def _select_texts(texts: list[str], indices: Tensor) -> list[str]:
    return [texts[index] for index in indices.tolist()]


def _drop_duplicate_texts(
    texts: list[str], earlier_splits: dict[str, list[str]], split_name: str
) -> list[str]:
    """Return the `texts` that occur in none of `earlier_splits`."""
    seen_texts: set[str] = set()
    for split_texts in earlier_splits.values():
        seen_texts.update(map(normalize_name, split_texts))
    new_texts = [text for text in texts if normalize_name(text) not in seen_texts]
    if len(new_texts) < len(texts):
        dropped = console.format_count(len(texts) - len(new_texts), f"{split_name} text")
        diagnostics.emit_note("duplicate_texts", f"Dropped {dropped} that another split contains.")
    return new_texts
