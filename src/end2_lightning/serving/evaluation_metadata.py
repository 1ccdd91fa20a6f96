"""The metadata with which `end2 evaluate` and `end2 compare` judge an ONNX file as they would its bundle.

It is that of bundle.json, without the network and the method. It has its own key, so a service never parses it.
"""

import json
from dataclasses import replace

from end2_lightning import registry
from end2_lightning.artifacts.bundle import BUNDLE_FORMAT, BundleMetadata
from end2_lightning.artifacts.migrations.bundles import migrate_bundle_metadata
from end2_lightning.config import CalibrationConfig
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.kind_inference import infer_kind_from_shape
from end2_lightning.data.reader import Reader
from end2_lightning.pretrained.text_input import TextInputKind
from end2_lightning.pretrained.text_reader import TextReader
from end2_lightning.serving.onnx_predictor import OnnxPredictor
from end2_lightning.tabular.input_kind import TableKind
from end2_lightning.tabular.table_reader import TableReader
from end2_lightning.tasks.multi_regression import MultiRegressionTask
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.stored_names import deserialize_record, serialize_record

EXPORT_AGAIN_HINT = "Write it again with `end2 export`, or name its run directory."


def build_evaluation_metadata(metadata: BundleMetadata, input_kind: InputKind) -> str:
    """Return the JSON text for a model with that `metadata` and `input_kind`. It names only built-in components."""
    kind_spec = {}
    for kind_class in type(input_kind).__mro__:
        name = registry.get_registered_name(kind_class)
        if registry.is_built_in(name):
            kind_spec = {registry.TARGET: name}
            break

    # The reader of the file itself lacks the statistics that determine the positions of a table's features.
    reader_spec = {}
    if isinstance(input_kind.reader, TableReader):
        reader_spec = _drop_term_weights(input_kind.reader).to_spec()
    reduced = replace(metadata, network={}, method={}, input_kind=kind_spec, reader=reader_spec)
    return json.dumps({"format": BUNDLE_FORMAT, **serialize_record(reduced)})


def _drop_term_weights(reader: TableReader) -> TableReader:
    """Return `reader` with one term for each text column. That keeps its number of scores, which are not monitored."""
    columns = []
    for column in reader.columns:
        terms = column.terms
        if terms is not None:
            terms = replace(
                terms,
                keys=terms.keys[:1],
                slot_count=1,
                inverse_document_frequencies=terms.inverse_document_frequencies[:1],
                weights=terms.weights[:1],
            )
        columns.append(replace(column, terms=terms))
    return replace(reader, columns=replace(reader.columns, columns=columns))


def read_evaluation_metadata(
    predictor: OnnxPredictor, source_name: str
) -> tuple[BundleMetadata, InputKind]:
    """Return the metadata of an exported file, and an input kind that can unpack its inputs but not encode them.

    Args:
        predictor: The loaded file.
        source_name: Its name in messages.

    Raises:
        UserError: If the metadata is damaged or too new.
    """
    text = predictor.evaluation_metadata
    if text is None:
        return _infer_metadata(predictor, source_name), _infer_input_kind(predictor.reader)
    try:
        stored = json.loads(text)
        version = stored.pop("format")
        if version > BUNDLE_FORMAT:
            raise UserError(
                f"{source_name} has bundle format {version}, which is newer than {BUNDLE_FORMAT}. "
                "Upgrade end2-lightning.",
                code="newer_format",
            )
        if version < BUNDLE_FORMAT:
            stored = migrate_bundle_metadata(stored, version)
        metadata = deserialize_record(BundleMetadata, stored)
        for spec in (metadata.reader, metadata.input_kind):
            if spec:
                registry.check_trusted(registry.list_targets(spec), source_name)

        reader = Reader.from_spec(metadata.reader) if metadata.reader else predictor.reader
        if not metadata.input_kind:
            return metadata, InputKind(reader)
        return metadata, registry.instantiate_spec(
            {**metadata.input_kind, "reader": reader}, "kind"
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{source_name} has damaged metadata. {EXPORT_AGAIN_HINT}", code="corrupt_export"
        ) from error


def _infer_metadata(predictor: OnnxPredictor, source_name: str) -> BundleMetadata:
    """Return the little that is known of a file of an earlier release, from its output signature."""
    signature = predictor.signature
    if signature.task == MultiRegressionTask.name:
        raise UserError(
            f"{source_name} is from an earlier release, and lacks the scales of its targets. {EXPORT_AGAIN_HINT}",
            code="unsupported_run_format",
        )
    return BundleMetadata(
        model_name="model",
        task=signature.task,
        classes=signature.classes,
        target_shift=0.0,
        target_scale=1.0,
        method={},
        network={},
        input_kind={},
        reader={},
        output_size=0,
        network_count=0,
        variance_scales=[],
        false_alarm_rate=CalibrationConfig.false_alarm_rate,
        coverage=signature.coverage,
    )


def _infer_input_kind(reader: Reader) -> InputKind:
    if isinstance(reader, TableReader):
        return TableKind(reader)
    if isinstance(reader, TextReader):
        return TextInputKind(reader)
    return replace(infer_kind_from_shape(reader.shape), reader=reader)
