"""`trainer.compile`: the step is one graph, members reuse it, and it is used only if it matches the eager step."""

from functools import partial

import pytest
import torch
from fake_gpu import FakeGpu
from helpers import TINY, TINY_IMAGES, merge_overrides, raises_user_error
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from end2_lightning.acceleration import compiled_loss
from end2_lightning.acceleration.compiled_loss import VERIFIED_STEP_COUNT, CompiledLoss
from end2_lightning.data.batch import Batch, BatchPlan
from end2_lightning.models.mlp import MLP, BatchedMLP
from end2_lightning.training.step_policy import should_compile_step

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")

IMAGES = merge_overrides(
    "data=cifar10",
    *TINY_IMAGES,
    "net.widths=[4]",
    "ensemble.size=3",
    "ensemble.batch_size=1000",
    "ensemble.epochs=3",
    "model.batch_size=1000",
    "model.epochs=3",
    "control=false",
    "trainer.precision=32",
)
SAMPLED = ["teacher.sample_size=2", "model.mixup=0.5", "augmentation.cutout=4"]
FALLBACK_MESSAGE = "runs eagerly"


@pytest.fixture
def use_backend(monkeypatch):
    """Return a function that replaces Inductor, whose C++ compilation takes a minute, by another backend."""
    real_compile = torch.compile
    torch.compiler.reset()

    def set_backend(backend):
        def compile_function(function, options, **arguments):
            return real_compile(function, backend=backend, **arguments)

        monkeypatch.setattr(torch, "compile", compile_function)

    yield set_backend
    torch.compiler.reset()


@pytest.mark.parametrize(
    "overrides",
    [
        ["net=speedrun", "net.residual=true", *SAMPLED],
        pytest.param(["model=end2"], marks=pytest.mark.slow),
        pytest.param(["model=end2_direct", *SAMPLED], marks=pytest.mark.slow),
        pytest.param(["model=prior_network"], marks=pytest.mark.slow),
    ],
)
def test_members_and_student_each_compile_one_graph(workspace, image_sets, use_backend, overrides):
    counter = CompileCounterWithBackend("eager")
    use_backend(counter)

    compiled = workspace.run_command(*IMAGES, *overrides, "trainer.compile=true")
    eager = workspace.run_command(*IMAGES, *overrides, "trainer.compile=false", "refresh=all")

    assert compiled.exit_code == 0, compiled.stderr
    assert FALLBACK_MESSAGE not in compiled.stdout
    assert counter.frame_count == 2
    assert compiled.results["nll"].tolist() == pytest.approx(
        eager.results["nll"].tolist(), abs=1e-4
    )


def compute_squared_loss(network, batch):
    losses = network(batch.inputs).square().mean().view(1, 1)
    return losses.sum(), losses


def make_batch():
    inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
    return Batch(inputs, is_auxiliary=torch.zeros(1, 8, dtype=torch.bool))


def test_verification_leaves_buffers_and_random_state_unchanged(use_backend):
    use_backend("eager")
    results = []
    for is_compiled in (False, True):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        compute_loss = partial(compute_squared_loss, network)
        if is_compiled:
            compute_loss = CompiledLoss(compute_loss, network)
        losses = [compute_loss(make_batch())[0].item() for _ in range(VERIFIED_STEP_COUNT + 1)]
        results.append((losses, network[1].running_mean.tolist()))

    assert compute_loss.is_enabled
    assert results[0] == results[1]


def test_verification_preserves_dropout_generators(use_backend):
    use_backend("eager")
    models = BatchedMLP([MLP((3,), output_size=2, dropout=0.5)])
    batch = Batch(torch.ones(1, 4, 3), is_auxiliary=torch.zeros(1, 4, dtype=torch.bool))

    def compute_loss(batch):
        losses = models(batch.inputs).square().mean((1, 2)).unsqueeze(1)
        return losses.sum(), losses

    models.seed_dropout([0])
    expected_loss, _ = compute_loss(batch)
    models.seed_dropout([0])
    loss, _ = CompiledLoss(compute_loss, models)(batch)

    assert loss == expected_loss


def compile_incorrectly(graph, example_inputs):
    return lambda *inputs: [2 * output for output in graph(*inputs)]


def fail_to_compile(graph, example_inputs):
    raise RuntimeError("no C++ compiler")


@pytest.mark.parametrize("backend", [compile_incorrectly, fail_to_compile])
def test_faulty_compilation_falls_back_to_eager_loss(use_backend, capsys, backend):
    use_backend(backend)
    network = nn.Linear(3, 2)
    compute_loss = partial(compute_squared_loss, network)

    loss, _ = CompiledLoss(compute_loss, network)(make_batch())

    assert loss == compute_loss(make_batch())[0]
    assert FALLBACK_MESSAGE in capsys.readouterr().out


def test_recompile_limit_falls_back_to_eager_loss(use_backend, monkeypatch, capsys):
    use_backend("eager")
    monkeypatch.setattr(compiled_loss, "MAX_VARIANT_COUNT", 0)
    network = nn.Linear(3, 2)
    compute_loss = partial(compute_squared_loss, network)

    loss, _ = CompiledLoss(compute_loss, network)(make_batch())

    assert loss == compute_loss(make_batch())[0]
    assert FALLBACK_MESSAGE in capsys.readouterr().out


def test_auto_compiles_only_where_run_repays_it(workspace, image_sets):
    with FakeGpu():
        plan = workspace.prepare_experiment(*IMAGES, "trainer=gpu", "trainer.devices=[0]")
    batch_plan = BatchPlan(48_000, 0, 1, 48, 10)
    decide = partial(should_compile_step, plan.students.spec, plan.resources, batch_plan)

    assert not decide(model_count=1)
    assert decide(model_count=10_000)


def test_compile_with_adversarial_training_is_rejected(workspace):
    plan = workspace.prepare_experiment(*TINY, "ensemble.adversarial=true", "trainer.compile=true")
    spec = plan.ensemble.teachers[0].spec
    with raises_user_error("unsupported_setting", match=r"trainer\.compile=true.*adversarial"):
        should_compile_step(spec, plan.resources, BatchPlan(1, 0, 1, 1, 1), 1)


@pytest.mark.gpu
def test_compiled_and_captured_training_matches_eager_training(workspace, image_sets):
    arguments = merge_overrides(*IMAGES, *SAMPLED, "ensemble.epochs=8", "model.epochs=8")
    arguments += ["trainer=gpu", "trainer.devices=[0]", "refresh=all"]

    fast = workspace.run_command(*arguments, "trainer.compile=true", "trainer.cuda_graphs=true")
    eager = workspace.run_command(*arguments)

    assert fast.exit_code == 0, fast.stderr
    assert FALLBACK_MESSAGE not in fast.stdout
    assert fast.results["nll"].tolist() == pytest.approx(eager.results["nll"].tolist(), abs=0.02)
