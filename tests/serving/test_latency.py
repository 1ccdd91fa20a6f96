"""The size and the latency that a run records for its models."""

import json
import pickle
import re
import time
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import TINY_TABLE, make_loans_table
from sklearn.ensemble import RandomForestClassifier

from end2_lightning import distill
from end2_lightning.serving.latency import Servable, measure_serving_cost

pytestmark = pytest.mark.usefixtures("without_figures")


def test_slow_ensemble_latency_is_extrapolated(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)

    def make_predictor(member_count):
        def predict(inputs):
            clock.now += 0.01 * member_count * len(inputs)

        return predict

    model = Servable(make_predictor, member_count=100, byte_count=1)
    cost = measure_serving_cost([model], np.zeros((9, 2)), batch_sizes=(1, 256))

    assert cost.seconds_by_batch_size == pytest.approx({1: 1, 256: 256})
    assert re.fullmatch(r"5 of 100 members and \d of 256 rows", cost.extrapolated_from)
    assert clock.now < 3


def test_user_ensemble_is_timed_on_original_dataframe(tmp_path, monkeypatch):
    table = make_loans_table(400)
    features = table[["rooms", "income"]].fillna(4000)
    forest = RandomForestClassifier(3, random_state=0).fit(features, table["repaid"])
    original_predict_proba = RandomForestClassifier.predict_proba
    recorded_calls = set()

    def record_predict_proba(estimator, batch):
        recorded_calls.add((len(batch), *batch.columns))
        return original_predict_proba(estimator, batch)

    monkeypatch.setattr(RandomForestClassifier, "predict_proba", record_predict_proba)
    overrides = [
        override for override in TINY_TABLE if not override.startswith(("ensemble", "teacher"))
    ]
    distill(forest, features, overrides=overrides, output=tmp_path)

    run_record = json.loads((tmp_path / "run.json").read_text())
    cost = run_record["deployment"]["serving"]["ensemble"]
    pickle_size = len(pickle.dumps(forest, pickle.HIGHEST_PROTOCOL))
    assert cost["bytes"] == pytest.approx(pickle_size, rel=0.01)
    assert recorded_calls >= {(1, "rooms", "income"), (256, "rooms", "income")}
