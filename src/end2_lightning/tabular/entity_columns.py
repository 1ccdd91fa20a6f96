"""Detect the columns that may identify people or other entities, from their names and values alone.

The heuristics favor recall. A false positive costs a feature, which `data.categorical` restores, whereas a false
negative stores identifying values in the model. Neither the target nor the split affects the result. With more than
`MAX_CATEGORY_COUNT` distinct values, one weak signal suffices. A column with fewer needs two, or a strong one.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pandas as pd

from end2_lightning.config import UserDataConfig
from end2_lightning.tabular.cell_parser import format_cell
from end2_lightning.tabular.column_cells import ColumnCells
from end2_lightning.tabular.personal_names import has_common_name
from end2_lightning.tabular.table import Table, to_name_list
from end2_lightning.utils.privacy import FULL_SUPPORT_GROUP_COUNT
from end2_lightning.utils.text_normalization import normalize_name

#: A column with more distinct values has a high cardinality.
MAX_CATEGORY_COUNT = 20
MIN_ENTITY_COUNT = 3
#: Under a name such as `patient`, without `id`, fewer distinct integers are a count.
MIN_NUMERIC_ENTITY_COUNT = 10
#: The patterns are matched against at most this many of a column's distinct values.
SAMPLE_SIZE = 300

# A fingerprint is a precise number that recurs in the rows of one entity, such as an account number.
#: The median fingerprint occurs in at least this many rows, and none in more than this fraction of the rows.
MIN_FINGERPRINT_REPEATS = 5
MAX_FINGERPRINT_FRACTION = 0.1
#: The minimum number of significant digits of a fingerprint.
MIN_INTEGER_FINGERPRINT_DIGITS = 5
MIN_FLOAT_FINGERPRINT_DIGITS = 6

# The fractions of a column's distinct values that must match a pattern.
EMAIL_FRACTION = 0.1
LONG_VALUE_FRACTION = 0.2
COMMON_NAME_FRACTION = 0.4
CONTACT_FRACTION = 0.5
MAJORITY_FRACTION = 0.8

#: A longer value is free text, unless it is an address or recurs in `MIN_LONG_VALUE_REPEATS` rows on average.
MAX_VALUE_TOKENS = 8
MIN_LONG_VALUE_REPEATS = 5
#: An address contains its street within this many characters. Free text may contain one anywhere.
MAX_ADDRESS_CHARACTERS = 100

# The reasons for suspecting a column, as they appear in messages.
_GROUP_REASON = "it is data.group"
_CODE_REASON = "its values look like identifiers"
_PERSONAL_NAME_REASON = "its values look like personal names"
_PHONE_REASON = "its values look like phone or account numbers"
_EMAIL_REASON = "it holds e-mail addresses"
_NETWORK_ADDRESS_REASON = "it holds IP or MAC addresses"
_STREET_ADDRESS_REASON = "it holds street addresses"
_PERSON_COLUMN_REASON = "its name suggests that it identifies people"
_IDENTIFIER_COLUMN_REASON = "its name suggests an identifier"

_PERSON = (
    "customer|cust|client|user|patient|subject|person|participant|respondent|account|acct|member|employee|staff|worker"
    "|household|family|speaker|author|buyer|seller|shopper|guest|visitor|subscriber|donor|borrower|applicant|candidate"
    "|student|pupil|teacher|doctor|physician|nurse|driver|rider|passenger|player|agent|clerk|cashier|manager|operator"
    "|owner|tenant|host|holder|policyholder|cardholder|payer|payee|sender|recipient|reviewer|assignee|salesperson|rep"
    "|contact|entity|device|session|kunde|kunden|cliente|usuario|paciente|utilisateur"
)
_IDENTIFIER = "id|uuid|guid|no|nr|num|number|code|key|ref|hash|name"
_PERSON_COLUMN = re.compile(rf"(^| )({_PERSON}) ?({_IDENTIFIER})?$")
#: Numbers under `price_per_person` or `age_of_driver` are amounts.
_NUMERIC_PERSON_COLUMN = re.compile(rf"^({_PERSON})$|(^| )({_PERSON}) ?({_IDENTIFIER})$")
_PERSONAL_DATA_COLUMN = re.compile(
    r"(^| )(e ?mail|(tele|cell ?)?phone|mobile|msisdn|ssn|mrn|iban|passport|login|address|surname|vorname|nachname"
    rf"|(first|last|full|given|middle|nick|screen) ?name)( ?({_IDENTIFIER}))?$"
)
_ADDRESS_COLUMN = re.compile(r"(^| )(address|addr|adresse|anschrift)( line)?$")
_IDENTIFIER_COLUMN = re.compile(r"(^| )(id|uuid|guid|name)$")
#: Such a column names entities that a split may hold out, although their values need not be private.
_OBJECT_COLUMN = re.compile(rf"(^| )(machine|batch|serial) ?({_IDENTIFIER})?$")
#: The values of such a column classify rows, even if they are codes or look like names.
_CATEGORY_COLUMN = re.compile(
    r"\b(category|type|kind|class|status|segment|tier|level|grade|plan|brand|make|model|version|product|item|article"
    r"|sku|clothing|genre|title|job|occupation|role|position|department|division|industry|sector|species|breed|variety"
    r"|colou?r|diagnosis|diag|icd\d*|procedure|drug|error|channel|campaign|language|currency|city|town|county|district"
    r"|neighbou?rhood|borough|zone|area|region|state|province|country|zip|zipcode|postcode|postal|airport|station"
    r"|route|origin|destination)s?\b"
)
#: The IDs of sites, such as `store_id`, are not private.
_SITE_COLUMN = re.compile(r"\b(store|shop|branch|warehouse|site|location|outlet|plant|dept)\b")

_EMAIL = re.compile(r"[^\s@]@[\w-]+(\.[\w-]+)*|^@\w+$")
_UUID_OR_HASH = re.compile(
    r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=.*[a-f])[0-9a-f]{16,}"
)
_NETWORK_ADDRESS = re.compile(
    r"(?i)(\d{1,3}\.){3}\d{1,3}([:/]\d+)?|([0-9a-f]{0,4}:){5,7}[0-9a-f]{1,4}|[0-9a-f:]*::[0-9a-f:]+"
)
_IBAN = re.compile(r"(?i)[a-z]{2}\d\d( ?[0-9a-z]{4}){3,7}( ?[0-9a-z]{1,3})?")
#: Unlike a postcode or an article number, it has a country code, a trunk prefix or an area code.
_FULL_PHONE_NUMBER = re.compile(
    r"\+\(?(\d[ ()./-]{0,3}){7,14}\d|\(?0(\d[ ()./-]{0,3}){8,9}\d|(1[ .-])?\(?\d{3}[ ).-]{1,2}\d{3}[ .-]\d{4}"
)
_PHONE_NUMBER = re.compile(r"\+?\(?(\d[ ()./-]{0,3}){6,18}\d( ?(x|ext\.?) ?\d+)?")
_STREET_ADDRESS = re.compile(
    r"(?i)(^\d+\w? .*|, \d+\w?,? (\S+ ){1,3})"
    r"\b(street|st|road|rd|avenue|ave|lane|ln|(?<!wheel )drive|way|court|boulevard|blvd|rue)\b"
    r"|(strasse|straße|str\.|weg|gasse|straat|calle .*|via .*) \d+"
)
_CODE = re.compile(r"(?=.*\d)(?=.*[^\W\d_])([\w#./:-]+|[^\W\d_]+ #?\d+)|#\d+|\d+([_-]\d+)+")
#: Periods, quantities and ranges match `_CODE`, but are not identifiers.
_NOT_CODE = re.compile(
    r"(?i)(fy)?(19|20)\d\d[ ./_-]?([qhwmp]\d\d?|[01]?\d|(19|20)\d\d)|[qhw]\d\d?[ ./_-]?(19|20)?\d\d"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ ./_-]?\d{2,4}|(19|20)\d\d[ ./_-][a-z]{3,9}"
    r"|(week|wk|month|day|year|quarter|period|size)[ _-]?\d+"
    r"|[\d.]+(x[\d.]+)*[a-z]{0,5}|\d{1,3}-\d{1,3}[a-z]*|\d*[01] ?- ?\d*[09]|v\d+(\.\d+)+"
)
_YEAR_OR_NUMBER_RANGE = re.compile(r"(19|20)\d\d\D+(19|20)\d\d|\d*[01]\D+\d*[09]")
_PREFIXED_NUMBER = re.compile(r"\+\d[\d ]{7,}|0\d{4,}")
_LONG_INTEGER = re.compile(r"[\d ]{9,}")
_ALPHABETIC_WORD = re.compile(r"[^\W\d_]([^\W\d_]|['’.-])*")
#: Unix times and compact timestamps such as 2024123123 are long integers, but not identifiers.
_TIMESTAMP = re.compile(r"(1\d|20)(\d{8}|\d{10,12}|\d{14}|\d{17})")
_COMPACT_DATE = re.compile(r"(19|20)\d\d[0-5]\d([0-3]\d)?")


def find_entity_columns(table: Table, ignored: Collection[str] = ()) -> dict[str, str]:
    """Return the reason for each column that is suspected of identifying entities, by column name.

    Args:
        table: The cells of all rows.
        ignored: The names of the columns whose role the user has declared, such as the target.
    """
    ignored_names = {table.resolve_name(name) for name in ignored if table.has_column(name)}
    reasons = {}
    for name in table.cells:
        if name in ignored_names:
            continue
        reason = _find_reason(table.parse_column(name))
        if reason:
            reasons[name] = reason
    return reasons


def select_entity_columns(table: Table, config: UserDataConfig) -> dict[str, str]:
    """Return the reason for `config.group`, and for each suspected column of `table` without a role in `config`."""
    declared_names = _list_declared_names(
        config, ["target", "time", "weight", "categorical", "numeric"]
    )
    reasons = {}
    for name, reason in find_entity_columns(table, ignored=declared_names).items():
        is_site_code = reason == _CODE_REASON and _SITE_COLUMN.search(_normalize_column_name(name))
        if not is_site_code:
            reasons[name] = reason
    for name in to_name_list(config.group):
        reasons[table.resolve_name(name)] = _GROUP_REASON
    return reasons


def has_entity_name(name: str) -> bool:
    """Return whether a column's `name` alone suggests that it identifies entities. A plural noun is a count.

    >>> [has_entity_name(name) for name in ("patient_no", "donor", "batch", "order_ids", "city_id", "donors")]
    [True, True, True, True, False, False]
    """
    words = _normalize_column_name(name)
    words = re.sub(rf"({_IDENTIFIER})s$", r"\1", words)  # `order ids` becomes `order id`
    if _CATEGORY_COLUMN.search(words):
        return False
    patterns = (_PERSON_COLUMN, _PERSONAL_DATA_COLUMN, _IDENTIFIER_COLUMN, _OBJECT_COLUMN)
    return any(pattern.search(words) for pattern in patterns)


def split_words(name: str) -> str:
    """Return a column's `name` as lower-case words, separated by spaces.

    >>> split_words("customerID"), split_words("order_date")
    ('customer id', 'order date')
    """
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = re.sub(r"[\W_]+", " ", words)
    return words.lower().strip()


def find_fingerprint_columns(table: Table, config: UserDataConfig) -> list[str]:
    """Return the columns of `table` whose precise numbers recur, such as account numbers or each person's salary.

    They remain inputs, but rows with an equal value count as one entity, even if no column identifies it. A column
    with a non-numeric role in `config` is skipped.
    """
    declared_names = _list_declared_names(config, ["target", "time", "weight", "categorical"])
    skipped_names = {normalize_name(name) for name in declared_names}
    names = []
    for name in table.cells:
        if normalize_name(name) in skipped_names or table.get_column_type(name) != "number":
            continue
        numbers = _get_present_numbers(table.parse_column(name))
        if _has_fingerprints(numbers):
            names.append(name)
    return names


def get_entity_ids(table: Table, name: str) -> np.ndarray:
    """Return each row's entity ID [N] by the column `name` of `table`. A row with a missing value is its own entity."""
    cells = table.parse_column(name)
    category_names = cells.get_category_names("point", is_case_sensitive=False)
    category_ids, _ = pd.factorize(category_names)
    unique_row_ids = len(table) + np.arange(len(table))
    return np.where(cells.is_missing, unique_row_ids, category_ids[cells.distinct_indices])


