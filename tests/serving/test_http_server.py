"""The routes, limits, logs and command line of `end2 serve`, over loopback."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pandas as pd
import pytest
from http_helpers import (
    FIXTURES,
    TIMEOUT_SECONDS,
    assert_entries_match,
    serve_in_subprocess,
    serve_in_thread,
    to_json_rows,
)
from prometheus_client.parser import text_string_to_metric_families

from end2_lightning import load
from end2_lightning.serving.http_api.app import create_app
from end2_lightning.serving.http_api.handler import PredictionHandler
from end2_lightning.serving.http_api.server import open_listener

MODEL_PATH = FIXTURES / "v5/bundles/table_time/model.onnx"
ROWS = to_json_rows(pd.read_csv(FIXTURES / "v5/bundles/new_shops.csv"))
MAX_BODY_BYTES = 50_000
MAX_ROW_COUNT = 100
PRIVATE_VALUE = "private-value"


@pytest.fixture(scope="module")
def predictor():
    return load(MODEL_PATH)


@pytest.fixture(scope="module")
def client(predictor):
    handler = PredictionHandler(predictor, {}, MAX_ROW_COUNT)
    with serve_in_thread(create_app(handler, "shops", MAX_BODY_BYTES)) as client:
        yield client


def read_counters(client):
    """Return the service's counters by name. A status code is appended to its name."""
    counters = {}
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            if sample.name.startswith("end2_") and sample.name.endswith("_total"):
                counters[sample.name + sample.labels.get("status", "")] = sample.value
    return counters


def test_status_is_422_only_if_every_row_is_invalid(client):
    bodies = [ROWS[0], [], [ROWS[0], {}], {}, [{}, None]]

    responses = [client.post("/predict", json=body) for body in bodies]

    assert [response.status_code for response in responses] == [200, 200, 200, 422, 422]
    assert [len(response.json()) for response in responses] == [1, 0, 2, 1, 2]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"\xff\xfe\xfd", b"[" * 40_000], ids=["empty", "cut", "binary", "unclosed"]
)
def test_invalid_json_returns_400(client, body):
    response = client.post("/predict", content=body)

    assert response.status_code == 400
    assert response.json()["code"] == "invalid_json"


def test_request_above_a_limit_returns_413(client):
    largest_body = json.dumps(ROWS[0]).encode().ljust(MAX_BODY_BYTES)
    declared = client.post("/predict", content=largest_body + b" ")
    chunked = client.post("/predict", content=iter([largest_body, b" "]))
    too_many_rows = client.post("/predict", json=[ROWS[0]] * (MAX_ROW_COUNT + 1))

    for response, limit_text in [(declared, "50,000"), (chunked, "50,000"), (too_many_rows, "100")]:
        assert response.status_code == 413
        assert limit_text in response.json()["error"]
    assert client.post("/predict", content=largest_body).status_code == 200
    assert client.post("/predict", json=[ROWS[0]] * MAX_ROW_COUNT).status_code == 200


def test_counters_match_responses(client, predictor):
    rows = [*ROWS, ROWS[0] | {"rooms": 400}]
    before = read_counters(client)

    client.post("/predict", json=[*rows, {}])
    client.post("/predict", content=b"{")

    expected = predictor.predict(rows)
    increments = {}
    for name, value in read_counters(client).items():
        increments[name] = value - before.get(name, 0)
    assert increments["end2_requests_total200"] == increments["end2_requests_total400"] == 1
    assert increments["end2_predicted_rows_total"] == len(rows)
    assert increments["end2_invalid_rows_total"] == 1
    assert increments["end2_ood_rows_total"] == expected["is_ood"].sum() > 0
    assert increments["end2_accepted_rows_total"] == expected["accept"].sum()


def test_openapi_document_describes_columns_and_responses(client):
    response = client.get("/openapi.json")

    assert "://" not in response.text
    document = response.json()
    row_schema = document["components"]["schemas"]["Row"]
    assert list(row_schema["properties"]) == ["income", "rooms", "city", "branch", "opened"]
    assert row_schema["required"] == ["rooms", "city", "branch", "opened"]
    assert "bern" in row_schema["properties"]["city"]["examples"]

    operation = document["paths"]["/predict"]["post"]

    def validate_content(value, description):
        schema = description["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": document["components"]})

    (example,) = row_schema["examples"]
    validate_content(example, operation["requestBody"])
    validate_content(ROWS, operation["requestBody"])
    for body in ([example, {}], {}, [{}] * (MAX_ROW_COUNT + 1)):
        response = client.post("/predict", json=body)
        validate_content(response.json(), operation["responses"][str(response.status_code)])


