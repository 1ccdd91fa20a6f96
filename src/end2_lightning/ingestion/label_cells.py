"""Parse the cells of a multilabel target: lists of labels in one column, or an indicator column for each label."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import chain

import numpy as np

from end2_lightning.ingestion.labels import SEPARATORS, find_joined_class
from end2_lightning.tabular.table import Table
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.label_names import normalize_label

#: Aliases for the values of `data.label_separator` that would need quoting in a shell or in Hydra.
SEPARATOR_ALIASES = {"space": " ", "comma": ",", "semicolon": ";", "pipe": "|", "tab": "\t"}
#: The valid cells of an indicator column, in lowercase.
POSITIVE_TEXTS = ("1", "1.0", "true", "yes", "y", "x")
NEGATIVE_TEXTS = ("0", "0.0", "false", "no", "n")
INDICATOR_VALUES = dict.fromkeys(POSITIVE_TEXTS, 1.0) | dict.fromkeys(NEGATIVE_TEXTS, 0.0)
#: A blank does not mean "absent" in a column that is 0 in this fraction of the rows, or as often as it is blank.
MIN_NEGATIVE_FRACTION = 0.25

QUOTED_STRING = r""""(?:[^"\\]|\\.)*"|'[^']*'"""
#: Matches a list, set or tuple literal of Python, JSON, NumPy, R or PostgreSQL. The last group captures its items.
COLLECTION_PATTERN = re.compile(
    r"\[(.*)\]|(?:frozenset\()?\{(.*?)\}\)?|(?:set|frozenset|c)?\(((?:"
    + QUOTED_STRING
    + r"|[^()])*+)\)",
    re.DOTALL,
)
QUOTED_ITEMS_PATTERN = re.compile(rf"(?:(?:{QUOTED_STRING})[\s,;|]*)+")
ITEM_PATTERN = re.compile(rf"{QUOTED_STRING}|[^\s,][^,]*")
DELIMITER_PATTERN = re.compile(r"[\W_]")
MULTIPLE_WORDS_PATTERN = re.compile(r"\w[\s/+&]+\w")
COMPOUND_WORD_PATTERN = re.compile(r"[\w.-]+")


def parse_label_lists(
    cells: Sequence[str],
    separators: Sequence[str],
    classes: Collection[object],
    source_name: str,
) -> dict[str, list[str]]:
    """Return the labels in each cell.

    Args:
        cells: The distinct cells. Each is a collection literal, or labels joined by a separator.
        separators: The values of `data.label_separator`. If it is empty, the separator is inferred.
        classes: The labels of a fitted task, or empty. They determine how an ambiguous cell is split.
        source_name: The name of `cells` in messages.

    Raises:
        UserError: If the separator is inferred from training data, and a resulting label still looks like a list.
    """
    valid_labels = set(map(normalize_label, classes))
    labels_by_cell: dict[str, list[str]] = {}
    unsplit_texts: dict[str, str] = {}
    for cell in cells:
        if normalize_label(cell) in valid_labels:
            labels_by_cell[cell] = [cell]
            continue
        parsed = _parse_collection(cell)
        if isinstance(parsed, list):
            labels_by_cell[cell] = parsed
        else:
            unsplit_texts[cell] = parsed

    if separators:
        literal_separators = [
            SEPARATOR_ALIASES.get(separator, separator) for separator in separators
        ]
        for cell, text in unsplit_texts.items():
            labels_by_cell[cell] = _split_text(text, literal_separators)
        return labels_by_cell

    inferred_separators = _infer_separators(unsplit_texts.values())
    if classes:
        for cell, text in unsplit_texts.items():
            labels_by_cell[cell] = _split_into_valid_labels(text, inferred_separators, valid_labels)
        return labels_by_cell

    inferred_labels = []
    for cell, text in unsplit_texts.items():
        labels = _split_text(text, inferred_separators)
        labels_by_cell[cell] = labels
        inferred_labels.extend(labels)
    _check_inferred_labels(inferred_labels, labels_by_cell.values(), source_name)
    return labels_by_cell