def _list_declared_names(config: UserDataConfig, keys: Sequence[str]) -> list[str]:
    """Return the columns that `config` lists under `keys`. The config of arrays or images lacks some of them."""
    names = []
    for key in keys:
        names += to_name_list(getattr(config, key, None))
    return names


def _get_present_numbers(cells: ColumnCells) -> np.ndarray:
    """Return the values [n] of the rows of `cells` that contain a number."""
    numbers = cells.get_approximate_numbers()
    return numbers[~np.isnan(numbers)]


def _has_fingerprints(numbers: np.ndarray) -> bool:
    """Return whether `numbers` [n] has many distinct values, which are precise and each recur in a few rows."""
    unique_numbers, counts = np.unique(numbers, return_counts=True)
    if len(unique_numbers) <= MAX_CATEGORY_COUNT:
        return False
    if counts.max() > MAX_FINGERPRINT_FRACTION * len(numbers):
        return False
    if np.median(counts) < MIN_FINGERPRINT_REPEATS:
        return False

    sample = _draw_sample(unique_numbers.tolist())
    if (unique_numbers % 1).any():
        # Coordinates and ratios recur too, but have fewer digits or fewer distinct values.
        if len(unique_numbers) < FULL_SUPPORT_GROUP_COUNT:
            return False
        float_texts = [f"{abs(number):.12g}" for number in sample]
        return _is_frequent(_is_precise_float, float_texts)

    integer_texts = [f"{abs(number):.0f}" for number in sample]
    if _is_frequent(_TIMESTAMP.fullmatch, integer_texts):
        return False
    if _is_frequent(_COMPACT_DATE.fullmatch, integer_texts):
        return False
    return _is_frequent(_is_precise_integer, integer_texts)


