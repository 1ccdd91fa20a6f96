"""Turn a trained model into the saved model: fit its OOD detector, run it on the held-out rows, and calibrate it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from end2_lightning.artifacts.bundle import Bundle
from end2_lightning.artifacts.deployment_record import DeploymentRecord
from end2_lightning.config import ExperimentConfig
from end2_lightning.data.dataset import Labelled
from end2_lightning.data.sources import Source
from end2_lightning.deployment.drift import fit_drift_reference
from end2_lightning.deployment.ood_calibration import UncalibratedOutputs
from end2_lightning.deployment.ood_fitting import DetectorRunner
from end2_lightning.experiment.cross_validation import Split
from end2_lightning.experiment.held_out_calibration import calibrate_model
from end2_lightning.experiment.held_out_outputs import (
    CorruptedOutputs,
    FoldOutputs,
    HeldOutOutputs,
    drop_inputs,
)
from end2_lightning.experiment.serving_costs import measure_serving_costs
from end2_lightning.experiment.validation import get_held_out_status
from end2_lightning.serving.inference_model import InferenceModel
from end2_lightning.utils.devices import CPU
from end2_lightning.utils.diagnostics import Finding
from end2_lightning.utils.named_inputs import Inputs

MAX_IN_SAMPLE_ROW_COUNT = 2000


@dataclass(frozen=True)
class PostprocessingResult:
    """The model as it is saved, with its measurements.

    Attributes:
        bundle: The model, or None if the run has no model to save.
        record: The `deployment` entry of run.json.
        metrics: Further columns for this model's row of results.csv.
        findings: The findings of the calibration and of the decision rule.
        held_out_outputs: The outputs on which the model was calibrated.
    """

    bundle: Bundle | None
    record: DeploymentRecord = field(default_factory=DeploymentRecord)
    metrics: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    held_out_outputs: HeldOutOutputs | None = None


def fit_postprocessing(
    bundles: Mapping[Split, Bundle], split: Split, config: ExperimentConfig
) -> PostprocessingResult:
    """Turn a trained model into the saved model, and measure it.

    Args:
        bundles: The model on `split` and on each of its folds. It is empty if there is no model to save.
        split: The data and its ensemble.
        config: Supplies the sections `calibration`, `decision` and `evaluation`.
    """
    if not bundles:
        return PostprocessingResult(None)
    dataset = split.data.dataset
    model = InferenceModel(bundles[split], split.ensemble.device)
    outputs = _compute_held_out_outputs(model, bundles, split, config)
    result = calibrate_model(model.bundle, outputs, config)

    bundle = result.bundle
    if dataset.is_user_data:
        test_rows = result.test_rows
        input_kind = model.input_kind.to(CPU)
        reference = fit_drift_reference(
            input_kind, dataset.train, test_rows.dataset, test_rows.output_columns
        )
        if reference is not None:
            bundle = bundle.replace_metadata(drift_reference=reference.to_json())
    result.record.serving_costs = measure_serving_costs(split.data, split.ensemble, bundles[split])
    return PostprocessingResult(bundle, result.record, result.metrics, result.findings, outputs)


def _compute_held_out_outputs(
    model: InferenceModel, bundles: Mapping[Split, Bundle], split: Split, config: ExperimentConfig
) -> HeldOutOutputs:
    """Fit the OOD detectors of the saved `model` and of the folds' `bundles`, and run all of them on their rows."""
    dataset = split.data.dataset
    held_out_rows, test_rows = _select_calibration_rows(split)
    # With cross-validation, the saved model was trained on the held-out rows.
    validation_rows = dataset.train[:0] if split.folds else held_out_rows
    runner = DetectorRunner.fit(model, dataset.train, validation_rows)

    fold_outputs = []
    for fold_index, fold in enumerate(split.folds):
        fold_model = InferenceModel(bundles[fold], fold.ensemble.device)
        fold_outputs.append(_compute_fold_outputs(fold_model, split, fold_index, runner))

    training_prediction = None
    # A single member has no knowledge uncertainty.
    if split.folds and all(len(fold.ensemble.members) > 1 for fold in split.folds):
        training_prediction = runner.compute_outputs(_sample_training_inputs(split)).prediction

    test = _compute_optional_outputs(runner, test_rows.inputs)
    ood = None
    if test is not None:
        ood = _compute_optional_outputs(runner, dataset.ood)
    corrupted = []
    if ood is None and all(fold.ood is None for fold in fold_outputs):
        for description, inputs in runner.corrupt_inputs(held_out_rows.inputs):
            corrupted.append(CorruptedOutputs(description, runner.compute_outputs(inputs)))

    return HeldOutOutputs(
        status=get_held_out_status(config, split),
        is_user_data=dataset.is_user_data,
        detector=runner.detector,
        detector_sample=runner.sample,
        held_out_rows=drop_inputs(held_out_rows),
        held_out=runner.compute_outputs(held_out_rows.inputs),
        test_rows=drop_inputs(test_rows),
        test=test,
        ood=ood,
        corrupted=corrupted,
        folds=fold_outputs,
        training_prediction=training_prediction,
    )


