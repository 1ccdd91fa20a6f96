"""Temperature scaling, on logits that are miscalibrated by a known factor."""

import pytest
import torch

from end2_lightning.losses import categorical
from end2_lightning.metrics.temperature import fit_temperature
from end2_lightning.tasks.classification import ClassificationTask


@pytest.mark.parametrize("factor", [0.1, 1, 10])
def test_fit_temperature_recovers_logit_scale(factor):
    task = ClassificationTask()
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(20_000, 4, generator=generator)
    labels = logits.softmax(1).multinomial(1, generator=generator)[:, 0]
    prediction = categorical.predict_single(factor * logits)

    temperature = fit_temperature(task, prediction, labels)

    assert temperature == pytest.approx(factor, rel=0.04)
    calibrated_prediction = task.apply_temperature(prediction, temperature)
    calibrated_nll = task.compute_nll(calibrated_prediction, labels).mean()
    uncalibrated_nll = task.compute_nll(prediction, labels).mean()
    assert calibrated_nll <= uncalibrated_nll
