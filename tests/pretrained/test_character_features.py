"""The character n-grams of the small text student, the typo augmentation, and the character SVM."""

import numpy as np
import pandas as pd
import pytest
import torch
from fake_gpu import FakeGpu
from helpers import raises_user_error
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from small_text_model import TEXT_OVERRIDES, TEXT_TABLE, save_texts_and_model

from end2_lightning import load
from end2_lightning.artifacts.predictions import read_predictions
from end2_lightning.artifacts.run_directory import RunDirectory
from end2_lightning.config import AuxiliaryConfig
from end2_lightning.data.splitting import Splitter
from end2_lightning.deployment.verdict import compute_run_verdict
from end2_lightning.experiment import text_baseline
from end2_lightning.pretrained import character_svm
from end2_lightning.pretrained.character_ngrams import CharacterNgramEncoder, compute_spellings
from end2_lightning.pretrained.character_svm import LabeledTexts, fit_character_svm
from end2_lightning.pretrained.text_input import TextInputKind, TextSource
from end2_lightning.pretrained.text_reader import TextReader, create_text_batch
from end2_lightning.pretrained.typos import TypoAugmentation, misspell_text
from end2_lightning.tasks.classification import ClassificationTask

tokenizers = pytest.importorskip("tokenizers")

#: By tokenizer type: the special tokens and two tokenizations of "refund now".
VOCABULARIES = {
    "WordPiece": ["[PAD]", "[CLS]", "refund", "now", "Re", "##fu", "##nd"],
    "SentencePiece": ["[PAD]", "[CLS]", "▁refund", "▁now", "▁Re", "fu", "nd"],
    "byte-level BPE": ["[PAD]", "[CLS]", "Ġrefund", "Ġnow", "ĠRe", "fu", "nd"],
}
SMALL_STUDENT_OVERRIDES = [
    *TEXT_OVERRIDES,
    "student_net=small",
    "student_net.name=small",
    "student_net.dimensions=16",
    "student_net.width=16",
]


def build_encoder(tokens):
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[PAD]"))
    tokenizer.add_special_tokens(tokens[:2])
    encoder = CharacterNgramEncoder(len(tokens), feature_count=4)
    encoder.spellings.copy_(compute_spellings(tokenizer.to_str(), len(tokens)))
    return encoder


def build_labeled_texts(labels, weights=None):
    if weights is None:
        weights = torch.ones(len(labels), dtype=torch.float64)
    return LabeledTexts(TEXT_TABLE["message"].tolist(), labels, weights)


@pytest.fixture
def text_workspace(workspace, monkeypatch):
    save_texts_and_model(workspace.directory)
    monkeypatch.chdir(workspace.directory)
    return workspace


@pytest.mark.parametrize("tokens", VOCABULARIES.values(), ids=VOCABULARIES)
def test_ngrams_match_scikit_learn_for_any_tokenization(tokens):
    token_ids = torch.tensor([[2, 3, 0, 0], [4, 5, 6, 3], [3, 0, 0, 0]])

    indicators = build_encoder(tokens).compute_indicators(token_ids, (token_ids > 0).long())

    vectorizer = CountVectorizer(analyzer="char_wb", ngram_range=(2, 5), binary=True)
    expected = vectorizer.fit_transform(["refund now", "refund now", "now"]).toarray()
    ngram_indicators = indicators[:, 1:]  # bucket 0 receives the n-grams that span words
    assert (ngram_indicators @ ngram_indicators.T).tolist() == (expected @ expected.T).tolist()


def test_ngram_buckets_are_unchanged():
    """The weights of saved models are indexed by these buckets."""
    encoder = build_encoder(VOCABULARIES["WordPiece"])
    indicators = encoder.compute_indicators(torch.tensor([[3]]), torch.tensor([[1]]))
    expected_buckets = [0, 1043, 1503, 2368, 2462, 2469, 2510, 2838, 5732, 6999, 7742]
    assert indicators[0].nonzero().flatten().tolist() == expected_buckets


