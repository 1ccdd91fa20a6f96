"""The baseline OOD scores, which need no ensemble."""

import pytest
import torch
from helpers import TINY, read_report_table
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from end2_lightning.artifacts.bundle import read_bundle
from end2_lightning.serving.inference_model import InferenceModel

pytestmark = pytest.mark.usefixtures("without_figures")

BASELINE_COLUMNS = ["ood_auroc_energy", "ood_auroc_distance"]


def compute_logits_and_features(model, inputs):
    """Return the outputs of the first network of `model` for `inputs`, and the inputs of its last linear layer."""
    network = model.networks[0]
    linear_layers = [layer for layer in network.modules() if isinstance(layer, torch.nn.Linear)]
    features = []

    def record_features(_layer, arguments):
        features.append(arguments[0])

    with linear_layers[-1].register_forward_pre_hook(record_features):
        logits = network(model.input_kind(inputs))
    return logits, features[0]


def test_baseline_aurocs_match_scikit_learn(workspace):
    run = workspace.run_command(*TINY, "model=individual")
    dataset = workspace.prepare_experiment(*TINY, "model=individual").data.dataset
    model = InferenceModel(read_bundle(run.directory / "model"))

    inputs = torch.cat([dataset.test.inputs, dataset.ood])
    is_ood = torch.arange(len(inputs)) >= len(dataset.test)
    logits, features = compute_logits_and_features(model, inputs)
    _, train_features = compute_logits_and_features(model, dataset.train.inputs)
    neighbors = NearestNeighbors(n_neighbors=1, metric="cosine").fit(train_features)
    distances, _ = neighbors.kneighbors(features)

    energies = -logsumexp(logits, 1)
    expected = [roc_auc_score(is_ood, energies), roc_auc_score(is_ood, distances[:, 0])]
    actual = run.results[BASELINE_COLUMNS].iloc[-1].tolist()
    assert actual == pytest.approx(expected, abs=1e-3)


def test_only_control_has_baseline_aurocs_with_intervals(workspace):
    run = workspace.run_command("-m", *TINY, "model=end,end2_matched", "control=true")
    scored_results = run.results.dropna(subset=BASELINE_COLUMNS)
    assert set(scored_results["method"]) == {"control"}

    table = read_report_table(run, "ood")
    for column in ("AUROC, energy", "AUROC, distance"):
        cells_with_interval = [cell for cell in table[column] if "±" in cell]
        assert len(cells_with_interval) == 1
