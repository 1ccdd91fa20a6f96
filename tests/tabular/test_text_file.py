"""Encoding detection reads Unicode and Western text, and rejects or reports text in another code page."""

import pytest
from helpers import raises_user_error

from end2_lightning.tabular.file_reader import read_table, read_text
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.utils import diagnostics

#: Each (encoding, text) pair is recognizably garbled in Windows-1252.
GARBLED_WORDS = [("cp1250", "Łódź"), ("cp1251", "Москва"), ("cp1253", "Αθήνα"), ("gbk", "北京市")]
#: Each (encoding, text) pair decodes to plausible, but wrong, Windows-1252 text.
PLAUSIBLE_WORDS = [
    ("cp1250", "proszę łaskawie"),
    ("cp1250", "město"),
    ("cp1250", "Český Krumlov"),
    ("cp1250", "příliš"),
    ("cp1250", "Marić"),
    ("cp1250", "Győr"),
    ("cp1250", "Bucureşti"),
    ("cp1254", "Eskişehir"),
]


def write_short_file(path, word, encoding):
    """Write a table that contains `word`, and return its text."""
    text = f"a,b\nBern,1\n{word},2\n"
    path.write_bytes(text.encode(encoding))
    return text


def write_and_read_cities(path, cities, encoding):
    """Write `cities` 20 times in `encoding`, and return the first repetition as `read_table` decodes it."""
    lines = [f"{city},1\n" for city in cities * 20]
    text = "city,y\n" + "".join(lines)
    path.write_bytes(text.encode(encoding))
    table = read_table(path, ["city"], ParseOptions())
    return table.get_texts("city").tolist()[: len(cities)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["Genève", "Zürich", "€", "£30", "España", "Århus", "m²"])
def test_encoding_is_detected_in_short_file(tmp_path, encoding, word):
    path = tmp_path / "a.csv"
    path.write_bytes(f"a,b\r\n{word},1\r\n".encode(encoding))
    with diagnostics.collect_findings() as findings:
        table = read_table(path, ["a"], ParseOptions())
        text = read_text(path)

    assert table.get_texts("a").tolist() == [word]
    assert text == f"a,b\n{word},1\n"
    assert bool(findings) == (encoding == "cp1252")


@pytest.mark.parametrize(("encoding", "word"), GARBLED_WORDS + PLAUSIBLE_WORDS)
def test_declared_encoding_decodes_other_code_page(tmp_path, encoding, word):
    path = tmp_path / "a.csv"
    text = write_short_file(path, word, encoding)
    assert read_text(path, ParseOptions(encoding=encoding)) == text


@pytest.mark.parametrize(("encoding", "word"), GARBLED_WORDS)
def test_garbled_short_file_raises(tmp_path, encoding, word):
    path = tmp_path / "a.csv"
    write_short_file(path, word, encoding)
    with raises_user_error("unreadable_file", match=r"data\.encoding"):
        read_text(path)


@pytest.mark.parametrize(("encoding", "word"), PLAUSIBLE_WORDS)
def test_assumed_encoding_is_reported(tmp_path, encoding, word):
    path = tmp_path / "a.csv"
    write_short_file(path, word, encoding)
    with diagnostics.collect_findings() as findings:
        read_text(path)

    (finding,) = findings
    assert finding.code == "assumed_encoding"
    assert "data.encoding" in finding.next_step


@pytest.mark.parametrize(
    ("encoding", "cities"),
    [
        ("cp1250", ["Łódź", "Kraków", "Gdańsk"]),
        ("cp1251", ["Bern", "Москва", "Казань"]),
        ("cp1253", ["Αθήνα"]),
        ("gbk", ["北京市"]),
        ("shift_jis", ["東京", "おおさか"]),
    ],
)
def test_garbled_table_raises(tmp_path, encoding, cities):
    path = tmp_path / "rows.csv"
    with raises_user_error("unreadable_file", match=r"rows\.csv.*data\.encoding"):
        write_and_read_cities(path, cities, encoding)
    assert write_and_read_cities(path, cities, "utf-8") == cities


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize(
    "cities",
    [
        ["Genève", "Zürich", "España", "€"],
        ["Växjö", "Jyväskylä", "Ærø"],
        ["Größe", "“Köln”", "–"],
        ["été", "hiver"],
        ["déjà vu", "créée"],
        ["répété", "préféré"],
    ],
)
def test_western_table_is_decoded(tmp_path, encoding, cities):
    assert write_and_read_cities(tmp_path / "rows.csv", cities, encoding) == cities


def test_mixed_western_languages_are_decoded_as_cp1252(tmp_path):
    text = "où, 1ère élève, così è, informações, você, ¿Cuántos años?, nº 5, Größe, København, hääyö, Þórður, 5 m³/h\n"
    path = tmp_path / "a.txt"
    path.write_bytes(text.encode("cp1252"))
    assert read_text(path) == text
