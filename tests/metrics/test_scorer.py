"""How `ModelScorer` combines splits, and its jackknife."""

import pytest
import torch

from end2_lightning.data.splitting import Splitter
from end2_lightning.losses import categorical
from end2_lightning.losses.prediction import Prediction
from end2_lightning.metrics.scorer import JACKKNIFE_FOLD_COUNT, ModelScorer
from end2_lightning.tasks.classification import ClassificationTask


def sample_predictions(generator, row_counts, member_count, class_count, rounds_logits=False):
    """Return a random ensemble's prediction for each split of `row_counts`. `rounds_logits` produces equal scores."""
    predictions = {}
    for split_name, row_count in row_counts.items():
        logits = torch.randn(row_count, member_count, class_count, generator=generator)
        if rounds_logits:
            logits = logits.round()
        predictions[split_name] = categorical.predict_ensemble(logits)
    return predictions


def select_rows(values_by_split, row_masks):
    return {split_name: values_by_split[split_name][mask] for split_name, mask in row_masks.items()}


@pytest.fixture
def scorer_and_student():
    """A scorer whose labels are its teacher's top classes, and the predictions of an unrelated student."""
    generator = torch.Generator().manual_seed(0)
    row_counts = {"test": 30, "ood": 10, "val": 20, "val_ood": 5}
    teacher = sample_predictions(generator, row_counts, member_count=4, class_count=3)
    student = sample_predictions(generator, row_counts, member_count=4, class_count=3)
    labels = {split_name: teacher[split_name].mean.argmax(1) for split_name in ("test", "val")}
    task = ClassificationTask([0, 1, 2])
    return ModelScorer(task, labels, bin_count=15, teacher_predictions=teacher), student


def test_fidelity_columns_cover_pooled_ood_and_validation_rows(scorer_and_student):
    scorer, student = scorer_and_student
    metrics = scorer.compute_metrics(student)
    maes = {}
    for split_name, teacher_prediction in scorer.teacher_predictions.items():
        differences = student[split_name].knowledge - teacher_prediction.knowledge
        maes[split_name] = differences.abs().mean().item()

    assert metrics["knowledge_mae"] == pytest.approx(0.75 * maes["test"] + 0.25 * maes["ood"])
    assert metrics["knowledge_mae_out"] == pytest.approx(maes["ood"])
    assert metrics["val_knowledge_mae_out"] == pytest.approx(maes["val_ood"])
    assert metrics["agreement_in"] == pytest.approx(1 - metrics["error"])


def test_teacher_has_perfect_fidelity_to_itself(scorer_and_student):
    scorer, _ = scorer_and_student
    metrics = scorer.compute_metrics(scorer.teacher_predictions)
    assert metrics["agreement"] == pytest.approx(1)
    assert metrics["knowledge_spearman"] == pytest.approx(1)
    assert metrics["mean_kl"] == pytest.approx(0)


@pytest.mark.parametrize(
    ("knowledge_fraction", "is_distilled", "has_auroc"),
    [(1e-11, False, False), (0.1, True, False), (0.1, False, True)],
)
def test_knowledge_auroc_is_omitted_without_member_disagreement(
    knowledge_fraction, is_distilled, has_auroc
):
    task = ClassificationTask([0, 1])
    single_member_logits = torch.randn(20, 1, 2, generator=torch.Generator().manual_seed(0))
    teacher = task.predict_ensemble(single_member_logits)
    student = Prediction(
        teacher.mean, teacher.total, teacher.data, knowledge_fraction * teacher.total
    )
    teacher_predictions = {"test": teacher[:10], "ood": teacher[10:]}
    student_predictions = {"test": student[:10], "ood": student[10:]}

    scorer = ModelScorer(task, {}, 15, teacher_predictions, is_distilled=is_distilled)
    assert ("ood_auroc_knowledge" in scorer.compute_metrics(student_predictions)) == has_auroc
    assert "ood_auroc_knowledge" not in scorer.compute_metrics(teacher_predictions)


@pytest.mark.parametrize(("class_count", "max_mask_size"), [(2, 10**6), (12, 10**6), (3, 200)])
def test_jackknife_matches_scoring_each_subset_separately(monkeypatch, class_count, max_mask_size):
    monkeypatch.setattr("end2_lightning.metrics.scorer.MAX_MASK_SIZE", max_mask_size)
    generator = torch.Generator().manual_seed(0)
    row_counts = {"test": 45, "ood": 25}
    student = sample_predictions(generator, row_counts, 2, class_count, rounds_logits=True)
    teacher = sample_predictions(generator, row_counts, 2, class_count, rounds_logits=True)
    labels = torch.randint(class_count, (45,), generator=generator)
    weights = torch.rand(45, generator=generator, dtype=torch.float64) + 0.1
    energies = {
        name: torch.rand(row_count, generator=generator) for name, row_count in row_counts.items()
    }
    is_near = torch.arange(25) < 10

    def build_scorer(row_masks):
        return ModelScorer(
            task=ClassificationTask(list(range(class_count))),
            labels={"test": labels[row_masks["test"]]},
            bin_count=15,
            teacher_predictions=select_rows(teacher, row_masks),
            ood_baseline_scores={"energy": select_rows(energies, row_masks)},
            weights={"test": weights[row_masks["test"]]},
            ood_set_masks={"near": is_near[row_masks["ood"]]},
        )

    full_scorer = build_scorer(dict.fromkeys(row_counts, slice(None)))
    fold_metrics = full_scorer.compute_jackknife_metrics(student)
    assert len(fold_metrics) == JACKKNIFE_FOLD_COUNT

    for fold_index, actual in enumerate(fold_metrics):
        row_masks = {}
        for split_name, row_count in row_counts.items():
            fold_ids = Splitter(row_count).assign_jackknife_folds(JACKKNIFE_FOLD_COUNT)
            row_masks[split_name] = fold_ids != fold_index
        expected = build_scorer(row_masks).compute_metrics(select_rows(student, row_masks))
        assert actual == pytest.approx(expected, abs=1e-12, nan_ok=True)
