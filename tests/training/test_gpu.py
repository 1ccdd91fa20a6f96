"""`trainer=gpu` on the simulated GPUs of `FakeGpu`."""

import copy
import functools
import gc
import inspect
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from fake_gpu import FakeGpu
from helpers import (
    TINY,
    TINY_HOLDOUT,
    TINY_IMAGES,
    make_loans_table,
    merge_overrides,
    raises_user_error,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import end2_lightning
from end2_lightning import soap
from end2_lightning.cache.store import Cache
from end2_lightning.data import sources
from end2_lightning.data.images import ImageKind
from end2_lightning.experiment.students import compute_teacher_outputs, train_students
from end2_lightning.modules import BaseModule
from end2_lightning.serving.inference_model import InferenceModel
from end2_lightning.teachers import deep_ensemble
from end2_lightning.teachers.ensemble import train_ensembles
from end2_lightning.train import prepare_experiment_from_config, run_experiment
from end2_lightning.training import checkpoints, time_estimation
from end2_lightning.utils import limits
from end2_lightning.utils.process_state import suppress_lightning_logs

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")

SMALL_NETWORK = ["net.width=8", "net.depth=1"]
SPIRAL = [*TINY, *SMALL_NETWORK, "ensemble.epochs=1", "model.epochs=1", "auxiliary.size=60"]
TABLE = [
    "data=table",
    "data.path=loans.csv",
    "data.target=rooms",
    "data.task=regression",
    "net=tabular",
    *TINY_HOLDOUT,
    "ensemble.steps=2",
    "model.steps=2",
    "auxiliary.synthetic_rows=50",
    *SMALL_NETWORK,
]
IMAGES = [
    "data=cifar10",
    *TINY_IMAGES,
    "data.train_size=60",
    "net.widths=[4]",
    "trainer.precision=32",
]
BYTES_PER_IMAGE = 10 * 10 * 3


@pytest.fixture
def gpu():
    """A simulated GPU. The test fails if any training step synchronizes it."""
    with FakeGpu() as simulated_gpu:
        yield simulated_gpu
    assert not simulated_gpu.step_synchronizations


@functools.cache
def compose_gpu_config(workspace, overrides):
    return workspace.compose_config(*merge_overrides(*overrides, "trainer=gpu"))


@pytest.fixture
def make_plan(shared_workspace, image_sets, tmp_path):
    """A function that prepares an experiment with `trainer=gpu`.

    Composing a config is slow, so keyword arguments such as `net={"width": 8}` update a cached one. The tests share a
    cache unless they pass a `cache_name`.
    """
    shutil.copytree(image_sets, shared_workspace.directory / "data", dirs_exist_ok=True)
    make_loans_table(120).to_csv(shared_workspace.directory / "loans.csv", index=False)

    def prepare_plan(*overrides, cache_name=None, **section_updates):
        config = copy.deepcopy(compose_gpu_config(shared_workspace, overrides))
        for section_name, values in section_updates.items():
            section = getattr(config, section_name)
            if not isinstance(section, dict):
                section = vars(section)
            section.update(values)
        cache_directory = shared_workspace.directory / "cache"
        if cache_name is not None:
            cache_directory = tmp_path / cache_name
        return prepare_experiment_from_config(config, Cache(cache_directory))

    return prepare_plan


def train_members(plan):
    train_ensembles([split.ensemble for split in plan.splits])


def train_and_predict(plan):
    """Run the stages that use the device, and return the first student's prediction for the test set."""
    train_members(plan)
    students_by_split = train_students(plan.students, compute_teacher_outputs(plan.students))
    first_student = students_by_split[plan.splits[0]][0]
    bundle = plan.students.build_bundle(plan.data, first_student)
    model = InferenceModel(bundle, plan.resources.hardware.device)
    return model.predict(plan.data.evaluation_inputs["test"]).get_tensors()


def assert_gpu_matches_cpu(gpu, make_plan, *overrides, **section_updates):
    gpu_prediction = train_and_predict(make_plan(*overrides, **section_updates))
    assert gpu.step_count
    with torch._C.DisableTorchFunction():
        cpu_plan = make_plan(*overrides, **section_updates, trainer={"accelerator": "cpu"})
        cpu_prediction = train_and_predict(cpu_plan)
    assert_close(gpu_prediction, cpu_prediction, atol=1e-4, rtol=1e-3)


def test_gpu_run_ignores_cpu_cache_and_exports(workspace):
    overrides = [*SPIRAL, "control=true", "calibration.temperature=true"]
    cpu_run = workspace.run_command(*overrides)
    with FakeGpu() as gpu:
        gpu_run = workspace.run_command(*overrides, "trainer=gpu")
        cached_run = workspace.run_command(*overrides, "trainer=gpu")
        assert (
            workspace.run_command(
                "export", f"run={gpu_run.directory}", "output=model.pt2"
            ).exit_code
            == 0
        )
    assert gpu_run.exit_code == 0
    assert gpu_run.trained_counts == (3, 1)
    assert cached_run.trained_counts == (0, 0)
    assert not gpu.step_synchronizations
    assert "From the cache" not in gpu_run.stdout
    run_record = json.loads((cached_run.directory / "run.json").read_text())
    assert run_record["hardware"]["gpu"] == "Fake GPU"
    pd.testing.assert_frame_equal(
        gpu_run.deterministic_results, cpu_run.deterministic_results, atol=1e-4
    )

    inputs = torch.randn(5, 2)
    exported_module = torch.export.load(workspace.directory / "model.pt2").module()
    expected = end2_lightning.load(gpu_run.directory).predict(inputs)["total_uncertainty"]
    np.testing.assert_allclose(exported_module(inputs)["total_uncertainty"], expected, atol=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        "model=end teacher=snapshots ensemble.size=2",
        "model=end2 temperature=annealed repeats=2 model.label_weight=1",
        "model=end2_proxy callbacks=early_stopping",
        "model=prior_network",
        "model=individual model.adversarial=true model.holdout=0.2 student_net=mlp student_net.batch_norm=true",
        "model=mc_dropout model.options.rule=brier",
    ],
)
def test_classification_method_matches_cpu(gpu, make_plan, overrides):
    assert_gpu_matches_cpu(gpu, make_plan, *SPIRAL, *overrides.split())


