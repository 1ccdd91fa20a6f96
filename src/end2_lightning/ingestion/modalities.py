"""Select the `Ingestor` of an input kind."""

from collections.abc import Sequence

from torch import Tensor

from end2_lightning.data.arrays import RowKind
from end2_lightning.data.images import ImageKind
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.reader import DEFAULT_ARRAY_SUFFIXES
from end2_lightning.data.sources import Source
from end2_lightning.ingestion.image_ingestor import ImageIngestor
from end2_lightning.ingestion.ingestor import Ingestor, RowIngestor
from end2_lightning.ingestion.table_ingestor import TableIngestor
from end2_lightning.ingestion.text_ingestor import TextIngestor
from end2_lightning.pretrained.text_input import TextInputKind
from end2_lightning.tabular.input_kind import TableKind


def create_ingestor(input_kind: InputKind) -> Ingestor:
    """Return the ingestor for the modality of `input_kind`. A custom `InputKind` gets the default for arrays."""
    match input_kind:
        case TableKind():
            return TableIngestor(input_kind)
        case RowKind():
            return RowIngestor(input_kind)
        case ImageKind():
            return ImageIngestor(input_kind)
        case TextInputKind():
            return TextIngestor(input_kind)
        case _:
            return Ingestor(input_kind)


def read_inputs(
    input_kind: InputKind,
    x: object,
    source_name: str = "x",
    suffixes: Sequence[str] = DEFAULT_ARRAY_SUFFIXES,
) -> Tensor | Source:
    """Return the raw rows [N, ...] of a file or an object.

    Args:
        input_kind: The input kind, whose reader parses `x`.
        x: A path, or an object that the reader accepts.
        source_name: The name of an object in messages.
        suffixes: The suffixes of the array `x<suffix>` to look for in an .npz file, in order.
    """
    ingestor = create_ingestor(input_kind)
    return ingestor.read_inputs(x, source_name, suffixes)