def _find_reason(cells: ColumnCells) -> str | None:
    """Return why the column of `cells` is suspected, or None."""
    if cells.column_type == "date":
        return None
    name = _normalize_column_name(str(cells.series.name))
    if cells.column_type == "number":
        return _find_reason_in_numbers(name, cells)
    return _find_reason_in_texts(name, cells)


def _find_reason_in_texts(name: str, cells: ColumnCells) -> str | None:
    """Return why a non-numeric column with the normalized `name` is suspected, or None."""
    distinct_texts = dict.fromkeys(cells.texts)
    values = [text for text in distinct_texts if not cells.missing_values.is_missing(text)]
    if len(values) < 2:
        return None
    sample = _draw_sample(values)
    contact_reason = _find_contact_reason(name, sample)
    if contact_reason:
        return contact_reason

    is_address_column = bool(_ADDRESS_COLUMN.search(name))
    has_long_values = _is_frequent(_is_long_value, sample, LONG_VALUE_FRACTION)
    present_row_count = (~cells.is_missing).sum()
    is_free_text = has_long_values and present_row_count < MIN_LONG_VALUE_REPEATS * len(values)
    # Free text under `email` or `subject` is a message, which may quote an e-mail address.
    if is_free_text and not is_address_column:
        return None

    if _is_frequent(_EMAIL.search, sample, EMAIL_FRACTION):
        return _EMAIL_REASON
    if _is_frequent(_UUID_OR_HASH.fullmatch, sample) and not _CATEGORY_COLUMN.search(name):
        return _CODE_REASON
    if len(values) < MIN_ENTITY_COUNT:
        return None

    has_high_cardinality = len(values) > MAX_CATEGORY_COUNT
    if has_high_cardinality and _is_person_column(name):
        return _PERSON_COLUMN_REASON
    if has_long_values:
        return _PERSON_COLUMN_REASON if is_address_column else None
    return _find_reason_in_short_texts(name, sample, has_high_cardinality)


