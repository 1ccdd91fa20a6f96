"""Save a LightningModule that was trained in a user's Trainer as a bundle."""

from pathlib import Path

import torch
from torch import Tensor, nn

from end2_lightning import registry
from end2_lightning.artifacts.bundle import write_bundle
from end2_lightning.artifacts.manifest import check_bundle_directory
from end2_lightning.config import CalibrationConfig
from end2_lightning.data.dataset import Labelled
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.kind_inference import infer_kind_from_shape
from end2_lightning.data.numpy_files import validate_inputs
from end2_lightning.data.teacher_outputs import UserSplit
from end2_lightning.datamodule import TransferDataModule
from end2_lightning.deployment.ood_fitting import fit_ood_detector
from end2_lightning.ingestion.modalities import read_inputs
from end2_lightning.losses.method import Method
from end2_lightning.serving.graph import record_graph
from end2_lightning.serving.inference_model import InferenceModel, make_bundle
from end2_lightning.tasks.base import Task
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs, concatenate_batches
from end2_lightning.utils.process_state import configure_torch

TRACED_ROW_COUNT = 8
# The OOD detector is fitted on a sample of each split, within these bounds.
MIN_SAMPLED_ROWS = 200
MAX_SAMPLED_ROWS = 20_000
MAX_SAMPLED_ELEMENTS = 2**22


def save_module(
    net: nn.Module, method: Method, task: Task, data: TransferDataModule | None, directory: Path
) -> None:
    """Write a bundle that takes inputs as the user's Datasets return them, after their transforms.

    Args:
        net: The trained network, which is recorded as a `RecordedGraph`.
        method: The method that interprets its outputs.
        task: The fitted task.
        data: The data to which the OOD detector is fitted.
        directory: The output directory.

    Raises:
        UserError: If `data` is missing, or if the network takes a dict, has an output for each pixel or token, or
            cannot be traced.
    """
    if not isinstance(data, TransferDataModule):
        raise UserError(
            "save needs data to fit the OOD detector. Pass data=TransferDataModule(train_set, val=val_set).",
            code="missing_data",
        )
    if "train" not in data.sets:
        data.provider.open_datasets("fit")
    check_bundle_directory(directory)
    examples = data.sets["train"].read_sample(TRACED_ROW_COUNT)[0]
    if not isinstance(examples, Tensor):
        raise UserError(
            "A bundle takes one tensor, and these inputs are a dict. Keep the Lightning checkpoint.",
            code="unsupported_bundle",
        )

    with configure_torch():
        row_shape = validate_inputs(examples.detach().cpu(), "train").shape[1:]
        # The bundle must not accept image files, as their pixels would bypass the Dataset's transforms.
        input_kind = infer_kind_from_shape(row_shape, are_pixels=False)
        train, validation = _sample_train_and_validation(data, input_kind)
        input_kind = input_kind.with_fitted_state(train.inputs)

        network_spec, weights = record_graph(net, examples, input_kind.input_shape)
        _, _, model_name = registry.get_registered_name(type(method)).rpartition("/")
        bundle = make_bundle(
            model_name, task, input_kind, method, network_spec, [weights], variance_scales=[1.0]
        )
        model = InferenceModel(bundle)
        _check_output_shape(model, train.inputs[:1])

        if method.uses_features:
            train_inputs = _read_all_inputs(data.sets["train"], input_kind)
            model = InferenceModel(model.fit_method_tensors(train_inputs))
        bundle = fit_ood_detector(model, train, validation, CalibrationConfig.false_alarm_rate)
        write_bundle(directory, bundle)


def _sample_train_and_validation(
    data: TransferDataModule, input_kind: InputKind
) -> tuple[Labelled, Labelled]:
    """Sample both splits of `data`. Without a validation split, half of the training sample replaces it."""
    train = _sample_split(data.sets["train"], input_kind)
    if "val" in data.sets:
        return train, _sample_split(data.sets["val"], input_kind)

    train_indices, validation_indices = train.splitter.split_alternating()
    diagnostics.emit_warning(
        "no_validation_rows",
        "Without a val set, is_ood is fitted on training rows, and new rows will be flagged more often.",
    )
    return train[train_indices], train[validation_indices]


def _sample_split(split: UserSplit, input_kind: InputKind) -> Labelled:
    """Return a sample of `split` as raw inputs. The labels are placeholders, as the OOD detector does not read them."""
    row_count = max(MIN_SAMPLED_ROWS, MAX_SAMPLED_ELEMENTS // split.shape.numel())
    inputs = split.read_sample(min(MAX_SAMPLED_ROWS, row_count))[0]
    raw_inputs = read_inputs(input_kind, inputs.double(), split.name)
    return Labelled(raw_inputs, torch.zeros(len(inputs)))


def _read_all_inputs(split: UserSplit, input_kind: InputKind) -> Inputs:
    batches = []
    for inputs, _ in split.iterate_chunks():
        raw_inputs = read_inputs(input_kind, inputs.double(), "train")
        batches.append(raw_inputs[:])
    return concatenate_batches(batches)


def _check_output_shape(model: InferenceModel, raw_inputs: Inputs) -> None:
    network = model.networks[0]
    outputs = network(model.input_kind(raw_inputs))
    if outputs.ndim > 2:
        raise UserError(
            f"A bundle predicts once for each input, not for each pixel or token: the network's output has "
            f"{outputs.ndim} axes; expected 2. Keep the Lightning checkpoint.",
            code="unsupported_bundle",
        )
