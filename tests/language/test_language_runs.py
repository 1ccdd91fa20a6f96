"""`data=language` and `+experiment=language_model`, on a randomly initialized model."""

import contextlib
import itertools
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from fake_gpu import FakeGpu
from helpers import Workspace
from scipy import stats
from tiny_language_models import save_pretrained_model, transformers

import end2_lightning
from end2_lightning.cache.store import Cache
from end2_lightning.config import TextDataConfig
from end2_lightning.experiment import language_training
from end2_lightning.experiment.language_plan import prepare_language_experiment
from end2_lightning.experiment.language_run import train_members
from end2_lightning.experiment.language_teacher import LanguageTeacher
from end2_lightning.language.texts import load_texts, tokenize_texts
from end2_lightning.language.tokens import PaddedBatch, select_labeled_tokens

WORD_CHOICES = (
    ("my", "the", "a"),
    ("new", "red", "big", ""),
    ("card", "fee", "bank"),
    ("is lost", "is late"),
)
TEXTS = [" ".join(" ".join(words).split()) for words in itertools.product(*WORD_CHOICES)]
OOD_TEXTS = [" ".join(words) for words in itertools.permutations(("dog", "sun", "runs", "rain"), 3)]
OVERRIDES = [
    "data.path=texts.csv",
    "data.ood=ood.txt",
    "data.validation_size=6",
    "data.test_size=10",
    "net.name=model",
    "net.max_tokens=16",
    "ensemble.size=2",
    "ensemble.lr=0.03",
    "trainer.enable_progress_bar=false",
]
RUN = ["data=language", *OVERRIDES, "control=false"]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("language")
    save_pretrained_model(directory / "model")
    pd.DataFrame({"text": TEXTS, "intent": "card"}).to_csv(directory / "texts.csv", index=False)
    (directory / "ood.txt").write_text("\n".join(OOD_TEXTS))
    return Workspace(directory)


@pytest.fixture(scope="module")
def study(workspace):
    result = workspace.run_command("+experiment=language_model", *OVERRIDES)
    assert result.exit_code == 0, result.stderr
    return result


def test_study_reports_each_model_once(study):
    methods = ["ensemble", "individual", "individual", "end", "end2_direct", "control"]
    assert study.results["method"].tolist() == methods
    assert study.trained_counts == (2, 2)
    assert "Token knowledge ρ" in (study.directory / "report.html").read_text()
    # The NLL of a mixture is at most the mean of its members'.
    assert study.results["nll"][0] < study.get_method_rows("individual")["nll"].mean()


def test_saved_student_reproduces_reported_metrics(workspace, study):
    run_directory = study.directory / "1"
    config = workspace.compose_config(*RUN)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run_directory / "model")
    texts = tokenize_texts(load_texts(config.data)["test"], tokenizer, max_tokens=16)
    batch = texts.build_batch(torch.arange(len(texts)))
    scores = end2_lightning.load(run_directory).score(batch["input_ids"], batch["attention_mask"])

    row = study.get_method_rows("end2_direct").iloc[0]
    assert -scores.log_probabilities[scores.mask].mean().item() == pytest.approx(
        row["nll"], rel=1e-4
    )
    assert scores.knowledge[scores.mask].mean().item() == pytest.approx(
        row["knowledge_uncertainty"], rel=1e-3
    )
    arrays = np.load(run_directory / "token_scores.npz")
    correlation = stats.spearmanr(
        arrays["student/test/knowledge"], arrays["ensemble/test/knowledge"]
    )
    assert row["knowledge_spearman_in"] == pytest.approx(correlation.statistic)


def test_cached_targets_equal_those_of_the_live_members(workspace, study):
    config = workspace.compose_config(*RUN)
    with contextlib.chdir(workspace.directory):
        plan = prepare_language_experiment(config, Cache(Path(config.paths.cache)))
        members = train_members(plan)
        targets = LanguageTeacher(plan, members).load_targets()
        models = [member.build_model() for member in members]
    assert plan.trained_counts.total() == 0

    texts = plan.splits["train"]
    text_indices = torch.tensor([40, 3, 17])
    provider = language_training.TextBatchProvider(texts, [], targets)
    batch = texts.build_batch(text_indices)
    inputs, _ = select_labeled_tokens(PaddedBatch.from_mapping(batch))
    with torch.no_grad():
        expected = plan.method.targets(torch.stack([model(inputs) for model in models], 1), 1.0)
    cached = provider.compute_targets(batch, inputs, models[0], 1.0)
    torch.testing.assert_close(cached, expected, atol=1e-4, rtol=1e-3)


