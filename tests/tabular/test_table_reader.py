"""The table reader accepts the data frames of any library, and never treats a string as a path."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import make_loans_table, raises_user_error
from table_helpers import fit_csv
from torch.testing import assert_close

from end2_lightning.ingestion.modality_inference import prepare_in_memory_inputs
from end2_lightning.pretrained.image_reader import ImageReader
from end2_lightning.tabular.array_reader import ArrayReader
from end2_lightning.tabular.input_kind import TableKind

LOANS = make_loans_table(200)
FRAME_CONVERTERS = {
    "Arrow": pa.Table.from_pandas,
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
}


@pytest.mark.parametrize("library", FRAME_CONVERTERS)
def test_non_pandas_frame_is_matched_by_name(tmp_path, library):
    convert_frame = FRAME_CONVERTERS[library]
    fitted = fit_csv(tmp_path / "a.csv", LOANS)
    frame = LOANS.assign(opened=pd.to_datetime(LOANS["opened"]).dt.date)
    reversed_frame = convert_frame(frame.iloc[:, ::-1])

    reader = TableKind.from_columns(fitted.schema).reader
    (chunk,) = reader.iterate_chunks(reversed_frame)
    assert_close(fitted.schema.feature_map(chunk.inputs), fitted.features)

    input_kind, inputs = prepare_in_memory_inputs(
        {"x": convert_frame(LOANS), "x_test": reversed_frame}
    )
    assert type(input_kind) is TableKind
    assert list(inputs["x_test"]) == list(LOANS)


def test_readers_reject_string_path(tmp_path):
    path = tmp_path / "a.csv"
    table_reader = TableKind.from_columns(fit_csv(path, LOANS).schema).reader
    for reader in (table_reader, ArrayReader((7,)), ImageReader((8, 8, 3))):
        with raises_user_error("invalid_input_type", match=r"^x is a string.*pathlib\.Path"):
            next(reader.iterate_chunks(str(path)))

    chunk = next(table_reader.iterate_chunks(path))
    assert len(chunk.inputs) == 200