def _select_calibration_rows(split: Split) -> tuple[Labelled, Labelled]:
    """Return the rows of `split` to calibrate on, and the test rows that are not among them."""
    dataset = split.data.dataset
    ensemble = split.ensemble
    test = dataset.test
    if split.folds:
        return split.labeled_rows["val"], test
    if ensemble.has_seen_validation_rows and not ensemble.is_in_sample and len(test) > 1:
        # Only the test rows are new to a pretrained teacher, so half of them replace the validation rows.
        calibration_indices, test_indices = test.splitter.split_halves()
        return test[calibration_indices], test[test_indices]
    if len(dataset.validation) == 0:
        return dataset.train[:MAX_IN_SAMPLE_ROW_COUNT], test
    return dataset.validation, test


def _compute_fold_outputs(
    model: InferenceModel, split: Split, fold_index: int, saved_runner: DetectorRunner
) -> FoldOutputs:
    """Run the `model` of one fold of `split`. The other folds' rows calibrate it, and its own rows test it.

    With a single fold, half of its rows calibrate the model and the other half test it.
    """
    fold = split.folds[fold_index]
    dataset = fold.data.dataset
    held_out_rows = split.labeled_rows["val"]
    fold_sizes = [len(other_fold.data.dataset.test) for other_fold in split.folds]
    fold_ids = torch.repeat_interleave(torch.tensor(fold_sizes))
    row_indices = (fold_ids == fold_index).nonzero()[:, 0]
    calibration_indices = (fold_ids != fold_index).nonzero()[:, 0]
    test_indices = torch.arange(len(row_indices))
    if len(calibration_indices) == 0:
        calibration_indices = row_indices
        if len(row_indices) > 1:
            calibration_indices, test_indices = held_out_rows.splitter.split_halves()

    runner = DetectorRunner.fit(model, dataset.train, dataset.train[:0], len(split.folds))
    training_inputs = _sample_training_inputs(fold)
    ood = None
    if split.is_cross_tested:
        ood = _compute_optional_outputs(runner, dataset.ood)
    return FoldOutputs(
        detector_sample=runner.sample,
        row_indices=row_indices,
        held_out=runner.compute_outputs(dataset.test.inputs),
        test_indices=test_indices,
        calibration_indices=calibration_indices,
        calibration_prediction=model.predict(held_out_rows[calibration_indices].inputs),
        training=runner.compute_outputs(training_inputs),
        saved_model_training=saved_runner.compute_outputs(training_inputs),
        ood=ood,
    )


def _compute_optional_outputs(
    runner: DetectorRunner, inputs: Tensor | Source | None
) -> UncalibratedOutputs | None:
    if inputs is None or len(inputs) == 0:
        return None
    return runner.compute_outputs(inputs)


def _sample_training_inputs(split: Split) -> Inputs:
    """Return at most `MAX_IN_SAMPLE_ROW_COUNT` evenly spaced training inputs of `split`."""
    sample = split.data.training_inputs.sample
    stride = math.ceil(len(sample) / MAX_IN_SAMPLE_ROW_COUNT)
    return sample[::stride]