def test_interrupted_run_resumes_with_equal_results(workspace, study, monkeypatch):
    monkeypatch.setattr(language_training, "SEGMENT_STEPS", 3)
    save_checkpoint = language_training.SegmentCheckpoint.on_train_epoch_end

    def save_and_interrupt(callback, trainer, module):
        save_checkpoint(callback, trainer, module)
        raise OSError(28, "No space left on device")

    with mock.patch.object(
        language_training.SegmentCheckpoint, "on_train_epoch_end", save_and_interrupt
    ):
        workspace.run_command(*RUN, "seed=5").assert_user_error()
    (checkpoint_path,) = workspace.directory.glob("cache/**/*.ckpt")
    assert torch.load(checkpoint_path, weights_only=True)["global_step"] == 3

    with mock.patch.object(
        language_training.TextBatchProvider,
        "compute_targets",
        autospec=True,
        side_effect=language_training.TextBatchProvider.compute_targets,
    ) as compute_targets:
        resumed = workspace.run_command(*RUN, "seed=5")
    assert compute_targets.call_count == 7 - 3
    uninterrupted = workspace.run_command(*RUN, "seed=5", "refresh=student")
    assert uninterrupted.trained_counts == (0, 1)
    pd.testing.assert_frame_equal(
        resumed.deterministic_results, uninterrupted.deterministic_results
    )


def test_simulated_gpu_matches_cpu(workspace, study):
    with FakeGpu():
        run = workspace.run_command(*RUN, "trainer=gpu")
    assert run.trained_counts == (2, 1), run.stderr
    expected_nll = study.get_method_rows("end2_direct")["nll"].item()
    assert run.get_method_rows("end2_direct")["nll"].item() == pytest.approx(expected_nll, rel=1e-3)


def test_report_is_rebuilt_and_other_commands_are_rejected(workspace, study):
    assert "end2_direct" in workspace.run_command("report", f"run={study.directory}").stdout
    arguments = [f"run={study.directory / '1'}", "input=texts.csv", "output=predictions.csv"]
    workspace.run_command("predict", *arguments).assert_user_error("unsupported_run_format")
    arguments = [f"run={study.directory}", "input=texts.csv", "output=evaluation"]
    workspace.run_command("evaluate", *arguments).assert_user_error("unsupported_run_format")


@pytest.mark.parametrize(
    ("override", "code"),
    [
        ("model=end2_matched", "unsupported_setting"),
        ("calibration.temperature=true", "unsupported_setting"),
        ("variant=end_aux", "unsupported_setting"),
        ("ensemble.size=1", "invalid_value"),
        ("net=mlp", "conflicting_settings"),
        ("net.max_tokens=64", "invalid_value"),
        ("student_net.rank=2", "conflicting_settings"),
        ("data.text=message", "missing_column"),
        ("data.validation_size=0", "too_few_rows"),
    ],
)
def test_invalid_setting_is_rejected(workspace, override, code):
    workspace.run_command(*RUN, override).assert_user_error(code)


def test_held_out_texts_never_occur_in_training(tmp_path):
    (tmp_path / "train.txt").write_text("\n".join(TEXTS + [text.upper() for text in TEXTS]))
    (tmp_path / "test.txt").write_text("\n".join(TEXTS[:30] + OOD_TEXTS))
    config = TextDataConfig(
        path=str(tmp_path / "train.txt"),
        test=str(tmp_path / "test.txt"),
        text="text",
        validation_size=0.2,
    )
    splits = load_texts(config)
    assert splits["test"] == OOD_TEXTS
    assert len(splits["train"]) + len(splits["val"]) == 2 * len(TEXTS)
    assert {text.lower() for text in splits["val"]}.isdisjoint(splits["train"])


def test_debug_run_leaves_the_cache_untouched(workspace):
    result = workspace.run_command(*RUN, "debug=default", "paths.cache=unused_cache")
    assert result.exit_code == 0, result.stderr
    assert result.trained_counts == (2, 1)
    assert not (workspace.directory / "unused_cache").exists()