def read_indicator_column(table: Table, name: str) -> np.ndarray:
    """Return the indicator column `name` of `table` as floats [N]: 1, 0, or NaN for a blank."""
    texts = table.get_texts(name).str.casefold()
    indicators = texts.map(INDICATOR_VALUES).astype(float).to_numpy()
    is_invalid = np.isnan(indicators) & ~table.get_missing_mask(name)
    if is_invalid.any():
        index = is_invalid.argmax()
        location = f"{table.source_name}, row {texts.index[index]}, column {name!r}"
        raise UserError(
            f"{location}: {texts.iloc[index]!r:.60} is neither yes nor no. "
            "Write 1 or 0, or for numeric targets set data.task=regression.",
            code="invalid_label",
        )
    return indicators


def infer_blank_label(
    indicators: np.ndarray, names: Sequence[object], source_name: str
) -> str | None:
    """Infer `data.blank_label` from the training labels.

    Args:
        indicators: The indicators [N, L], with NaN for a blank.
        names: The L label names.
        source_name: The name of `indicators` in messages.

    Returns:
        None if there is no blank, "absent" if no column has both zeros and blanks, and "unknown" if every column with
        blanks also has many zeros.

    Raises:
        UserError: In any other case.
    """
    blank_counts = np.isnan(indicators).sum(0)
    negative_counts = (indicators == 0).sum(0)
    if not blank_counts.any():
        return None
    if not negative_counts[blank_counts > 0].any():
        return "absent"

    min_negative_counts = np.minimum(blank_counts, MIN_NEGATIVE_FRACTION * len(indicators))
    is_ambiguous = negative_counts < min_negative_counts
    if is_ambiguous.any():
        index = is_ambiguous.argmax()
        negative_rows = console.format_count(negative_counts[index], "row")
        raise UserError(
            f"The label {names[index]!r} of {source_name} is 0 in {negative_rows} "
            f"and blank in {blank_counts[index]:,}. If a blank means no, train with data.blank_label=absent, or "
            "write 0. If it means not labelled, train with data.blank_label=unknown.",
            code="ambiguous_label",
        )

    blank_labels = console.format_count(int(blank_counts.sum()), "blank label")
    diagnostics.emit_note(
        "unknown_labels",
        f"{source_name} has {blank_labels}, which count as unknown.",
        "If a blank means no, add data.blank_label=absent.",
    )
    return "unknown"


def resolve_blanks(
    indicators: np.ndarray,
    names: Sequence[object],
    blank_label: str | None,
    source_name: str,
) -> np.ndarray:
    """Return `indicators` with each blank replaced according to `blank_label`.

    Args:
        indicators: The indicators [N, L], with NaN for a blank.
        names: The L label names.
        blank_label: With "absent" a blank becomes 0, and with "unknown" it stays NaN. With None it is an error.
        source_name: The name of `indicators` in messages.
    """
    blank_counts = np.isnan(indicators).sum(0)
    if blank_label is None and blank_counts.any():
        index = int(blank_counts.argmax())
        blank_rows = console.format_count(blank_counts[index], "row")
        raise UserError(
            f"The label {names[index]!r} of {source_name} is blank in {blank_rows}, but the training data did not "
            "define the meaning of a blank. Write 0 or 1, remove those rows, or train with "
            "data.blank_label=absent or unknown.",
            code="ambiguous_label",
        )
    if blank_label == "absent":
        return np.nan_to_num(indicators)
    return indicators


def _parse_collection(cell: str) -> list[str] | str:
    """Return the items of `cell` if it is a collection literal, or else the text that a separator must split."""
    match = COLLECTION_PATTERN.fullmatch(cell)
    text = cell
    if match:
        assert match.lastindex is not None  # every alternative of the pattern has a group
        text = match[match.lastindex]
    text = text.strip()

    is_comma_separated = match is not None and "," in text
    if QUOTED_ITEMS_PATTERN.fullmatch(text):
        items = re.findall(QUOTED_STRING, text)
    elif is_comma_separated and re.search(QUOTED_STRING, text):
        items = ITEM_PATTERN.findall(text)
    elif is_comma_separated and not re.search("[;|]", text):
        items = text.split(",")
    else:
        return text

    labels = [_unquote_item(item).strip() for item in items]
    return [label for label in labels if label]


