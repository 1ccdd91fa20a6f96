"""The OOD detector. The networks are untrained, as it must not depend on well-calibrated uncertainties."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from untrained_models import (
    add_zero_labels,
    build_untrained_bundle,
    deploy_bundle,
    deploy_untrained_model,
    encode_training_table,
    make_parcels_table,
)

from end2_lightning import load
from end2_lightning.data.augmentation import corrupt_images
from end2_lightning.data.splitting import SplitConstraints
from end2_lightning.deployment.ood_calibration import calibrate_detector
from end2_lightning.deployment.ood_fitting import DetectorRunner
from end2_lightning.ingestion.modalities import read_inputs
from end2_lightning.serving.inference_model import InferenceModel
from end2_lightning.serving.torch_predictor import Predictor


def make_customers_table(row_count, seed):
    """Return a table with correlated, sparse, incomplete, categorical and date columns."""
    generator = np.random.default_rng(seed)
    ages = generator.uniform(18, 90, row_count)
    years_worked = 0.7 * ages + generator.normal(0, 2, row_count)
    has_gain = generator.random(row_count) < 0.08
    gains = generator.lognormal(8, 1, row_count)
    is_debt_missing = generator.random(row_count) < 0.1
    debts = generator.normal(0, 1, row_count)
    columns = {
        "age": ages,
        "years_worked": years_worked,
        "gain": np.where(has_gain, gains, 0),
        "debt": np.where(is_debt_missing, np.nan, debts),
        "city": generator.choice(["Bern", "Oslo", "Rome"], row_count),
        "joined": np.datetime64("2021-01-01") + generator.integers(0, 100, row_count),
    }
    return pd.DataFrame(columns)


TRAIN_TABLE = make_customers_table(1500, seed=0)
TRAIN_TABLE.loc[7, "age"] = 1e9  # An outlier, which must not widen the column's range.
NEW_TABLE = make_customers_table(2000, seed=1)

ROW_SAMPLERS = {
    "single_column": lambda generator, row_count: generator.normal(size=(row_count, 1)),
    "wide": lambda generator, row_count: generator.normal(size=(row_count, 400)),
    "wide_heavy_tailed": lambda generator, row_count: generator.lognormal(0, 2, (row_count, 150)),
    "sparse": lambda generator, row_count: generator.poisson(0.01, (row_count, 150)).astype(float),
}


class FullyConvolutionalNetwork(nn.Conv2d):
    """A network without a linear layer, and so without hidden features."""

    def __init__(self, input_shape, output_size):
        super().__init__(input_shape[0], output_size, 3)

    def forward(self, images):
        return super().forward(images).mean((2, 3))


@pytest.fixture(scope="module", params=["classification", "regression"])
def table_deployment(request):
    input_kind, train_inputs = encode_training_table(TRAIN_TABLE, request.param)
    validation_inputs = read_inputs(input_kind, make_customers_table(150, seed=2))
    test_inputs = read_inputs(input_kind, NEW_TABLE)
    return deploy_untrained_model(
        train_inputs, validation_inputs, test_inputs, task_name=request.param, input_kind=input_kind
    )


@pytest.fixture(scope="module")
def predictor(table_deployment):
    return Predictor(table_deployment.bundle)


def test_saved_model_keeps_false_alarm_rate(table_deployment, predictor, tmp_path):
    predictor.save(tmp_path)
    outputs = load(tmp_path).predict(NEW_TABLE)
    is_ood = outputs["is_ood"]
    assert list(outputs)[-3:] == ["novelty", "ood_reason", "row"]
    assert is_ood.mean() == table_deployment.metrics["false_alarms"]
    assert is_ood.mean() == pytest.approx(0.05, abs=0.02)
    assert (is_ood == (outputs["ood_reason"] != "")).all()
    assert outputs["novelty"][is_ood].min() > outputs["novelty"][~is_ood].max()


def test_pooled_detectors_keep_false_alarm_rate_with_fewer_calibration_rows():
    rates = []
    for seed in range(5):
        input_kind, train_inputs = encode_training_table(make_customers_table(1500, seed + 10))
        bundle = build_untrained_bundle(train_inputs, input_kind=input_kind)
        model = InferenceModel(bundle, torch.device("cpu"))
        train = add_zero_labels(train_inputs)
        runner = DetectorRunner.fit(model, train, train[:0], detector_count=5)
        assert len(runner.sample.training.prediction.mean) == 600  # four of ten folds

        calibrated_model = calibrate_detector(model.bundle, model.task, runner.sample, 0.05)
        predictor = Predictor(calibrated_model.add_detector(model.bundle, runner.detector))
        rates.append(predictor.predict(NEW_TABLE)["is_ood"].mean())
    assert np.mean(rates) == pytest.approx(0.05, abs=0.015)


def test_stress_test_flags_most_corrupted_rows(table_deployment):
    detection_rates = table_deployment.record.stress_detection_rates
    assert len(detection_rates) == 3
    assert min(detection_rates.values()) > 0.6


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("age", 500),
        ("age", -300),
        ("age", np.nan),
        ("gain", 1e7),
        ("gain", 1e39),
        ("debt", -1e300),
        ("city", "Lima"),
        ("city", None),
        ("joined", pd.Timestamp(0)),
        ("joined", pd.Timestamp("2250-01-01")),
        ("joined", pd.NaT),
    ],
)
def test_outlier_cell_is_attributed_to_its_column_and_row(predictor, column, value):
    table = NEW_TABLE[:200].copy()
    table.loc[:99, column] = value
    outputs = predictor.predict(table)
    clean_outputs = predictor.predict(NEW_TABLE)
    assert outputs["ood_reason"][:100].str.startswith(f"column {column} ").all()
    assert np.isfinite(outputs["novelty"]).all()
    pd.testing.assert_frame_equal(outputs[100:], clean_outputs[100:200], atol=1e-5)

    if "lower" in outputs:
        widths = outputs["upper"] - outputs["lower"]
        clean_widths = clean_outputs["upper"] - clean_outputs["lower"]
        inlier_widths = clean_widths[~clean_outputs["is_ood"]]
        assert (widths[:100] >= inlier_widths.quantile(0.995)).all()


def test_unexpected_missing_value_is_imputed_with_median(predictor):
    table = NEW_TABLE[:5]
    actual = predictor.predict(table.assign(age=np.nan))
    expected = predictor.predict(table.assign(age=TRAIN_TABLE["age"].median()))
    pd.testing.assert_frame_equal(actual.iloc[:, :4], expected.iloc[:, :4])


def test_later_dates_are_not_flagged(predictor):
    later_dates = NEW_TABLE["joined"] + pd.Timedelta(days=2000)
    outputs = predictor.predict(NEW_TABLE.assign(joined=later_dates))
    assert outputs["is_ood"].mean() < 0.06


def test_novelty_increases_far_from_training_data(predictor):
    table = NEW_TABLE.iloc[[0] * 5].assign(gain=np.logspace(6, 10, 5))
    novelties = predictor.predict(table)["novelty"]
    assert (np.diff(novelties) > 0).all()


def test_negative_value_is_flagged_only_in_nonnegative_column():
    input_kind, train_inputs = encode_training_table(make_parcels_table(600, seed=0))
    new_table = make_parcels_table(200, seed=1)
    new_inputs = read_inputs(input_kind, new_table)
    deployment = deploy_untrained_model(train_inputs, new_inputs, new_inputs, input_kind=input_kind)
    predictor = Predictor(deployment.bundle)

    outputs = predictor.predict(new_table.assign(weight=-50))
    assert (outputs["ood_reason"] == "column weight is outside its training range").all()
    outputs = predictor.predict(new_table.assign(weight=0, temperature=-0.5))
    assert outputs["is_ood"].mean() < 0.15


@pytest.mark.parametrize("sampler_name", ROW_SAMPLERS)
@pytest.mark.parametrize("has_validation", [True, False])
def test_false_alarm_rate_holds_with_few_or_no_validation_rows(sampler_name, has_validation):
    def sample_rows(row_count):
        generator = np.random.default_rng(row_count)
        return torch.tensor(ROW_SAMPLERS[sampler_name](generator, row_count))

    train_inputs = sample_rows(900)
    validation_inputs = sample_rows(40) if has_validation else train_inputs[:500]
    test_inputs = sample_rows(3000)
    deployment = deploy_untrained_model(train_inputs, validation_inputs, test_inputs)
    assert deployment.metrics["false_alarms"] == pytest.approx(0.05, abs=0.025)

    min_value, max_value = train_inputs[:, 0].aminmax()
    outliers = test_inputs[:200].clone()
    outliers[:, 0] = max_value + 10 * (max_value - min_value)
    outputs = InferenceModel(deployment.bundle).compute_outputs(outliers)
    assert outputs["is_ood"].all()


def test_duplicate_rows_pass_and_new_combinations_are_flagged():
    inputs = torch.eye(3, dtype=torch.float64).repeat(100, 1)
    deployment = deploy_untrained_model(inputs, inputs[1:31], inputs, ood=1 - inputs)
    assert deployment.metrics == {"false_alarms": 0, "ood_auroc_novelty": 1, "ood_caught": 1}


@pytest.mark.parametrize("row_count", [2, 5])
def test_detector_fits_on_tiny_training_set(row_count):
    inputs = torch.arange(2.0 * row_count).view(row_count, 2)
    deployment = deploy_untrained_model(
        inputs, inputs[:1] + 0.5, inputs, ood=inputs + 1e6, task_name="regression"
    )
    assert deployment.metrics["ood_caught"] == 1


def test_detector_size_is_independent_of_training_set_size():
    inputs = torch.randn(30_000, 4, generator=torch.Generator().manual_seed(0))

    def count_detector_bytes(row_count):
        deployment = deploy_untrained_model(inputs[:row_count], inputs[-2000:], inputs[:9])
        tensors = deployment.bundle.ood_detector_state.values()
        return sum(tensor.nbytes for tensor in tensors)

    assert count_detector_bytes(28_000) == pytest.approx(count_detector_bytes(13_000), rel=0.01)


@pytest.mark.parametrize(
    ("network_spec", "expected_layer"),
    [
        ({"_target_": "convnet", "widths": [16]}, "head"),
        ({"_target_": f"{__name__}.FullyConvolutionalNetwork"}, None),
    ],
)
def test_image_detector_uses_hidden_features_or_pixels(network_spec, expected_layer):
    generator = torch.Generator().manual_seed(0)
    contrasts = torch.rand(6000, 1, 1, 1, generator=generator)
    gradients = contrasts * torch.linspace(0, 200, 8).view(8, 1, 1)
    noise = 10 * torch.rand(6000, 8, 8, 1, generator=generator)
    images = (gradients + noise).byte()

    deployment = deploy_untrained_model(*images.split(2000), network_spec=network_spec)
    assert deployment.bundle.metadata.ood_detector["feature_layer"] == expected_layer
    assert deployment.metrics["false_alarms"] == pytest.approx(0.05, abs=0.02)
    assert deployment.record.stress_detection_rates["pixels shuffled"] > 0.7

    model = InferenceModel(deployment.bundle)
    assert model.compute_outputs(images[:50] * 100.0)["is_ood"].all()

    # Concurrent calls must not read each other's hidden features.
    with ThreadPoolExecutor(4) as executor:
        chunk_outputs = list(executor.map(model.compute_outputs, images.split(200)))
    actual = torch.cat([outputs["novelty"] for outputs in chunk_outputs])
    expected = model.compute_outputs(images)["novelty"]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_blurred_images_are_flagged_by_sharpness():
    generator = torch.Generator().manual_seed(0)
    coarse_images = torch.rand(400, 3, 4, 4, generator=generator)
    smooth_images = nn.functional.interpolate(coarse_images, 24, mode="bilinear")
    noise_scales = 0.1 * torch.rand(400, 1, 1, 1, generator=generator) + 0.05
    noise = noise_scales * torch.randn(400, 3, 24, 24, generator=generator)
    images = (smooth_images + noise).movedim(1, -1)
    images = (255 * images.clamp(0, 1)).byte()
    train_images, validation_images, test_images = images.split([200, 100, 100])

    deployment = deploy_untrained_model(train_images, validation_images, test_images)
    predictor = Predictor(deployment.bundle)
    assert predictor.predict(test_images.numpy())["is_ood"].mean() < 0.12
    blurred_images = corrupt_images("blur", test_images, 3)
    reasons = predictor.predict(blurred_images.numpy())["ood_reason"]
    assert (reasons == "its sharpness is outside its training range").mean() > 0.9


def test_false_alarm_rate_holds_with_grouped_validation_images():
    generator = torch.Generator().manual_seed(0)

    def sample_image_series(series_count, series_size):
        scenes = torch.randn(series_count, 1, 4, 4, 3, generator=generator)
        noise = 0.05 * torch.randn(series_count, series_size, 4, 4, 3, generator=generator)
        dataset = add_zero_labels((scenes + noise).flatten(0, 1))
        group_ids = torch.arange(series_count).repeat_interleave(series_size)
        return replace(dataset, constraints=SplitConstraints(group_ids))

    train = sample_image_series(100, 1)
    test = sample_image_series(400, 1)
    bundle = build_untrained_bundle(train.inputs)
    false_alarm_rates = []
    for _ in range(12):
        validation = sample_image_series(10, 5)
        deployment = deploy_bundle(bundle, train, validation, test)
        false_alarm_rates.append(deployment.metrics["false_alarms"])
    assert np.mean(false_alarm_rates) == pytest.approx(0.05, abs=0.02)
