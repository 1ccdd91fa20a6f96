"""Free-text columns of a table: TF-IDF scores, training, export and privacy."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import TINY_FOLDS, TINY_TABLE
from sklearn.linear_model import Ridge
from tokenizers import Tokenizer

from end2_lightning import load
from end2_lightning.tabular.text_features import (
    TEACHER_WEIGHT,
    Vocabulary,
    compute_text_features,
    compute_tf_idf,
    fit_terms,
    split_into_words,
)

DATA_OVERRIDES = ["data=table", "data.path=notes.csv", "data.target=kept", "data.text_encoder=null"]
FILLER_WORDS = [f"word{index}" for index in range(150)]
OOD_TEXTS = [
    "Didn't FIT, 好看! Größe İyi ΟΔΟΣ",
    "",
    "ｇｏｏｄ\u00a0“good” … good—good 👍",
    "not good " * 200,
    "สวัสดี नमस्ते",
]


def make_notes_table(row_count, seed=0):
    """Return a table whose label depends on a bigram, and on no unigram. Nine rows contain a personal name."""
    generator = np.random.default_rng(seed)
    is_good, is_negated = generator.random((2, row_count)) < 0.5
    modifiers = np.where(is_negated, "not", "very")
    adjectives = np.where(is_good, "good", "bad")

    texts = []
    for index in range(row_count):
        prefix = generator.choice(FILLER_WORDS, 4)
        suffix = generator.choice(FILLER_WORDS, 3)
        words = [*prefix, modifiers[index], adjectives[index], *suffix]
        if index < 9:
            words.append("Zbigniew")
        texts.append(" ".join(words))

    ages = generator.integers(20, 60, row_count)
    return pd.DataFrame({"age": ages, "note": texts, "kept": is_good != is_negated})


def test_text_scores_match_sklearn_ridge():
    frame = make_notes_table(300)
    row_ids = np.arange(300)
    targets = frame[["kept", "age"]].to_numpy(float)
    vocabulary = Vocabulary.fit([frame["note"]], row_ids)
    tokens, _ = vocabulary.tokenize(frame["note"].tolist())
    terms = fit_terms(
        tokens, vocabulary.size, targets, row_ids, folds=row_ids % 10, embeddings=None
    )

    matrix = compute_tf_idf(tokens, vocabulary.size, terms).toarray()
    ridge = Ridge(terms.penalty, fit_intercept=False)
    ridge.fit(matrix, targets - targets.mean(0))
    scores = compute_text_features(tokens, vocabulary.size, terms)[:, 1:]
    assert scores == pytest.approx(ridge.predict(matrix), abs=2e-3)


def test_fit_terms_uses_only_informative_embeddings():
    generator = np.random.default_rng(0)
    vocabulary_size = 152
    row_ids = np.arange(600)
    folds = row_ids % 10
    token_ids = generator.integers(2, vocabulary_size, (600, 12))
    tokens = token_ids.astype(float)
    word_weights = generator.normal(size=vocabulary_size)
    logits = word_weights[token_ids].sum(1, keepdims=True) / 3

    noisy_labels = (logits + generator.logistic(size=(600, 1)) > 0).astype(float)
    terms = fit_terms(tokens, vocabulary_size, noisy_labels, row_ids, folds, embeddings=logits)
    assert terms.teacher_weight == TEACHER_WEIGHT

    clean_labels = (logits > 0).astype(float)
    noise = generator.normal(size=(600, 1))
    terms = fit_terms(tokens, vocabulary_size, clean_labels, row_ids, folds, embeddings=noise)
    assert terms.teacher_weight == 0


def assert_export_matches_predictions(workspace, run, input_form, new_rows, predictions):
    file_name = f"{input_form}.onnx"
    export = workspace.run_command(
        "export", f"run={run.directory}", f"output={file_name}", f"inputs={input_form}"
    )
    assert export.exit_code == 0
    exported_predictions = load(workspace.directory / file_name).predict(new_rows)
    expected = predictions.iloc[:, 1].tolist()
    assert exported_predictions.iloc[:, 1].tolist() == pytest.approx(expected, abs=1e-4)


def assert_exported_tokenizer_matches(directory, new_rows, predictions):
    """Assert that the exported tokenizer and ONNX Runtime reproduce `predictions` without this library."""
    tokenizer = Tokenizer.from_file(str(directory / "columns.tokenizer.json"))
    encodings = tokenizer.encode_batch(new_rows["note"].tolist())
    feed = {
        "age": new_rows["age"].to_numpy("float32"),
        "note": np.array([encoding.ids for encoding in encodings]),
    }
    session = onnxruntime.InferenceSession(directory / "columns.onnx")
    (confidences,) = session.run(["confidence"], feed)
    assert confidences == pytest.approx(predictions["confidence"], abs=1e-4)

    for text in OOD_TEXTS:
        normalized_text = tokenizer.normalizer.normalize_str(text)
        words_with_offsets = tokenizer.pre_tokenizer.pre_tokenize_str(normalized_text)
        assert [word for word, _ in words_with_offsets] == split_into_words(text)


def test_text_model_trains_and_exports_without_rare_words(workspace, tables_only):
    make_notes_table(600).to_csv(workspace.directory / "notes.csv", index=False)
    run = workspace.run_command(
        *DATA_OVERRIDES, *TINY_FOLDS, "data.folds=2", "model.steps=100", "ensemble.steps=100"
    )
    assert run.exit_code == 0, run.stderr
    assert "Texts: note" in run.stdout
    assert run.get_method_rows("end2_matched")["error"].iloc[0] < 0.05

    predictor = load(run.directory)
    ood_rows = make_notes_table(5, seed=2).assign(note=OOD_TEXTS)
    new_rows = pd.concat([make_notes_table(200, seed=1), ood_rows], ignore_index=True)
    predictions = predictor.predict(new_rows)
    predicted_labels = predictions["prediction"].astype(str).str.lower()
    is_correct = predicted_labels == new_rows["kept"].astype(str).str.lower()
    assert is_correct[:200].mean() > 0.95
    assert predictions["is_ood"][200:].all()
    false_alarm_rate = predictor.predict(make_notes_table(2000, seed=1))["is_ood"].mean()
    assert false_alarm_rate < 0.08

    for input_form in ("single", "columns"):
        assert_export_matches_predictions(workspace, run, input_form, new_rows, predictions)
    assert_exported_tokenizer_matches(workspace.directory, new_rows, predictions)

    stored_paths = [*(run.directory / "model").iterdir(), *workspace.directory.glob("columns.*")]
    for path in stored_paths:
        assert b"zbigniew" not in path.read_bytes().lower(), path
    assert "word7" in json.dumps(predictor.reader.to_spec())


def test_text_scores_do_not_leak_random_labels(workspace, tables_only):
    random_labels = np.random.default_rng(5).random(500) < 0.5
    frame = make_notes_table(500).assign(kept=random_labels)
    frame.to_csv(workspace.directory / "notes.csv", index=False)
    plan = workspace.prepare_experiment(*DATA_OVERRIDES, *TINY_FOLDS)
    assert plan.data.input_kind.columns.names == ["age", "note"]

    held_out_sets = [fold.data.dataset.test for fold in plan.splits[0].folds]
    for dataset in [plan.data.dataset.train, *held_out_sets]:
        scores = dataset.inputs[:, -1]
        correlation = np.corrcoef(scores, dataset.labels)[0, 1]
        assert abs(correlation) < 3 / len(dataset) ** 0.5


def test_data_drop_removes_text_column(workspace, tables_only):
    make_notes_table(500).to_csv(workspace.directory / "notes.csv", index=False)
    plan = workspace.prepare_experiment(*DATA_OVERRIDES, *TINY_TABLE, "data.drop=note")
    assert plan.data.input_kind.columns.names == ["age"]
