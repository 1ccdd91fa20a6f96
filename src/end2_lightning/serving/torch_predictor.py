"""Predict with a bundle through torch, and save or export it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from end2_lightning.artifacts.bundle import (
    Bundle,
    make_corrupt_bundle_error,
    read_bundle,
    write_bundle,
)
from end2_lightning.artifacts.manifest import check_bundle_directory, read_input_paths
from end2_lightning.serving.inference_model import InferenceModel
from end2_lightning.serving.output_format import OutputArrays
from end2_lightning.serving.predictor import BasePredictor, OutputSignature, concatenate_outputs
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs
from end2_lightning.utils.process_state import GLOBAL_STATE_LOCK

if TYPE_CHECKING:
    from end2_lightning.serving.quantization import QuantizationReport


class Predictor(BasePredictor):
    """Predicts through torch. `load` and `distill` return one.

    Args:
        bundle: The saved model.
        results: The content of results.csv, which `distill` sets.
        directory: The directory from which `bundle` was read, if any.
    """

    def __init__(
        self, bundle: Bundle, results: pd.DataFrame | None = None, directory: Path | None = None
    ) -> None:
        self._directory = directory
        self.results = results
        self.model = InferenceModel(bundle)

        metadata = bundle.metadata
        ood_reasons = []
        if metadata.ood_detector:
            ood_reasons = metadata.ood_detector["reasons"]
        signature = OutputSignature(metadata.task, metadata.classes, metadata.coverage, ood_reasons)
        super().__init__(signature, self.model.input_kind.reader)

    def __reduce__(self) -> tuple[type, tuple[Bundle, pd.DataFrame | None]]:
        """Pickle only the bundle and the results, from which the rest is rebuilt."""
        return type(self), (self.model.bundle, self.results)

    @classmethod
    def from_path(cls, path: Path, trust: bool) -> Predictor:
        """Open the run directory or bundle directory `path`. With `trust`, it may name code outside this package."""
        bundle = read_bundle(path, trust)
        try:
            return cls(bundle, directory=path.absolute())
        except (RuntimeError, LookupError, TypeError, ValueError) as error:
            reason = "its weights do not fit the model that it describes"
            raise make_corrupt_bundle_error(path, reason) from error

    @torch.inference_mode()
    def compute_outputs(self, inputs: Inputs) -> OutputArrays:
        # A table's features take many times the memory of its codes, so `inputs` is unpacked in chunks.
        chunks = []
        for row_slice in self.model.iterate_chunks(inputs):
            raw_inputs, missing_mask = self.model.input_kind.unpack_arrays(inputs[row_slice])
            columns = self.model.compute_chunk_outputs(raw_inputs, missing_mask)
            chunks.append({name: tensor.numpy() for name, tensor in columns.items()})
        return concatenate_outputs(chunks)

    def read_training_sample(self) -> Inputs | None:
        """Return the first chunk of the run's training file, or None if that is no longer readable."""
        if self._directory is None:
            return None
        training_path = read_input_paths(self._directory).get("data.path")
        if not training_path:
            return None

        try:
            with diagnostics.suppress_findings():
                first_chunk = next(self.reader.iterate_chunks(training_path), None)
        except UserError:
            return None
        return None if first_chunk is None else first_chunk.inputs

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the bundle to the directory `folder`, which `load` can open."""
        directory = Path(folder)
        check_bundle_directory(directory)
        write_bundle(directory, self.model.bundle)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        inputs: str = "single",
        quantize: str | None = None,
        input: Any = None,
        **reading: Any,
    ) -> QuantizationReport | None:
        """Export the model to one file, which is verified against the model before it is written.

        If the verdict of its run was not to ship, the warning `not_to_ship` says so.

        Args:
            path: The output file, whose suffix is .onnx or .pt2.
            inputs: `single` for one input tensor, or `columns` for an ONNX file that takes a table's columns by name.
            quantize: `int8` quantizes an ONNX file. It requires `input`.
            input: Representative rows, in any form that `predict` takes. They replace the run's training rows in the
                verification.
            **reading: The parse options of `input`, as in `predict`.

        Returns:
            With `quantize`, a report of how the outputs changed, which is also printed. Otherwise None.
        """
        from end2_lightning.deployment.reference_metrics import load_reference_metrics
        from end2_lightning.serving.export import export_model

        reference_metrics = load_reference_metrics(self.model.metadata, self._directory)
        # The exporters patch torch and redirect sys.stderr.
        with GLOBAL_STATE_LOCK:
            report = export_model(self, Path(path), inputs, quantize, input, reading)

        if reference_metrics is not None and reference_metrics.rejection_message:
            message = (
                f'The verdict on the exported model was: "{reference_metrics.rejection_message}"'
            )
            diagnostics.emit_warning("not_to_ship", message, "See its report before you deploy it.")
        return report