def _unquote_item(item: str) -> str:
    """Return the value of `item` if it is a quoted string, or else `item` itself."""
    if not re.fullmatch(QUOTED_STRING, item):
        return item
    try:
        return json.loads(item)
    except json.JSONDecodeError:  # single quotes, or an escape sequence that JSON lacks
        return item[1:-1]


def _infer_separators(texts: Collection[str]) -> list[str]:
    """Return a list of the first of `SEPARATORS` that occurs in `texts`, or an empty list."""
    for separator in SEPARATORS:
        if any(separator in text for text in texts):
            return [separator]
    return []


def _split_text(text: str, separators: Iterable[str]) -> list[str]:
    """Return the nonempty, stripped items of `text` between any `separators`. A space matches all whitespace."""
    alternatives = []
    for separator in separators:
        if separator == " ":
            alternatives.append(r"\s")
        else:
            alternatives.append(re.escape(separator))
    pattern = "|".join(alternatives)

    items = [text]
    if pattern:
        items = re.split(pattern, text)
    return [item.strip() for item in items if item.strip()]


def _list_possible_splits(text: str) -> list[list[str]]:
    """Return the split of `text` at each distinct non-alphanumeric character in it."""
    delimiters = dict.fromkeys(DELIMITER_PATTERN.findall(text))
    return [_split_text(text, [delimiter]) for delimiter in delimiters]


def _split_into_valid_labels(
    text: str, default_separators: list[str], valid_labels: set[str]
) -> list[str]:
    """Split `text` so that all items are in `valid_labels`, or if that is impossible at `default_separators`."""
    default_split = _split_text(text, default_separators)
    candidates = [default_split, *_list_possible_splits(text), _split_text(text, SEPARATORS)]
    for items in candidates:
        if valid_labels.issuperset(map(normalize_label, items)):
            return items
    return default_split


def _check_inferred_labels(
    inferred_labels: list[str], label_lists: Collection[list[str]], source_name: str
) -> None:
    """Raise `UserError` if one of `inferred_labels` looks like a list of the labels in `label_lists`."""
    distinct_labels = list(dict.fromkeys(inferred_labels))
    joined_label = _find_joined_label(distinct_labels, label_lists)
    if joined_label:
        raise UserError(
            f"{source_name} has {joined_label!r:.60}, which may be one label or several. Set the separator with "
            "data.label_separator: space, comma, semicolon, pipe, other text, or a list such as [comma,semicolon].",
            code="ambiguous_label",
        )


def _find_joined_label(
    inferred_labels: list[str], label_lists: Collection[list[str]]
) -> str | None:
    """Return the first of `inferred_labels` that looks like a list of the labels in `label_lists`, or None."""
    all_labels = set(map(normalize_label, chain.from_iterable(label_lists)))
    has_multilabel_row = any(len(labels) > 1 for labels in label_lists)

    for label in inferred_labels:
        items = _split_text(label, SEPARATORS)
        if len(items) > 1 and not all_labels.isdisjoint(map(normalize_label, items)):
            return label

        # A multilabel task has rows with several labels, so without any the words of a cell may be labels.
        if not has_multilabel_row and MULTIPLE_WORDS_PATTERN.search(label):
            return label

        # A compound word is one label, as in sql-server|sql|server.
        if has_multilabel_row and COMPOUND_WORD_PATTERN.fullmatch(label):
            continue
        for items in _list_possible_splits(label):
            if len(items) > 1 and all_labels.issuperset(map(normalize_label, items)):
                return label
    return find_joined_class(inferred_labels)
