"""`distill`: from a user's ensemble in memory to one small model, through the same pipeline as the commands."""

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from end2_lightning.api.inputs import DistillInputs
from end2_lightning.artifacts.bundle import read_bundle
from end2_lightning.artifacts.manifest import check_run_directory
from end2_lightning.artifacts.run_directory import MODEL_DIRECTORY, RunDirectory
from end2_lightning.cache.store import Cache
from end2_lightning.config import ExperimentConfig
from end2_lightning.data.dataset import Dataset
from end2_lightning.deployment.verdict import Verdict, compute_run_verdict, get_run_warnings
from end2_lightning.hydra_app.compose import compose_config
from end2_lightning.integrations.precomputed_ensemble import PrecomputedOutputs
from end2_lightning.serving.torch_predictor import Predictor
from end2_lightning.train import prepare_experiment, run_experiment
from end2_lightning.training.trainer_options import is_progress_enabled
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.diagnostics import Finding
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.process_state import configure_torch, preserve_environment


def distill(
    members: Any,
    x: Any,
    y: Any = None,
    *,
    x_test: Any = None,
    y_test: Any = None,
    x_ood: Any = None,
    x_auxiliary: Any = None,
    classes: Sequence[str] = (),
    groups: Any = None,
    folds: Any = None,
    sample_weight: Any = None,
    task: str = "classification",
    kind: str = "logits",
    overrides: Iterable[str] = (),
    output: str | os.PathLike[str] | None = None,
) -> Predictor:
    """Distill an existing ensemble into one student.

    Inputs are arrays, tensors, DataFrames, lists of texts, or map-style torch Datasets, which may include labels.
    A verdict needs rows that the members were not trained on, so pass either `x_test` or `folds`.

    Args:
        members: The ensemble, such as a list of torch modules or of scikit-learn estimators, or a random forest.
        x: The N training inputs.
        y: Their labels [N]. The metrics and the control use them, and the student only with `model.label_weight`.
        x_test: Held-out inputs.
        y_test: Their labels.
        x_ood: Out-of-distribution inputs, to evaluate OOD detection on.
        x_auxiliary: Further unlabeled inputs to distill on. By default they are synthetic.
        classes: The candidate classes of a zero-shot member, if the labels do not name them.
        groups: The group [N] of each training row, such as its customer.
        folds: The fold [N] of each training row, if the members come from a cross-validation. The first member is the
            one that was trained without the lowest fold.
        sample_weight: The weight [N] of each training row.
        task: "classification" or "regression".
        kind: Whether torch modules return "logits" or "probabilities".
        overrides: Config overrides, as `KEY=VALUE` strings.
        output: A directory for the run and its report. Without one, no file is left on disk.

    Returns:
        The student, as `load` would return it, with the run's results.csv as `results`.

    Raises:
        UserError: If an argument is invalid, every student diverges, or a gate fails.

    >>> import numpy as np
    >>> from sklearn.linear_model import LogisticRegression
    >>> x = np.random.default_rng(0).normal(size=(300, 2))
    >>> y = np.where(x[:, 0] > 0, "yes", "no")
    >>> members = [LogisticRegression().fit(x[start::3], y[start::3]) for start in range(3)]
    >>> overrides = ["model.steps=100", "model.min_epochs=1", "auxiliary.synthetic_rows=1000"]
    >>> overrides.append("+trainer.enable_progress_bar=false")
    >>> student = distill(members, x, overrides=overrides)  # doctest: +ELLIPSIS
    Trained 1 student ...
    >>> student.predict([[2.0, 0.0], [-2.0, 0.0]])["prediction"].tolist()
    ['yes', 'no']
    """
    with preserve_environment(), configure_torch():
        inputs = {"x": x, "x_test": x_test, "x_ood": x_ood, "x_auxiliary": x_auxiliary}
        labels = {"y": y, "y_test": y_test}
        distill_inputs = DistillInputs(inputs, labels, groups, folds, sample_weight, classes)
        config = compose_config(
            [*distill_inputs.get_implied_overrides(), f"data.task={task}", *overrides]
        )
        config = distill_inputs.adapt_config(config)
        check_output_directory(output)

        with diagnostics.collect_findings() as findings:
            dataset, teacher_outputs = distill_inputs.compute_teacher_outputs(members, kind, config)
        student, _ = train_in_memory(config, lambda: [dataset], output, teacher_outputs, findings)
        return student


def check_output_directory(output: str | os.PathLike[str] | None) -> None:
    """Raise `UserError` if `output` is set and a run may not write into it. Call this before any expensive work."""
    if output:
        check_run_directory(Path(output), [])


def train_in_memory(
    config: ExperimentConfig,
    load_data: Callable[[], Sequence[Dataset]],
    output: str | os.PathLike[str] | None,
    precomputed_outputs: PrecomputedOutputs | None = None,
    findings: Sequence[Finding] = (),
) -> tuple[Predictor, Verdict]:
    """Run an experiment with a temporary cache, and print its verdict.

    Args:
        config: The composed configuration.
        load_data: Returns a dataset for each split.
        output: A directory for the run and its report. Nothing else stays on disk.
        precomputed_outputs: The outputs of a user's ensemble, which replace `config.teacher`.
        findings: Findings that were already emitted, to be recorded before those of the run.

    Returns:
        The saved model and the verdict.

    Raises:
        UserError: If the run has no model, or a gate fails.
    """
    from end2_lightning.reporting.run_report import write_run_report  # matplotlib is slow to import

    if config.trainer.get("profiler") and not output:
        raise UserError(
            "trainer.profiler writes its reports into the run's directory. Pass output=DIRECTORY.",
            code="missing_setting",
        )
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        console.show_progress(is_progress_enabled(config.trainer)),
    ):
        cache = Cache(Path(temporary_directory, "cache"))
        plan = prepare_experiment(config, cache, load_data, precomputed_outputs)
        plan.findings[:0] = findings
        output_directory = Path(output) if output else Path(temporary_directory, "run")
        outcome = run_experiment(plan, output_directory)

        run = RunDirectory(outcome.directory)
        for warning in get_run_warnings(run):
            if warning not in plan.findings:  # loading the data has already emitted `plan.findings`
                diagnostics.emit_finding(warning)
        if not (run.path / MODEL_DIRECTORY).is_dir():
            raise UserError(
                "There is no student to return. If it diverged, pass overrides=['model.lr=0.001'].",
                code="diverged",
            )
        if output:
            write_run_report(run.path)

        verdict = compute_run_verdict(run)
        console.print_message(verdict.to_text(console.get_wrap_width()))
        if outcome.rejection:
            raise UserError(outcome.rejection, code="gate_failed")
        return Predictor(read_bundle(run.path), run.results), verdict