@pytest.mark.parametrize(
    "overrides",
    [
        "model=end",
        "model=end2",
        "model=end2_matched teacher=mixed teacher.max_trees=2",
        "model=mc_dropout",
    ],
)
def test_tabular_regression_method_matches_cpu(gpu, make_plan, overrides):
    model_updates = {"passes": 2, "optimizer": "adamw"}
    assert_gpu_matches_cpu(gpu, make_plan, *TABLE, *overrides.split(), model=model_updates)


def test_soap_matches_cpu_and_synchronizes_only_for_eigenvectors(make_plan):
    with FakeGpu() as gpu:
        assert_gpu_matches_cpu(gpu, make_plan, *TABLE, model={"optimizer": "soap"})
    source_lines, first_line = inspect.getsourcelines(soap._compute_eigenvectors)
    line_numbers = range(first_line, first_line + len(source_lines))
    assert gpu.step_synchronizations <= {f"{soap.__name__}:{number}" for number in line_numbers}


@pytest.mark.parametrize("augmentation", [{}, {"rotation": 10.0}, {"zoom": 1.5}])
def test_convnet_with_augmentation_matches_cpu(gpu, make_plan, augmentation):
    assert_gpu_matches_cpu(gpu, make_plan, *IMAGES, ensemble={"size": 1}, augmentation=augmentation)


def test_mixed_precision_image_run_has_finite_metrics(gpu, make_plan, tmp_path, monkeypatch):
    monkeypatch.setattr(time_estimation, "MIN_MULTIPLICATIONS_FOR_ESTIMATE", 0)
    monkeypatch.setattr(
        ImageKind, "shift_corruptions", {"noise": ImageKind.shift_corruptions["noise"]}
    )
    monkeypatch.setattr("end2_lightning.experiment.evaluation.SHIFT_STRENGTHS", [0, 1])
    plan = make_plan(*IMAGES, trainer={"precision": "auto"}, evaluation={"shift": True})
    run_experiment(plan, tmp_path / "run")
    for file_name, row_count in (("results.csv", 4), ("shift.csv", 8)):
        nll = pd.read_csv(tmp_path / "run" / file_name)["nll"]
        assert len(nll) == row_count
        assert np.isfinite(nll).all()


def test_cache_key_uses_resolved_precision(make_plan):
    def get_member_key(capability, precision):
        with FakeGpu(capability=capability):
            plan = make_plan(*IMAGES, trainer={"precision": precision})
            return plan.ensemble.teachers[0].key.name

    bf16_key = get_member_key((8, 0), "bf16-mixed")
    float32_key = get_member_key((8, 0), "32")
    assert bf16_key != float32_key
    assert get_member_key((8, 0), "auto") == bf16_key
    assert get_member_key((7, 5), "auto") == float32_key


