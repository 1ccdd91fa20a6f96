"""Convert the metadata of an exported file of formats 2 and 3 to format 4."""

from typing import Any

from end2_lightning.artifacts.migrations.readers import add_reader_defaults, pop_reader_spec
from end2_lightning.utils.errors import UserError


def migrate_export_metadata(stored: dict[str, Any], source_name: str) -> dict[str, Any]:
    """Return the `stored` metadata of the exported file `source_name` in the current format.

    Raises:
        UserError: If the file has format 1, which does not describe its reader.
    """
    if stored["format"] == 1:
        raise UserError(
            f"{source_name} has export format 1, which does not describe how to read raw inputs. It still runs in "
            "onnxruntime; to load it here, write it again with `end2 export`.",
            code="unsupported_run_format",
        )
    metadata = dict(stored)
    if stored["format"] == 2:
        metadata["reader"] = pop_reader_spec(metadata, metadata.get("reader"))
    metadata["reader"] = add_reader_defaults(metadata["reader"])
    return metadata
