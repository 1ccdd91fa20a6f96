"""The baseline methods, against scipy and torch, and through the command line."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, TINY_IMAGES, read_report_table
from scipy import stats
from torch.distributions import Dirichlet, Normal, kl_divergence
from torch.nn import functional

from end2_lightning import check_method, load
from end2_lightning.data.splitting import SplitConstraints, Splitter
from end2_lightning.losses import categorical
from end2_lightning.losses.evidential import EvidentialLoss
from end2_lightning.losses.laplace import LastLayerLaplace
from end2_lightning.losses.logit_gaussian import LogitGaussianLoss
from end2_lightning.losses.multi_head import MultiHeadLoss
from end2_lightning.metrics.feature_density import JITTER, compute_negative_log_density

pytestmark = pytest.mark.usefixtures("short_detector_training")

BASELINES = "multi_head,logit_gaussian,laplace,evidential"


def sample_normal(*shape):
    generator = torch.Generator().manual_seed(len(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def make_one_hot_labels():
    return torch.eye(3, dtype=torch.float64)[[0, 1, 2, 0, 1]]


@pytest.mark.parametrize(
    "method",
    [MultiHeadLoss(), MultiHeadLoss(2), LogitGaussianLoss(), LastLayerLaplace(), EvidentialLoss()],
)
def test_baseline_satisfies_contract(method):
    assert check_method(method) is None


def test_multi_head_loss_is_zero_when_heads_equal_members():
    method = MultiHeadLoss(heads=4)
    teacher = sample_normal(6, 4, 3)
    outputs = torch.cat([torch.zeros(6, 3), teacher.flatten(1)], 1)
    losses = method.loss(outputs, method.targets(teacher, 2.0), 2.0)
    assert losses.abs().max() < 1e-12
    assert torch.allclose(
        method.predict(outputs).knowledge, categorical.predict_ensemble(teacher).knowledge
    )

    reversed_targets = method.targets(teacher.flip(1), 2.0)
    assert method.loss(outputs, reversed_targets, 2.0).min() > 0.01


def test_logit_gaussian_loss_equals_member_nll():
    method = LogitGaussianLoss(soft_temperature=0.0)
    teacher = sample_normal(6, 4, 3)
    outputs = sample_normal(6, 6)
    mean, variance = method.compute_moments(outputs)
    distribution = Normal(mean[:, None], variance[:, None].sqrt())
    expected = -distribution.log_prob(teacher.log_softmax(-1)).mean((1, 2))
    losses = method.loss(outputs, method.targets(teacher, 1.0), 1.0)
    assert torch.allclose(losses + np.log(2 * np.pi) / 2, expected)


def test_evidential_loss_equals_expected_cross_entropy():
    outputs = sample_normal(5, 3)
    labels = make_one_hot_labels()
    alphas = outputs.exp().numpy() + 1
    expected = []
    for alpha, label in zip(alphas, labels.argmax(1), strict=True):
        marginal = stats.beta(alpha[label], alpha.sum() - alpha[label])
        expected.append(-marginal.expect(np.log))
    assert EvidentialLoss().loss(outputs, labels, 1.0).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("progress", "weight"), [(0, 0), (0.25, 0.5), (0.3, 0.6), (0.9, 1)])
def test_evidential_regularizer_warms_up_with_float_or_tensor_progress(progress, weight):
    method = EvidentialLoss()
    outputs = sample_normal(5, 3)
    labels = make_one_hot_labels()
    misleading_alpha = labels + (1 - labels) * (outputs.exp() + 1)
    divergence = kl_divergence(Dirichlet(misleading_alpha), Dirichlet(torch.ones_like(outputs)))
    losses = method.regulariser(outputs, labels, progress)
    assert torch.allclose(losses, weight * divergence)

    tensor_progress = torch.tensor(progress, dtype=torch.float64)
    assert torch.equal(method.regulariser(outputs, labels, tensor_progress), losses)


def test_laplace_matches_exact_hessian_for_kronecker_product():
    # Only the biases are non-zero, so all rows have the same probabilities and the Hessian factorizes exactly.
    features = sample_normal(40, 2)
    inputs = torch.cat([features, torch.ones(40, 1)], 1)
    labels = torch.arange(40) % 3
    weights = torch.zeros(3, 3, dtype=torch.float64)
    weights[2] = sample_normal(3)

    def compute_loss(flat_weights):
        return functional.cross_entropy(inputs @ flat_weights.view(3, 3), labels, reduction="sum")

    hessian = torch.autograd.functional.hessian(compute_loss, weights.flatten())
    weight_covariance = (hessian + 0.7 * torch.eye(9)).inverse().view(3, 3, 3, 3)
    query = torch.tensor([2.0, -1, 1]).double()
    logits = query @ weights
    logit_covariance = torch.einsum("i,ikjl,j->kl", query, weight_covariance, query)
    sampled_logits = np.random.default_rng(0).multivariate_normal(logits, logit_covariance, 200_000)
    expected = categorical.predict_ensemble(torch.tensor(sampled_logits))

    method = LastLayerLaplace(prior_precision=0.7, draws=20_000)
    fitted = method.finish(zip(features.split(15), (inputs @ weights).split(15), strict=True))
    actual = method.predict_finished(logits[None], query[None, :2], fitted)
    assert float(actual.knowledge) == pytest.approx(float(expected.knowledge), rel=0.03)


def test_feature_density_of_single_class_is_gaussian():
    reference = sample_normal(200, 3)
    queries = 3 * sample_normal(7, 1, 3)[:, 0]
    jitter = JITTER * reference.var(0, correction=0).mean()
    covariance = reference.T.cov(correction=0) + jitter * torch.eye(3)
    expected = -stats.multivariate_normal(reference.mean(0), covariance).logpdf(queries)
    actual = compute_negative_log_density(queries, reference, torch.zeros(200))
    assert actual.tolist() == pytest.approx(expected.tolist(), rel=1e-5)


def test_bootstrap_samples_entire_groups():
    group_ids = torch.arange(3000) // 3
    splitter = Splitter(3000, SplitConstraints(group_ids))
    row_indices = splitter.draw_bootstrap(torch.arange(2400), seed=0)
    counts = row_indices.bincount(minlength=3000).view(-1, 3)  # [group, row in the group]
    assert counts.sum() == 2400
    assert not counts[800:].any()
    assert (counts == counts[:, :1]).all()
    sampled_fraction = (counts[:800] > 0).double().mean()
    assert float(sampled_fraction) == pytest.approx(1 - 1 / np.e, abs=0.04)


@pytest.mark.parametrize("teacher", ["networks", "trees"])
def test_bootstrap_and_label_noise_train_new_members(workspace, tables_only, teacher):
    swept_overrides = ["ensemble.bootstrap=false,true", "data.label_noise=0,0.5"]
    run = workspace.run_command(
        "-m", *TINY, f"teacher={teacher}", "model=ensemble", *swept_overrides
    )
    assert run.trained_counts[0] == 12
    assert run.get_method_rows("ensemble")["nll"].nunique() == 4


def test_baseline_sweep_writes_paper_table_and_retention_curves(workspace):
    overrides = [f"model={BASELINES}", "repeats=2", "report.columns=[nll,ood_auroc_knowledge]"]
    run = workspace.run_command("-m", *TINY, *overrides)
    assert run.exit_code == 0, run.stderr
    students = run.results.dropna(subset="repeat")
    assert students["knowledge_uncertainty"].gt(0).all()
    assert run.get_method_rows("laplace")["ood_auroc_density"].min() > 0.5

    assert (run.directory / "figures" / "retention.pdf").read_bytes().startswith(b"%PDF")
    retention = pd.read_csv(run.directory / "0" / "retention.csv")
    full_retention = retention.query("method == 'multi_head' and by == 'total' and kept == 1")
    expected_errors = run.get_method_rows("multi_head")["error"].tolist()
    assert full_retention["value"].tolist() == pytest.approx(expected_errors)

    assert (
        workspace.run_command(
            "report", f"run={run.directory}", "report.names={laplace:Ours}"
        ).exit_code
        == 0
    )
    table = read_report_table(run, "paper").set_index("Method")
    assert list(table) == ["NLL", "AUROC, knowledge"]
    assert {"Ours", "Multi-head"} < set(table.index)
    nll_cells = table.drop("Ensemble")["NLL"]
    nll_values = nll_cells.str.extract(r"([\d.]+)")[0].astype(float)
    is_bold = nll_cells.str.startswith("**")
    assert is_bold.tolist() == (nll_values == nll_values.min()).tolist()
    assert r"\textbf{" in (run.directory / "tables" / "paper.tex").read_text()

    inputs = np.random.default_rng(0).normal(0, 200, (20, 2))
    laplace_model = load(run.directory / "2")
    laplace_model.export(workspace.directory / "laplace.onnx")
    expected = laplace_model.predict(inputs)["knowledge_uncertainty"]
    actual = load(workspace.directory / "laplace.onnx").predict(inputs)["knowledge_uncertainty"]
    assert actual.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_sweep_scores_each_ood_set_and_rescores_on_file(workspace, image_sets, tables_only):
    np.savez(image_sets / "white.npz", x_test=np.full((20, 10, 10, 3), 255, np.uint8))
    command = [
        "-m",
        "data=cifar10",
        *TINY_IMAGES,
        "net.widths=[4]",
        "model=end,laplace",
        "repeats=2",
    ]
    sweep = workspace.run_command(*command, "data.ood_sets=[tinyimagenet,white]")
    for name in ("tinyimagenet", "white"):
        single_set_results = workspace.run_command(*command, f"data.ood_sets=[{name}]").results
        for metric in ("ood_auroc_total", "ood_auroc_density"):
            expected = single_set_results[metric].tolist()
            assert sweep.results[f"{metric}/{name}"].tolist() == pytest.approx(
                expected, nan_ok=True
            )
    assert "AUROC, total, white" in read_report_table(sweep, "ood_sets")
    failed_sweep = workspace.run_command(*command, "data.ood_sets=[white,lsun]")
    assert failed_sweep.exit_code != 0
    assert "lsun.npz" in failed_sweep.stderr

    arrays = np.load(image_sets / "cifar10.npz")

    def rescore_sweep(name, labels):
        np.savez(workspace.directory / f"{name}.npz", x=arrays["x_test"], y=labels)
        run = workspace.run_command(
            "evaluate", f"run={sweep.directory}", f"input={name}.npz", f"output={name}"
        )
        assert run.exit_code == 0, run.stderr
        assert "trained 0 members and 0 students" in run.stdout
        return pd.read_csv(workspace.directory / name / "results.csv")["nll"]

    original_nll = rescore_sweep("original", arrays["y_test"])
    shifted_nll = rescore_sweep("shifted", (arrays["y_test"] + 1) % 10)
    assert len(original_nll) == 7
    assert original_nll.tolist() == pytest.approx(sweep.results["nll"].tolist())
    assert (shifted_nll != original_nll).all()