def test_cache_key_covers_forced_graph_but_not_compilation(make_plan):
    def get_member_key(**trainer_options):
        with FakeGpu():
            plan = make_plan(*IMAGES, trainer=trainer_options)
            return plan.ensemble.teachers[0].key.name

    default_key = get_member_key(compile="auto")
    assert get_member_key(compile=True) == default_key
    assert get_member_key(compile=False, cuda_graphs=False) == default_key
    assert get_member_key(cuda_graphs=True) != default_key


def test_peak_memory_is_independent_of_ensemble_size(make_plan, monkeypatch):
    monkeypatch.setattr("end2_lightning.teachers.ensemble.VALUES_PER_CHUNK", 600)
    peak_bytes = {}
    gc.disable()  # In a real run, a reference cycle may not be collected for a long time.
    try:
        for size in (2, 4):
            with FakeGpu() as gpu:
                train_and_predict(make_plan(*IMAGES, ensemble={"size": size}, cache_name=str(size)))
            peak_bytes[size] = gpu.peak_bytes
    finally:
        gc.enable()
    assert abs(peak_bytes[4] - peak_bytes[2]) < BYTES_PER_IMAGE


@pytest.mark.parametrize("is_in_memory", [True, False])
def test_inputs_are_uploaded_once_for_all_members_and_views(
    gpu, make_plan, tmp_path, monkeypatch, is_in_memory
):
    plan = make_plan(*IMAGES)
    train_members(plan)
    plan.resources.cache = Cache(tmp_path)
    data = plan.data
    if not is_in_memory:
        vars(data)["training_inputs"] = sources.SubsetSource(data.training_inputs, torch.arange(60))
    monkeypatch.setattr("end2_lightning.data.input_kind.VALUES_PER_GPU_CHUNK", 30 * BYTES_PER_IMAGE)
    plan.ensemble.compute_outputs(data.training_inputs[:1])  # This moves the network to the GPU.
    initial_bytes = gpu.allocated_bytes
    gpu.uploads.clear()
    gpu.synchronizations.clear()

    training_outputs, auxiliary_outputs = plan.ensemble.get_transfer_outputs(view_count=2)[0]
    image_uploads = [upload for upload in gpu.uploads if upload.dtype == torch.uint8]
    uploaded_row_count = sum(upload.shape[0] for upload in image_uploads)
    assert uploaded_row_count == training_outputs.row_count + auxiliary_outputs.row_count
    assert gpu.allocated_bytes == initial_bytes

    # Besides uploading inputs and weights, there is one download for each of 2 members, 2 views and 2 input sets.
    uploading_modules = (sources.__name__, deep_ensemble.__name__)
    downloads = [
        event for event in gpu.synchronizations if not event.location.startswith(uploading_modules)
    ]
    assert len(downloads) == 2 * 2 * 2


def test_oversized_inputs_are_uploaded_per_batch(gpu, make_plan, monkeypatch):
    monkeypatch.setattr(sources, "MAX_GPU_MEMORY_FRACTION", 0)
    assert_gpu_matches_cpu(gpu, make_plan, *IMAGES, ensemble={"size": 1, "batch_size": 30})
    image_uploads = [
        upload for upload in gpu.uploads if upload.is_in_step and upload.dtype == torch.uint8
    ]
    assert [upload.shape[0] for upload in image_uploads[:2]] == [30, 30]


def test_targets_are_computed_on_gpu_at_each_temperature(gpu, make_plan):
    plan = make_plan(
        *SPIRAL, "model=end2", "temperature=annealed", "repeats=2", model={"epochs": 3}
    )
    method = plan.students.spec.method
    compute_targets = method.targets
    device_types = set()
    temperatures = set()

    def record_call(teacher, temperature):
        device_types.add(teacher.device.type)
        temperatures.add(temperature)
        return compute_targets(teacher, temperature)

    method.targets = record_call
    train_and_predict(plan)
    assert device_types == {"cuda"}
    assert len(temperatures) > 1


