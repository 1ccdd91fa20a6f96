"""Predict the test rows of a text classifier's run with the character SVM, which the verdict compares with."""

from functools import partial

from end2_lightning.cache.keys import STAGE_VERSIONS, CacheKey
from end2_lightning.cache.store import Cache, CacheEntry
from end2_lightning.data.preparation import PreparedData
from end2_lightning.experiment.cross_validation import Split
from end2_lightning.losses.prediction import Prediction, concatenate_predictions
from end2_lightning.pretrained.character_svm import LabeledTexts, fit_character_svm, read_texts
from end2_lightning.pretrained.character_teacher import supports_character_svm
from end2_lightning.pretrained.text_reader import TEXTS_PER_CHUNK
from end2_lightning.utils import console


def predict_text_baseline(split: Split, cache: Cache) -> Prediction | None:
    """Return the SVM's prediction for the test rows of `split`, through `cache`, or None if it has no such baseline."""
    if not supports_character_svm(split.data):
        return None

    predictions = []
    test_splits = split.predicting_splits["test"]
    with console.create_progress_bar("Fitting the SVM baseline", len(test_splits)) as progress_bar:
        for test_split in test_splits:
            key = CacheKey(
                "character SVM",
                training=test_split.data.training_key,
                evaluation=test_split.data.evaluation_key,
                version=STAGE_VERSIONS["evaluation"],
            )
            compute_entry = partial(_compute_entry, test_split.data)
            entry = cache.get_directory("teachers", key).get_or_compute("test", compute_entry)
            predictions.append(Prediction(**entry.tensors))
            progress_bar.update()
    return concatenate_predictions(predictions)


def _compute_entry(data: PreparedData) -> CacheEntry:
    """Predict the test rows of `data`. The SVM also trains on the validation rows, as a user's would."""
    dataset = data.dataset
    row_sets = [dataset.train]
    is_fold = data.full_data is not None  # a fold's validation rows are its test rows
    if not is_fold and len(dataset.validation) > 0:
        row_sets.append(dataset.validation)
    svm = fit_character_svm(data.task, LabeledTexts.from_rows(*row_sets), dataset.train.splitter)

    predictions = []
    for start in range(0, len(dataset.test), TEXTS_PER_CHUNK):
        rows = dataset.test[start : start + TEXTS_PER_CHUNK]
        logits = svm.compute_logits(read_texts(rows))
        predictions.append(data.task.predict_single(logits))
    return CacheEntry(concatenate_predictions(predictions).get_tensors(), {})