def test_concurrent_clients_receive_matching_predictions(client, predictor):
    def send_batch(row_count):
        rows = [ROWS[0] | {"income": 100 * (row_count + index)} for index in range(row_count)]
        *entries, error = client.post("/predict", json=[*rows, {}]).json()
        assert_entries_match(entries, predictor.predict(rows))
        return error["row"]

    row_counts = list(range(1, 65, 2))
    with ThreadPoolExecutor(len(row_counts)) as pool:
        assert list(pool.map(send_batch, row_counts)) == row_counts


def test_health_responds_during_a_large_prediction(client, predictor, monkeypatch):
    has_started = threading.Event()
    may_finish = threading.Event()
    compute_outputs = predictor.compute_outputs

    def compute_blocked_outputs(inputs):
        has_started.set()
        assert may_finish.wait(TIMEOUT_SECONDS)
        return compute_outputs(inputs)

    monkeypatch.setattr(predictor, "compute_outputs", compute_blocked_outputs)
    with ThreadPoolExecutor(1) as pool:
        prediction = pool.submit(client.post, "/predict", json=[ROWS[0]] * MAX_ROW_COUNT)
        assert has_started.wait(TIMEOUT_SECONDS)
        health = client.get("/health")
        may_finish.set()

    assert health.json() == {"status": "ok", "model": "shops"}
    assert prediction.result().status_code == 200


def test_internal_error_is_logged_without_its_message(client, predictor, monkeypatch, caplog):
    def raise_error(_inputs):
        raise ValueError(PRIVATE_VALUE) from KeyError(PRIVATE_VALUE)

    monkeypatch.setattr(predictor, "compute_outputs", raise_error)

    response = client.post("/predict", json=ROWS[0])

    assert response.status_code == 500
    assert "ValueError" in caplog.text
    assert "raise_error" in caplog.text
    assert PRIVATE_VALUE not in caplog.text + response.text


def test_command_serves_on_loopback_and_logs_no_row(predictor):
    command = [sys.executable, "-m", "end2_lightning", "serve", f"run={MODEL_PATH}"]
    private_rows = [ROWS[0] | {name: PRIVATE_VALUE} for name in ("city", "rooms", "opened")]

    with serve_in_subprocess(*command, "max_body_mb=0.05", "threads=1") as server:
        entries = server.client.post("/predict", json=ROWS).json()
        server.client.post(f"/predict?city={PRIVATE_VALUE}", json=private_rows)
        server.client.post("/predict", content=f'{{"city": {PRIVATE_VALUE}')
        oversized = server.client.post("/predict", content=b" " * (MAX_BODY_BYTES + 1))

    assert_entries_match(entries, predictor.predict(ROWS))
    assert oversized.status_code == 413
    assert server.exit_code == 130
    assert server.output.splitlines()[1:] == ["Stopped."]


@pytest.mark.parametrize(
    ("argument", "expected_code"),
    [
        ("port=65536", "invalid_value"),
        ("port=http", "invalid_value"),
        ("max_body_mb=0", "invalid_value"),
        ("sheet=a", "unknown_setting"),
        ("run=absent.onnx", "file_not_found"),
        ("run=model.pt2", "unsupported_run_format"),
    ],
)
def test_command_rejects_invalid_option(workspace, argument, expected_code):
    result = workspace.run_command("serve", f"run={MODEL_PATH}", "port=0", argument)
    result.assert_user_error(expected_code)


def test_command_loads_bundle_and_reports_port_in_use(workspace):
    with open_listener("127.0.0.1", 0) as listener:
        _, port = listener.getsockname()
        result = workspace.run_command("serve", f"run={MODEL_PATH.parent}", f"port={port}")

    assert f"port={port}" in result.assert_user_error("address_unavailable")


def test_command_names_missing_extra(workspace, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)

    result = workspace.run_command("serve", f"run={MODEL_PATH}", "port=0")

    assert "end2-lightning[serve]" in result.assert_user_error("missing_dependency")