def _find_reason_in_short_texts(
    name: str, sample: list[str], has_high_cardinality: bool
) -> str | None:
    """Return why the values in `sample` are suspected of being names, phone numbers or codes, or None."""
    is_person_column = _is_person_column(name)
    is_category_column = bool(_CATEGORY_COLUMN.search(name)) and not is_person_column
    # Cities and brands are often named after people.
    min_name_fraction = MAJORITY_FRACTION if is_category_column else COMMON_NAME_FRACTION
    if _is_frequent(has_common_name, sample, min_name_fraction):
        return _PERSONAL_NAME_REASON
    if is_category_column:
        return None

    if _is_frequent(_is_phone_number, sample, CONTACT_FRACTION):
        return _PHONE_REASON
    if has_high_cardinality or is_person_column:
        if _is_frequent(_is_code, sample):
            return _CODE_REASON
        if _has_personal_name_format(sample):
            return _PERSONAL_NAME_REASON
    if has_high_cardinality and _is_identifier_column(name):
        return _IDENTIFIER_COLUMN_REASON
    return None


def _find_contact_reason(name: str, sample: list[str]) -> str | None:
    """Return why the values in `sample` are contact details, even if `name` is that of a category, or None."""
    is_version_column = "version" in name.split()
    if not is_version_column and _is_frequent(_NETWORK_ADDRESS.fullmatch, sample, CONTACT_FRACTION):
        return _NETWORK_ADDRESS_REASON
    if _is_frequent(_IBAN.fullmatch, sample):
        return _PHONE_REASON
    if _is_frequent(_FULL_PHONE_NUMBER.fullmatch, sample, CONTACT_FRACTION):
        return _PHONE_REASON
    if _is_frequent(_is_street_address, sample, CONTACT_FRACTION):
        return _STREET_ADDRESS_REASON
    return None


