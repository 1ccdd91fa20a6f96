"""One experiment with `data=language`: LoRA members of a causal model, their students, and the controls.

It has the stages of train.py. Each is cached, so a second run computes only what is missing.
"""

from dataclasses import replace
from pathlib import Path

from end2_lightning.config import TrainingConfig, narrow_config
from end2_lightning.experiment.language_plan import LanguagePlan
from end2_lightning.experiment.language_results import ScoredModel, write_language_results
from end2_lightning.experiment.language_teacher import LanguageTeacher, score_adapter
from end2_lightning.experiment.language_training import AdapterJob, TrainedAdapter, train_adapter
from end2_lightning.losses.categorical import SupervisedLoss
from end2_lightning.utils.console import start_stage
from end2_lightning.utils.process_state import configure_torch
from end2_lightning.utils.progress import Stage
from end2_lightning.utils.seeds import derive_seed


def run_language_experiment(plan: LanguagePlan, output_directory: Path) -> float:
    """Train the members and the students, evaluate them, and write the results into `output_directory`.

    Returns:
        The students' mean of `plan.config.objective`.
    """
    with configure_torch(plan.config.threads), plan.hardware.translate_memory_errors():
        start_stage(Stage.TEACHER)
        teacher = LanguageTeacher(plan, train_members(plan))
        start_stage(Stage.STUDENTS)
        students = train_students(plan, teacher)
        controls = train_controls(plan, students)
        start_stage(Stage.EVALUATION)
        models = score_models(plan, teacher, [*students, *controls])
        start_stage(Stage.RESULTS)
        return write_language_results(output_directory, plan, models)


def train_members(plan: LanguagePlan) -> list[TrainedAdapter]:
    """Return the members, which differ in their initial adapters and in their batches."""
    config = plan.config.ensemble
    training = narrow_config(config, TrainingConfig)
    members = []
    for index in range(config.size):
        seed = derive_seed(config.seed, "language_member", index)
        job = AdapterJob("member", index, plan.member_spec, SupervisedLoss(), training, seed)
        members.append(train_adapter(plan, job))
    return members


def train_students(plan: LanguagePlan, teacher: LanguageTeacher) -> list[TrainedAdapter]:
    """Return one student of `teacher` for each repeat."""
    config = plan.config
    students = []
    for index in range(config.repeats):
        initial_model = None
        if config.model.warm_start:
            initial_model = teacher.members[index % len(teacher.members)]
        job = AdapterJob(
            "student",
            index,
            plan.student_spec,
            plan.method,
            narrow_config(config.model, TrainingConfig),
            seed=derive_seed(config.seed, "language_student", index),
            label_weight=config.model.label_weight,
            initial_model=initial_model,
            teacher_key=teacher.targets_key,
        )
        students.append(train_adapter(plan, job, teacher.load_targets))
    return students


def train_controls(plan: LanguagePlan, students: list[TrainedAdapter]) -> list[TrainedAdapter]:
    """With `control=true`, train on the labels alone, with each student's initial weights, batches and optimizer."""
    if not plan.config.control:
        return []
    controls = []
    for student in students:
        job = replace(
            student.job, role="control", method=SupervisedLoss(), label_weight=0.0, teacher_key=None
        )
        controls.append(train_adapter(plan, job))
    return controls


def score_models(
    plan: LanguagePlan, teacher: LanguageTeacher, adapters: list[TrainedAdapter]
) -> list[ScoredModel]:
    """Score the ensemble, its members and `adapters` on every held-out split, and return them in that order."""
    split_names = [name for name in plan.splits if name != "train"]
    teacher_scores = {name: teacher.score_split(name) for name in split_names}
    teacher.release_memory()
    models = []
    for index, member in enumerate([None, *teacher.members]):
        split_scores = {name: scores[index] for name, scores in teacher_scores.items()}
        models.append(ScoredModel(member, split_scores))
    for adapter in adapters:
        models.append(ScoredModel(adapter, score_adapter(plan, adapter, split_names)))
    return models