def test_typos_edit_only_long_words_at_the_given_probability():
    text = "is my order 123456 задержан"
    misspelled_words = [misspell_text(text, 0.5, seed).split() for seed in range(400)]

    is_changed = np.array(misspelled_words) != text.split()
    assert not is_changed[:, [0, 1, 3]].any()
    assert is_changed[:, [2, 4]].mean(0) == pytest.approx([0.5, 0.5], abs=0.1)
    assert {len(words[2]) for words in misspelled_words} == {4, 5, 6}


def test_typos_depend_on_view_and_not_on_batch():
    augmentation = TypoAugmentation(probability=1.0, view_count=2)
    raw = create_text_batch(["where is my refund", "", "cancel this order"])
    first_params = augmentation.draw_params(3, view_index=0, seed=0)
    second_params = augmentation.draw_params(3, view_index=1, seed=0)

    texts = augmentation.apply_params(raw, first_params)["text"].tolist()

    assert augmentation.apply_params(raw[2:], first_params[2:])["text"].tolist() == texts[2:]
    assert augmentation.apply_params(raw, second_params)["text"].tolist() != texts


@pytest.mark.parametrize(
    ("synthetic_rows", "text_count", "expected_count"),
    [(None, 50, 2000), (None, 1000, 4000), (None, 10_000, 20_000), (30_000, 50, 30_000)],
)
def test_synthetic_count_scales_unless_it_is_set(synthetic_rows, text_count, expected_count):
    config = AuxiliaryConfig(synthetic_rows=synthetic_rows)
    source = TextSource(["text"] * text_count)
    assert TextInputKind(TextReader()).compute_synthetic_count(config, source, 2) == expected_count