def _find_reason_in_numbers(name: str, cells: ColumnCells) -> str | None:
    """Return why a numeric column with the normalized `name` is suspected, or None."""
    numbers = _get_present_numbers(cells)
    if (numbers % 1).any():
        return None
    value_count = len(pd.unique(numbers))
    min_person_count = MIN_ENTITY_COUNT if name.endswith("id") else MIN_NUMERIC_ENTITY_COUNT
    if _NUMERIC_PERSON_COLUMN.search(name) and value_count >= min_person_count:
        return _PERSON_COLUMN_REASON

    sampled_cells = _draw_sample(cells.distinct_cells)
    sample = [format_cell(cell).removesuffix(".0") for cell in sampled_cells]
    has_enough_values = value_count >= MIN_ENTITY_COUNT
    if has_enough_values and _is_frequent(_FULL_PHONE_NUMBER.fullmatch, sample, CONTACT_FRACTION):
        return _PHONE_REASON
    if value_count <= MAX_CATEGORY_COUNT or _CATEGORY_COLUMN.search(name):
        return None
    if _is_identifier_column(name):
        return _IDENTIFIER_COLUMN_REASON
    if _is_frequent(_PREFIXED_NUMBER.fullmatch, sample, CONTACT_FRACTION):
        return _PHONE_REASON

    # Unlike account numbers, large amounts vary in length, are round, or do not repeat.
    length_counts = Counter(len(text) for text in sample if _is_long_integer(text))
    modal_length_count = max(length_counts.values(), default=0)
    has_fixed_length = modal_length_count >= MAJORITY_FRACTION * len(sample)
    has_repeats = 2 * value_count <= len(numbers)
    if has_fixed_length and (has_repeats or _PERSONAL_DATA_COLUMN.search(name)):
        return _PHONE_REASON
    return None


def _normalize_column_name(name: str) -> str:
    """Return the words of a column's `name` without a trailing number.

    >>> _normalize_column_name("E-Mail_2")
    'e mail'
    """
    return split_words(name).rstrip("0123456789 ")


def _draw_sample[T](values: list[T]) -> list[T]:
    """Return at most `SAMPLE_SIZE` evenly spaced `values`."""
    stride = len(values) // SAMPLE_SIZE + 1
    return values[::stride]


def _is_frequent(
    predicate: Callable[[str], object], sample: list[str], min_fraction: float = MAJORITY_FRACTION
) -> bool:
    """Return whether `predicate` holds for at least `min_fraction` of `sample`."""
    match_count = sum(1 for text in sample if predicate(text))
    return match_count >= min_fraction * len(sample)


def _is_person_column(name: str) -> bool:
    return bool(_PERSON_COLUMN.search(name) or _PERSONAL_DATA_COLUMN.search(name))


def _is_identifier_column(name: str) -> bool:
    return bool(_IDENTIFIER_COLUMN.search(name)) and not _SITE_COLUMN.search(name)


def _is_long_value(text: str) -> bool:
    return len(text.split()) > MAX_VALUE_TOKENS


def _is_street_address(text: str) -> bool:
    return bool(_STREET_ADDRESS.search(text[:MAX_ADDRESS_CHARACTERS]))


def _is_phone_number(text: str) -> bool:
    return bool(_PHONE_NUMBER.fullmatch(text)) and not _YEAR_OR_NUMBER_RANGE.fullmatch(text)


def _is_code(text: str) -> bool:
    return bool(_CODE.fullmatch(text)) and not _NOT_CODE.fullmatch(text)


def _is_long_integer(text: str) -> bool:
    if not _LONG_INTEGER.fullmatch(text) or text.endswith("00"):
        return False
    return not _TIMESTAMP.fullmatch(text)


def _is_precise_integer(text: str) -> bool:
    return len(text) >= MIN_INTEGER_FINGERPRINT_DIGITS and not text.endswith("00")


def _is_precise_float(text: str) -> bool:
    significant_digits = text.replace(".", "").strip("0")
    return len(significant_digits) >= MIN_FLOAT_FINGERPRINT_DIGITS


def _is_capitalized_name(text: str) -> bool:
    """Return whether `text` is two to four alphabetic words, of which the first and the last are capitalized."""
    words = text.replace(",", " ").split()
    if not 2 <= len(words) <= 4:
        return False
    if not all(_ALPHABETIC_WORD.fullmatch(word) for word in words):
        return False
    return words[0][0].isupper() and words[-1][0].isupper()


def _has_personal_name_format(sample: list[str]) -> bool:
    """Return whether most of `sample` are capitalized names, and no single word occurs in more than half of them."""
    if not _is_frequent(_is_capitalized_name, sample):
        return False
    word_counts: Counter[str] = Counter()
    for text in sample:
        word_counts.update(set(text.split()))
    return 2 * max(word_counts.values()) <= len(sample)
