"""Result files are safe to open: CSV cells are never formulas, and .npz files hold no pickles."""

import numpy as np
import pandas as pd
import pytest

from end2_lightning.artifacts.run_directory import read_table, write_table, write_table_chunks
from end2_lightning.utils.file_io import write_arrays

PLAIN_TEXTS = [
    "-5 to 0",
    "-10 to -5",
    "+3°C",
    "-5% to 0%",
    "-5 to 0 (cold)",
    "-5|-3",
    "-5..0",
    "-1e-5",
    "-0,5",
    "-",
    "++",
]
FORMULAS = [
    "=1+1",
    "@SUM(A1)",
    "-A1",
    "+A1",
    "-5+A1",
    "-5 - 3",
    "-1e5+A1",
    "-5%*A1",
    "-1x|'y'!A0",
    "-1:1",
    "\t=1",
]


def test_write_table_chunks_escapes_only_formulas(tmp_path):
    path = tmp_path / "table.csv"
    write_table_chunks(path, [pd.DataFrame({"method": PLAIN_TEXTS + FORMULAS})])
    escaped_formulas = [f"'{formula}" for formula in FORMULAS]
    assert pd.read_csv(path)["method"].tolist() == PLAIN_TEXTS + escaped_formulas


def test_table_round_trip_preserves_texts(tmp_path):
    path = tmp_path / "table.csv"
    texts = [*PLAIN_TEXTS, *FORMULAS, "'-5 to 0", "'quoted'"]
    write_table(path, pd.DataFrame({"method": texts}))
    assert read_table(path)["method"].tolist() == texts


def test_read_table_unescapes_cells_of_earlier_release(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("method\n'-5 to 0\n'+1\n")
    assert read_table(path)["method"].tolist() == ["-5 to 0", "+1"]


def test_write_arrays_accepts_numpy_keywords_as_names(tmp_path):
    path = tmp_path / "arrays.npz"
    # `allow_pickle` and `file` are parameters of `np.savez`.
    expected = {"x": [0, 1, 2], "allow_pickle": [3], "file": [4]}
    write_arrays(path, {name: np.array(values) for name, values in expected.items()})
    assert {name: array.tolist() for name, array in np.load(path).items()} == expected


def test_write_arrays_raises_on_object_array(tmp_path):
    with pytest.raises(ValueError, match="pickle"):
        write_arrays(tmp_path / "arrays.npz", {"x": np.array([{}])})
