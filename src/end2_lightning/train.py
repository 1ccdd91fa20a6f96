"""One experiment, from its config to its output directory.

The command line, `distill` and the estimators all call `prepare_experiment`, which only loads and validates, and
then `run_experiment`. Members, teacher outputs and students are cached, so a second run computes only what is missing.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from end2_lightning.cache.store import Cache
from end2_lightning.config import ExperimentConfig
from end2_lightning.data.dataset import Dataset
from end2_lightning.data.preparation import load_datasets
from end2_lightning.experiment.duration import print_time_estimate
from end2_lightning.experiment.evaluation import evaluate_models
from end2_lightning.experiment.plan import (
    ExperimentPlan,
    create_training_resources,
    resolve_student_method,
)
from end2_lightning.experiment.postprocessing import fit_postprocessing
from end2_lightning.experiment.preparation import (
    EnsembleFactory,
    prepare_data,
    prepare_random_split,
    read_precomputed_outputs,
    reserve_validation_rows,
    resolve_ensemble_constructor,
)
from end2_lightning.experiment.publishing import ExperimentOutcome, publish_results
from end2_lightning.experiment.results import write_results
from end2_lightning.experiment.students import (
    compute_teacher_outputs,
    plan_controls,
    plan_students,
    train_students,
)
from end2_lightning.experiment.validation import (
    check_auxiliary_outputs,
    check_config,
    check_held_out_rows,
)
from end2_lightning.integrations.precomputed_ensemble import PrecomputedOutputs
from end2_lightning.teachers.ensemble import train_ensembles
from end2_lightning.training.epoch_records import CurveWriter
from end2_lightning.utils import diagnostics
from end2_lightning.utils.console import start_stage
from end2_lightning.utils.process_state import configure_torch, retain_freed_memory
from end2_lightning.utils.progress import Stage


def run_experiment(
    plan: ExperimentPlan, output_directory: Path, curve_writers: Sequence[CurveWriter] = ()
) -> ExperimentOutcome:
    """Train the ensemble, distill it into students, evaluate them, and write the results.

    Args:
        plan: The result of `prepare_experiment`.
        output_directory: Receives the results. Its model is unchanged if the run raises or is rejected.
        curve_writers: Receive the metrics of each training epoch.

    Returns:
        The location of the results, and whether a gate failed.
    """
    resources = plan.resources
    resources.curve_writers = curve_writers
    resources.output_directory = output_directory

    with configure_torch(plan.config.threads), resources.hardware.translate_memory_errors():
        print_time_estimate(plan)

        with resources.process_pool.keep_alive():  # All fits reuse the same DDP processes.
            start_stage(Stage.TEACHER)
            train_ensembles(plan.ensembles)

            start_stage(Stage.TEACHER_OUTPUTS)
            teacher_outputs = compute_teacher_outputs(plan.students)

            start_stage(Stage.STUDENTS)
            students = train_students(plan.students, teacher_outputs)
            controls = train_students(plan.controls, teacher_outputs={})

        start_stage(Stage.EVALUATION)
        evaluations = evaluate_models(plan, students, controls)

        start_stage(Stage.CALIBRATION)
        postprocessing = fit_postprocessing(evaluations[0].bundles, plan.splits[0], plan.config)

        start_stage(Stage.RESULTS)
        with TemporaryDirectory() as staging_directory:
            write_results(Path(staging_directory), plan, evaluations, postprocessing)
            return publish_results(Path(staging_directory), output_directory, plan, evaluations)


def prepare_experiment(
    config: ExperimentConfig,
    cache: Cache,
    load_data: Callable[[], Sequence[Dataset]],
    precomputed_outputs: PrecomputedOutputs | None = None,
    max_ensemble_size: int = 0,
) -> ExperimentPlan:
    """Load the data and validate `config` against it. Nothing is trained.

    Args:
        config: The composed configuration.
        cache: Stores members, teacher outputs and students.
        load_data: Returns a dataset for each split. It is called after the checks that need no data.
        precomputed_outputs: The outputs of a user's ensemble, which replace `config.teacher`.
        max_ensemble_size: In a sweep, the largest `ensemble.size` of any job.

    Returns:
        The argument of `run_experiment`.

    Raises:
        UserError: If the experiment cannot run as configured.
    """
    check_config(config)
    ensemble_constructor = resolve_ensemble_constructor(config, precomputed_outputs)
    resources = create_training_resources(config, cache)
    method = resolve_student_method(config)
    ensemble_factory = EnsembleFactory(ensemble_constructor, config, resources, max_ensemble_size)

    with configure_torch(config.threads), diagnostics.collect_findings() as findings:
        splits = prepare_data(config, load_data(), method, ensemble_factory, precomputed_outputs)
        random_split = prepare_random_split(config, splits[0], ensemble_factory)
        # Precomputed outputs determine `ensemble.size`.
        config = replace(config, ensemble=splits[0].ensemble.config)
        students = plan_students(config, method, splits, resources)
        controls = plan_controls(students, splits)

    check_held_out_rows(config, splits[0])
    return ExperimentPlan(config, resources, splits, random_split, students, controls, findings)


def prepare_experiment_from_config(
    config: ExperimentConfig, cache: Cache, max_ensemble_size: int = 0
) -> ExperimentPlan:
    """Call `prepare_experiment` with the data and the teacher that `config` names, as the command line does.

    See `prepare_experiment` for `cache`, `max_ensemble_size` and the return value.
    """
    config = reserve_validation_rows(config)
    precomputed_outputs = read_precomputed_outputs(config)
    load_data = partial(load_datasets, config)
    plan = prepare_experiment(config, cache, load_data, precomputed_outputs, max_ensemble_size)
    plan.findings.extend(check_auxiliary_outputs(plan))
    retain_freed_memory(plan.data.task.output_size)
    return plan
