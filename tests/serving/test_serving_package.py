"""The serving distribution, installed alone from a git URL into an empty environment."""

import base64
import os
import subprocess
import sys
import tomllib
import venv

import pandas as pd
import pytest
from helpers import ROOT, TINY_HOLDOUT, commit_repository_copy, make_loans_table
from http_helpers import FIXTURES, INPUTS, assert_entries_match, serve_in_subprocess, to_json_rows

from end2_lightning import load
from end2_lightning.utils import extras

MAX_ENVIRONMENT_BYTES = 300 * 10**6
IMAGE_MODEL_PATH = FIXTURES / "v2/exports/images/model.onnx"
TEXT_MODEL_PATH = FIXTURES / "v3/exports/text/model.onnx"
TABLE_MODEL_PATH = FIXTURES / "v2/exports/columns/model.onnx"


class ServingEnvironment:
    """An empty virtual environment in `directory`, into which the distribution at `url` can be installed."""

    def __init__(self, directory, url):
        venv.create(directory, symlinks=True)
        self.directory = directory
        self.url = url
        # With PYTHONPATH, the checkout would be imported in place of the installed package.
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def install(self, requirement):
        pip = [sys.executable, "-m", "pip", "--python", self.directory / "bin" / "python"]
        command = [*pip, "install", "-q", "--no-compile", f"{requirement} @ {self.url}"]
        subprocess.run(command, env=self.variables, check=True)

    def run(self, program, *arguments):
        command = [self.directory / "bin" / program, *arguments]
        return subprocess.run(
            command, cwd=self.directory, env=self.variables, capture_output=True, text=True
        )

    def predict_over_http(self, model_path, rows):
        command = [self.directory / "bin" / "end2", "serve", f"run={model_path}"]
        with serve_in_subprocess(*command, environment=self.variables) as server:
            return server.client.post("/predict", json=rows).json()

    def count_bytes(self):
        return sum(path.lstat().st_size for path in self.directory.rglob("*"))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    repository_url = commit_repository_copy(tmp_path_factory.mktemp("clone"))
    url = f"{repository_url}#subdirectory=packaging/serving"
    environment = ServingEnvironment(tmp_path_factory.mktemp("environment"), url)
    environment.install(extras.SERVING_DISTRIBUTION)
    return environment


def read_project(directory):
    return tomllib.loads((directory / "pyproject.toml").read_text())["project"]


def list_requirements(project):
    requirements = set(project["dependencies"])
    for extra_requirements in project["optional-dependencies"].values():
        requirements.update(extra_requirements)
    return requirements


def assert_one_line_error(process, expected_text):
    assert process.returncode == 1
    (line,) = process.stderr.splitlines()
    assert expected_text in line


def test_metadata_agrees_with_full_distribution():
    full = read_project(ROOT)
    serving = read_project(ROOT / "packaging" / "serving")

    assert list_requirements(serving) <= list_requirements(full)
    assert set(full["optional-dependencies"]["serve"]) <= set(serving["dependencies"])
    assert set(serving["optional-dependencies"]) == set(extras.SERVING_EXTRAS.values())
    assert serving["name"] == extras.SERVING_DISTRIBUTION
    assert serving["requires-python"] == full["requires-python"]


@pytest.mark.slow
@pytest.mark.usefixtures("tables_only", "short_detector_training")
def test_small_environment_serves_new_export(environment, workspace):
    make_loans_table(400).to_csv(workspace.directory / "loans.csv", index=False)
    overrides = ["data=table", "data.path=loans.csv", "data.target=repaid", *TINY_HOLDOUT]
    run = workspace.run_command(*overrides, "calibration.coverage=0.9")
    assert run.exit_code == 0, run.stderr
    model_path = workspace.directory / "loans.onnx"
    load(run.directory).export(model_path)
    rows = to_json_rows(make_loans_table(100, seed=1))

    entries = environment.predict_over_http(model_path, rows)

    assert_entries_match(entries, load(model_path).predict(rows))
    expected = load(run.directory).predict(rows)
    assert [entry["p_yes"] for entry in entries] == pytest.approx(
        expected["p_yes"].tolist(), abs=1e-4
    )
    assert environment.count_bytes() < MAX_ENVIRONMENT_BYTES
    site_names = {path.name for path in environment.directory.glob("lib/*/site-packages/*")}
    assert "end2_lightning" in site_names
    assert site_names.isdisjoint({"torch", "pytorch_lightning", "hydra", "wandb"})


@pytest.mark.slow
def test_predict_and_help_commands_run(environment, tmp_path):
    input_path = INPUTS / "new_loans.csv"
    output_path = tmp_path / "predictions.csv"
    arguments = [f"run={TABLE_MODEL_PATH}", f"input={input_path}", f"output={output_path}"]

    process = environment.run("end2", "predict", *arguments)

    assert process.returncode == 0, process.stderr
    expected = load(TABLE_MODEL_PATH).predict(input_path)
    assert pd.read_csv(output_path)["p_yes"].tolist() == pytest.approx(expected["p_yes"].tolist())
    assert "end2 serve" in environment.run("end2", "--help").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["data=mnist", "-m"],
        ["why", "seed"],
        ["export", "run=run", "output=model.onnx"],
        ["serve", f"run={FIXTURES / 'v4/labels'}", "port=0"],
    ],
    ids=["default", "sweep", "why", "export", "bundle"],
)
def test_command_of_full_package_prints_one_message(environment, arguments):
    assert_one_line_error(environment.run("end2", *arguments), "needs the full package")


@pytest.mark.slow
def test_importing_training_api_names_full_package(environment):
    process = environment.run("python", "-c", "from end2_lightning import distill")
    assert "distill needs the full package" in process.stderr


@pytest.mark.slow
def test_text_and_image_models_need_their_extras(environment):
    for model_path, extra in [(TEXT_MODEL_PATH, "text"), (IMAGE_MODEL_PATH, "images")]:
        process = environment.run("end2", "serve", f"run={model_path}", "port=0")
        assert_one_line_error(process, f"end2-lightning-serving[{extra}]")

    environment.install(f"{extras.SERVING_DISTRIBUTION}[text,images]")

    texts = ["my dog cat wolf", "old rome paris tokyo"]
    entries = environment.predict_over_http(TEXT_MODEL_PATH, texts)
    assert_entries_match(entries, load(TEXT_MODEL_PATH).predict(texts))
    image_path = INPUTS / "new" / "0.png"
    image = base64.b64encode(image_path.read_bytes()).decode()
    expected = load(IMAGE_MODEL_PATH).predict(image_path).drop(columns="file")
    assert_entries_match(environment.predict_over_http(IMAGE_MODEL_PATH, image), expected)
    assert environment.count_bytes() < MAX_ENVIRONMENT_BYTES