@pytest.mark.parametrize(
    ("overrides", "ensemble"), [(SPIRAL, {"holdout": 0.1}), (IMAGES, {"size": 1})]
)
def test_training_resumes_exactly(gpu, make_plan, monkeypatch, capsys, overrides, ensemble):
    start_epoch = BaseModule.on_train_epoch_start

    def interrupt_second_epoch(module):
        if module.current_epoch == 1:
            raise KeyboardInterrupt
        start_epoch(module)

    def train_and_get_key(cache_name):
        plan = make_plan(
            *overrides,
            ensemble=ensemble | {"epochs": 2},
            net={"dropout": 0.1},
            cache_name=cache_name,
        )
        train_members(plan)
        return plan.ensemble.key.name  # It hashes the members' weights.

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(BaseModule, "on_train_epoch_start", interrupt_second_epoch)
        train_and_get_key("interrupted")
    assert train_and_get_key("interrupted") == train_and_get_key("uninterrupted")
    assert "after epoch 1 of 2" in capsys.readouterr().out


@pytest.mark.parametrize("use_cache", [True, False])
def test_user_trainer_fits_tests_and_saves_on_gpu(tmp_path, use_cache):
    inputs = torch.randn(60, 2)
    dataset = TensorDataset(inputs, (inputs[:, 0] > 0).long())
    members = [nn.Linear(2, 2), nn.Linear(2, 2)]
    cache = tmp_path if use_cache else None
    with FakeGpu() as gpu, suppress_lightning_logs():
        data = end2_lightning.TransferDataModule(
            dataset, members, val=dataset, test=dataset, batch_size=20, cache=cache
        )
        module = end2_lightning.EnD2Module(nn.Linear(2, 3), classes=2)
        trainer = pl.Trainer(
            accelerator="cuda",
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(module, data)
        assert np.isfinite(trainer.test(module, data, verbose=False)[0]["test/nll"])
        assert gpu.step_count == 3
        if not use_cache:
            return

        # Lightning initializes its logged metrics in the first step.
        assert not [
            event for event in gpu.synchronizations if event.is_in_step and event.step_index > 0
        ]
        module.cuda().save(tmp_path / "bundle")
        actual = end2_lightning.load(tmp_path / "bundle").predict(inputs)["total_uncertainty"]
        expected = module(inputs.cuda()).total.detach().cpu()
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_job_uses_only_its_assigned_gpu(make_plan):
    with FakeGpu(count=2) as gpu:
        train_and_predict(make_plan(*SPIRAL, trainer={"devices": [1]}, cache_name="empty"))
    assert gpu.used_indices == {1}


def test_memory_estimate_rejects_oversized_job(make_plan):
    pattern = r"ensemble.batch_size=.* more than GPU 0 \(Fake"
    with FakeGpu(total_bytes=10**6), raises_user_error("out_of_memory", pattern):
        make_plan(*SPIRAL, net={"width": 256, "depth": 3})


def test_allocation_failure_becomes_user_error(make_plan, tmp_path):
    pattern = r"GPU 0 \(Fake GPU, 17.2 GB\) ran out of memory"
    with FakeGpu() as gpu, raises_user_error("out_of_memory", pattern):
        gpu.allocated_bytes = gpu.total_bytes - 100  # Another program holds this memory.
        run_experiment(make_plan(*SPIRAL, cache_name="empty"), tmp_path / "run")


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (12, 0)])
def test_supported_compute_capability_is_accepted(make_plan, capability):
    with FakeGpu(capability=capability):
        assert make_plan(*SPIRAL).resources.hardware.gpu_indices == [0]


@pytest.mark.parametrize("major", [6, 7])
def test_unsupported_compute_capability_raises_before_training(make_plan, major):
    pattern = rf"\(Tesla\) has compute capability {major}.0, .* sm_75"
    with (
        FakeGpu(capability=(major, 0), name="Tesla"),
        raises_user_error("unsupported_device", pattern),
    ):
        make_plan(*SPIRAL)


@pytest.mark.parametrize(
    ("process_cgroups", "limit_path"),
    [
        ("0::/slurm/job_7/step_0/task_0", "slurm/job_7/memory.max"),
        ("5:cpu:/\n4:memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes"),
        ("0::/", "memory.max"),
    ],
)
def test_memory_limit_reads_cgroup_of_process(tmp_path, monkeypatch, process_cgroups, limit_path):
    files = {
        "process_cgroups": process_cgroups,
        limit_path: "1000000\n",
        "slurm/job_7/step_0/task_0/memory.max": "max",
        "slurm/job_8/memory.max": "5",
    }
    for name, text in files.items():
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "PROCESS_CGROUP_FILE", tmp_path / "process_cgroups")
    assert limits.get_memory_limit() == 10**6
