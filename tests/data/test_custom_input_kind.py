"""A custom `InputKind`, from training to export: waveforms that are encoded as a spectrum and a loudness."""

import numpy as np
import pytest
import torch
from torch import nn

import end2_lightning
from end2_lightning import Dataset, InputKind, Labelled, Named, UserError

SAMPLE_COUNT = 32
CLASS_NAMES = ["low", "high"]


class WaveformKind(InputKind):
    display_name = "waveforms"

    def fit(self, sample):
        return {"level": sample.float().square().mean().sqrt()}

    def encode(self, raw):
        """Encode the waveforms `raw` [B, 32] as a log power spectrum [B, 16] and a loudness [B, 1]."""
        waves = raw / self.state["level"]
        times = torch.arange(SAMPLE_COUNT)
        frequencies = torch.arange(SAMPLE_COUNT // 2)
        angles = times.outer(frequencies).to(waves) * (2 * torch.pi / SAMPLE_COUNT)
        real = waves @ angles.cos()
        imaginary = waves @ angles.sin()
        power = real.square() + imaginary.square()
        loudness = waves.square().mean(1, keepdim=True)
        return Named(spectrum=(1 + power).log(), loudness=loudness)

    def corrupted(self, sample, checks, generator):
        yield "a constant signal", torch.full_like(sample, 9.0)


class ToneClassifier(nn.Module):
    def __init__(self, input_shape, output_size):
        super().__init__()
        feature_count = input_shape["spectrum"][0] + input_shape["loudness"][0]
        self.hidden = nn.Linear(feature_count, 16)
        self.head = nn.Linear(16, output_size)

    def forward(self, inputs):
        features = torch.cat([inputs["spectrum"], inputs["loudness"]], 1)
        return self.head(self.hidden(features).relu())


def draw_tones(row_count, seed):
    """Return noisy low and high tones. Their phase is random, so no single sample reveals the class."""
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % 2
    frequencies = np.where(labels, 9, 3)
    angles = np.outer(frequencies, np.arange(SAMPLE_COUNT)) * 2 * np.pi / SAMPLE_COUNT
    phases = rng.uniform(0, 2 * np.pi, (row_count, 1))
    noise = rng.normal(0, 0.2, angles.shape)
    waves = np.sin(angles + phases) + noise
    return Labelled(torch.from_numpy(waves).float(), torch.from_numpy(labels))


def load_tones(config, data_directory):
    train = draw_tones(400, seed=0)
    validation = draw_tones(200, seed=1)
    test = draw_tones(200, seed=2)
    return Dataset(CLASS_NAMES, train, validation, test, kind=WaveformKind)


@pytest.fixture(scope="module")
def run(shared_workspace):
    configs_by_group = {
        "data": f"_target_: {__name__}.load_tones\nname: tones\n",
        "net": f"_target_: {__name__}.ToneClassifier\n",
    }
    for group, content in configs_by_group.items():
        group_directory = shared_workspace.directory / "conf" / group
        group_directory.mkdir(parents=True)
        (group_directory / "tones.yaml").write_text(content)
    result = shared_workspace.run_command(
        "--config-dir=conf",
        "data=tones",
        "net=tones",
        "ensemble.size=3",
        "ensemble.epochs=10",
        "model.epochs=10",
        "auxiliary.synthetic_rows=800",
    )
    assert result.exit_code == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def model(run):
    return end2_lightning.load(run.directory, trust=True)


@pytest.fixture
def mixed_waves():
    """Ten in-distribution waveforms, and ten that are far too loud."""
    waves = draw_tones(20, seed=4).inputs
    waves[10:] *= 20
    return waves


def test_run_trains_all_members(run):
    member_count, _ = run.trained_counts
    assert member_count == 3


def test_report_uses_custom_corruptions(run):
    report = (run.directory / "report.html").read_text("utf-8")
    assert "a constant signal" in report
    assert "heavy noise" not in report


def test_load_requires_trust(run):
    with pytest.raises(UserError, match="trust=True"):
        end2_lightning.load(run.directory)


def test_model_classifies_new_inputs(model):
    tones = draw_tones(200, seed=3)
    predictions = model.predict(tones.inputs)
    expected_classes = np.array(CLASS_NAMES)[tones.labels]
    assert (predictions["prediction"] == expected_classes).mean() > 0.95
    assert predictions["is_ood"].mean() < 0.15


def test_model_flags_loud_inputs_as_ood(model):
    loud_waves = 20 * draw_tones(200, seed=3).inputs
    assert model.predict(loud_waves)["is_ood"].all()


def test_onnx_export_matches_model(model, mixed_waves, tmp_path):
    expected = model.predict(mixed_waves)
    model.export(tmp_path / "tones.onnx")

    actual = end2_lightning.load(tmp_path / "tones.onnx").predict(mixed_waves.numpy())

    assert actual[["prediction", "is_ood"]].equals(expected[["prediction", "is_ood"]])
    np.testing.assert_allclose(
        actual["knowledge_uncertainty"], expected["knowledge_uncertainty"], atol=1e-4
    )


def test_pt2_export_matches_model(model, mixed_waves, tmp_path):
    expected = model.predict(mixed_waves)
    model.export(tmp_path / "tones.pt2")

    actual = torch.export.load(tmp_path / "tones.pt2").module()(mixed_waves)

    assert actual["is_ood"].tolist() == expected["is_ood"].tolist()
