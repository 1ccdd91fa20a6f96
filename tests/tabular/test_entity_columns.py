"""Columns that identify entities are detected by their values or names, and true categories are not."""

import itertools
import uuid

import numpy as np
import pytest
from table_helpers import make_column_table

from end2_lightning.tabular.entity_columns import find_entity_columns

SYLLABLES = ["ka", "lo", "mi", "ter", "uv", "zo", "bri", "nax"]
WORDS = [(first + second).title() for first, second in itertools.product(SYLLABLES, repeat=2)]
FIRST_NAMES = ["Anna", "José", "Priya", "Wei", "Tom", "Ngozi", "Lars", "Fatima"]
LONG_ADDRESSES = [
    f"Flat 2, {index} High Street, Little Whinging, Surrey, United Kingdom" for index in range(30)
]
LONG_TEXTS = [
    f"behind the old mill, house {index}, in the upper village of Kalo" for index in range(30)
]

#: Each function returns the value of the entity with that index.
IDENTIFIER_FACTORIES = {
    "e-mail": lambda index: f"{WORDS[index]}@example.org",
    "e-mail with a display name": lambda index: f"{WORDS[index]} <u{index}@example.org>",
    "international phone": lambda index: f"+41 79 555 {index:02} 17",
    "phone without spaces": lambda index: f"+4179555{index:02}17",
    "US phone": lambda index: f"(212) 555-01{index:02}",
    "phone as an integer": lambda index: 2125550101 + 37 * index,
    "social security number": lambda index: f"078-05-11{index:02}",
    "common name": lambda index: f"{FIRST_NAMES[index % 8]} {WORDS[index]}",
    "user name": lambda index: f"{FIRST_NAMES[index % 8]}.{WORDS[index]}".lower(),
    "unknown name": lambda index: f"{WORDS[index]}, {WORDS[-index]}son",
    "Chinese name": lambda index: "王李张"[index % 3] + chr(0x4F00 + index),
    "street address": lambda index: f"{index + 1} {WORDS[index]} Street",
    "code": lambda index: f"C{index:04}",
    "word and number": lambda index: f"mouse {index}",
    "zero-padded number": lambda index: f"{index:06}",
    "UUID": lambda index: str(uuid.UUID(bytes=np.random.default_rng(index).bytes(16))),
    "short hash": lambda index: np.random.default_rng(index).bytes(4).hex(),
    "IP address": lambda index: f"192.0.2.{index}",
}


def make_values(make_value, value_count=60):
    return [make_value(index) for index in range(value_count)]


def is_entity_column(name, values, repeat_count=4):
    """Return whether the column `name` is detected, if it has each of `values` in `repeat_count` rows."""
    table = make_column_table(name, values * repeat_count)
    return name in find_entity_columns(table)


@pytest.mark.parametrize("identifier_type", IDENTIFIER_FACTORIES)
def test_identifiers_are_detected_under_uninformative_name(identifier_type):
    values = make_values(IDENTIFIER_FACTORIES[identifier_type])
    assert is_entity_column("field_7", values)


@pytest.mark.parametrize("identifier_type", ["e-mail", "US phone", "common name", "UUID"])
def test_strong_patterns_are_detected_at_low_cardinality(identifier_type):
    values = make_values(IDENTIFIER_FACTORIES[identifier_type], value_count=6)
    assert is_entity_column("field_7", values)


@pytest.mark.parametrize("name", ["customerID", "patient", "user_no", "household id", "loyalty_id"])
def test_plain_values_are_detected_by_column_name(name):
    assert is_entity_column(name, list(range(60)))
    assert is_entity_column(name, WORDS[:60])


@pytest.mark.parametrize(
    ("name", "make_value"),
    [
        ("field_7", lambda index: WORDS[index]),
        ("city_name", lambda index: f"{WORDS[index]} {WORDS[-index]}"),
        ("product type", lambda index: f"T{index:03}"),
        ("customer_segment", lambda index: WORDS[index]),
        ("zip", lambda index: f"{index:05}"),
        ("store_id", lambda index: index),
        ("customers", lambda index: index),
        ("price_per_person", lambda index: index),
        ("owner", lambda index: ["First Owner", "Second Owner", "Third Owner"][index % 3]),
        ("clarity", lambda index: ["SI1", "SI2", "VS1", "VVS2"][index % 4]),
        ("field_7", lambda index: f"{2015 + index // 12}-{index % 12 + 1:02}"),
        ("field_7", lambda index: f"{2000 + index // 4}Q{index % 4 + 1}"),
        ("field_7", lambda index: f"{8 * index}GB"),
        ("field_7", lambda index: f"{1000 * index}-{1000 * index + 999}"),
        ("field_7", lambda index: 1_700_000_001 + 3607 * index),
        ("field_7", lambda index: 250_000_000 + 1000 * index),
        (
            "subject",
            lambda index: (
                f"Anna wrote to anna@example.org about the late order number {index} again"
            ),
        ),
    ],
)
def test_categories_amounts_and_periods_are_not_detected(name, make_value):
    assert not is_entity_column(name, make_values(make_value))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("customer_address", LONG_TEXTS),
        ("customer", LONG_TEXTS),
        ("field_7", LONG_ADDRESSES),
        ("field_7", [f"{text} <u{index}@example.org>" for index, text in enumerate(LONG_TEXTS)]),
        ("destination", LONG_ADDRESSES),
        ("destination", [f"{index} High Street" for index in range(30)]),
        ("destination", [f"+44 (20) 7946-10{index:02}" for index in range(30)]),
        ("destination", [f"+4420794610{index:02}" for index in range(30)]),
        ("destination", [f"212-555-01{index:02}" for index in range(30)]),
        ("destination", [f"DE89 3704 0044 0532 0130 {index:02}" for index in range(30)]),
        ("origin_ip", [f"192.0.2.{index}" for index in range(30)]),
        ("origin", [f"2001:db8::{index:x}" for index in range(30)]),
    ],
)
def test_contact_details_are_detected(name, values):
    assert is_entity_column(name, values, repeat_count=10)


@pytest.mark.parametrize(
    ("name", "values", "repeat_count"),
    [
        ("email", LONG_TEXTS, 1),
        ("description", LONG_TEXTS, 10),
        ("zip", [f"10001-10{index:02}" for index in range(30)], 10),
        ("app_version", [f"4.1.0.{index}" for index in range(30)], 10),
        ("drive_type", ["2 wheel drive", "4 wheel drive", "6 wheel drive"], 10),
    ],
)
def test_values_that_resemble_contact_details_are_not_detected(name, values, repeat_count):
    assert not is_entity_column(name, values, repeat_count)