@pytest.mark.parametrize("present_classes", [[0, 2], [0, 1, 3]])
def test_svm_matches_scikit_learn_and_never_predicts_absent_class(present_classes):
    row_count = len(TEXT_TABLE)
    labels = torch.tensor(present_classes).repeat_interleave(row_count // len(present_classes))
    weights = torch.linspace(0.5, 1.5, row_count, dtype=torch.float64)
    train = build_labeled_texts(labels, weights)
    task = ClassificationTask(list("abcd"))

    svm = fit_character_svm(task, train, Splitter(row_count), ["char_wb"], [1.0])
    texts = ["piza", "the tigre", "oh the cheeze", "hors"]
    logits = svm.compute_logits(texts)

    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    reference = make_pipeline(vectorizer, LinearSVC())
    reference.fit(train.texts, labels.numpy(), linearsvc__sample_weight=weights.numpy())
    expected_scores = reference.decision_function(texts).reshape(len(texts), -1)[:, -1]
    last_class_scores = svm.temperature * logits[:, present_classes[-1]]
    assert last_class_scores.numpy() == pytest.approx(expected_scores, abs=1e-3)
    assert logits.argmax(1).tolist() == reference.predict(texts).tolist()


def test_svm_predicts_the_only_training_class():
    train = build_labeled_texts(torch.ones(len(TEXT_TABLE), dtype=torch.long))
    svm = fit_character_svm(ClassificationTask(["a", "b"]), train, Splitter(len(TEXT_TABLE)))
    assert svm.compute_logits(["", "dog"]).argmax(1).tolist() == [1, 1]


@pytest.mark.parametrize("split_overrides", [[], ["data.validation_size=null"]])
def test_svm_baseline_trains_on_all_rows_except_its_test_rows(
    text_workspace, monkeypatch, split_overrides
):
    training_texts = []

    def record_fit(task, train, splitter):
        training_texts.append(train.texts)
        return fit_character_svm(task, train, splitter, ["char_wb"], [1.0])

    monkeypatch.setattr(text_baseline, "fit_character_svm", record_fit)
    plan = text_workspace.prepare_experiment(*TEXT_OVERRIDES, *split_overrides)
    (split,) = plan.splits

    prediction = text_baseline.predict_text_baseline(split, plan.resources.cache)
    cached_prediction = text_baseline.predict_text_baseline(split, plan.resources.cache)

    assert split.is_cross_tested == bool(split_overrides)
    assert len(prediction.mean) == len(split.labeled_rows["test"])
    assert torch.equal(cached_prediction.mean, prediction.mean)
    for test_split, texts in zip(split.predicting_splits["test"], training_texts, strict=True):
        test_texts = character_svm.read_texts(test_split.data.dataset.test)
        assert sorted(texts + test_texts) == sorted(TEXT_TABLE["message"])


def test_default_teacher_omits_svms_beyond_size_limit(text_workspace, monkeypatch):
    overrides = [*SMALL_STUDENT_OVERRIDES, "net.name=null"]
    default_config = text_workspace.compose_config(*overrides)
    assert default_config.teacher["default_backbones"][-1] == "characters"
    monkeypatch.setattr(character_svm, "MAX_CHARACTER_COUNT", 10)

    plan = text_workspace.prepare_experiment(
        *overrides, "teacher.default_backbones=[small,characters]"
    )

    assert plan.config.ensemble.backbones == ["small"]
    assert text_baseline.predict_text_baseline(plan.splits[0], plan.resources.cache) is None
    with raises_user_error("unsupported_setting", match="characters.*at most 10 training"):
        text_workspace.prepare_experiment(*overrides, "ensemble.backbones=[small,characters]")


def test_augmentation_of_another_modality_is_rejected(text_workspace):
    with raises_user_error("unsupported_setting", match="augmentation.flip needs images"):
        text_workspace.prepare_experiment(*SMALL_STUDENT_OVERRIDES, "augmentation.flip=true")
    with raises_user_error("unsupported_setting", match="augmentation.typos needs data=text"):
        text_workspace.prepare_experiment("data=spiral", "augmentation.typos=0.1")


def test_small_student_trains_on_gpu(text_workspace, without_figures):
    with FakeGpu() as gpu:
        run = text_workspace.run_command(*SMALL_STUDENT_OVERRIDES, "trainer=gpu")
    assert run.exit_code == 0, run.stderr
    assert gpu.step_count


def test_run_has_svm_members_and_baseline_and_saves_no_training_word(
    text_workspace, without_figures
):
    secret_word = "zqxjvk"
    table = TEXT_TABLE.copy()
    table.loc[[0, 47], "message"] += f" oh the oh the oh the {secret_word}"
    table.to_csv("texts.csv", index=False)

    run = text_workspace.run_command(
        *SMALL_STUDENT_OVERRIDES, "ensemble.backbones=[small,characters]", "ensemble.size=6"
    )

    assert run.exit_code == 0, run.stderr
    run_directory = RunDirectory(run.directory)
    assert run_directory.record.teacher.description == "3 heads on small and 3 character SVMs"
    assert run_directory.results.query("member % 2 == 1")["nll"].nunique() == 3

    predictions = read_predictions(run.directory)
    svm_classes = predictions.get_prediction("svm").mean.argmax(1).numpy()
    error_percentage = 100 * np.mean(svm_classes != predictions.test_labels)
    rows_by_model = {row[0]: row for row in compute_run_verdict(run_directory).table.rows}
    assert rows_by_model["character SVM"][1].startswith(f"{error_percentage:.2f}")

    predictor = load(run.directory)
    predictor.export("model.onnx")
    texts = ["the dog", "", "oh the " * 400 + "soup", "👍"]
    pd.testing.assert_frame_equal(
        load("model.onnx").predict(texts), predictor.predict(texts), atol=1e-4, check_dtype=False
    )
    for path in [*(run.directory / "model").iterdir(), text_workspace.directory / "model.onnx"]:
        assert secret_word[:5].encode() not in path.read_bytes()
