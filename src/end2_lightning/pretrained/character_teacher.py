"""The entry `characters` of `ensemble.backbones`: members that are linear SVMs on character n-grams."""

from dataclasses import replace

import torch
from torch import Tensor

from end2_lightning.config import MemberConfig
from end2_lightning.data.preparation import PreparedData
from end2_lightning.pretrained import character_svm
from end2_lightning.pretrained.character_svm import CharacterSvm, LabeledTexts
from end2_lightning.pretrained.text_input import TextInputKind
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.teachers.base import Teacher, TeacherSetup
from end2_lightning.utils import console
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs
from end2_lightning.utils.seeds import create_generator

#: The entry of `ensemble.backbones` that selects `CharacterSvmTeacher`.
CHARACTERS_ENTRY = "characters"


def supports_character_svm(data: PreparedData) -> bool:
    """Return whether `data` has texts with one class each, and is within the size limits of the SVM."""
    if not isinstance(data.input_kind, TextInputKind):
        return False
    if not isinstance(data.task, ClassificationTask):
        return False
    # A fold follows the data that it was split from, so that their teachers have the same members.
    full_data = data if data.full_data is None else data.full_data
    return character_svm.is_svm_feasible(full_data.dataset.train, data.task.output_size)


class CharacterSvmTeacher(Teacher):
    """Members that read spelling, so that their errors differ from those of heads on pretrained embeddings.

    They alternate between `character_svm.ANALYZERS`. An SVM is deterministic, so any further members, and with
    `ensemble.bootstrap` all members, weight the rows by a Bayesian bootstrap.
    """

    config_type = MemberConfig
    unused_config_reason = "the members that are character SVMs have no such setting"

    def __init__(self, setup: TeacherSetup) -> None:
        if not supports_character_svm(setup.data):
            raise UserError(
                f"The entry {CHARACTERS_ENTRY} of ensemble.backbones needs data=text with one class per text, at most "
                f"{character_svm.MAX_CHARACTER_COUNT:,} training characters, and at most "
                f"{character_svm.MAX_CHARACTER_CLASS_PRODUCT:,} characters times classes. Remove it.",
                code="unsupported_setting",
            )
        super().__init__(setup)

    def fit(self) -> None:
        """Fit each member's SVM."""
        self._models: list[CharacterSvm] = []
        with console.create_progress_bar("Fitting character SVMs", self.size) as progress_bar:
            for member_index in range(self.size):
                self._models.append(self._fit_member(member_index))
                progress_bar.update()
        self.shared_bytes = sum(svm.model.coefficients.nbytes for svm in self._models)

    def _fit_member(self, member_index: int) -> CharacterSvm:
        data = self._setup.data
        rows = data.dataset.train
        train = LabeledTexts.from_rows(rows)
        cycle_index, analyzer_index = divmod(member_index, len(character_svm.ANALYZERS))
        if cycle_index > 0 or self.config.bootstrap:
            generator = create_generator(self.seed, "character SVM", member_index)
            factors = torch.empty_like(train.weights).exponential_(generator=generator)
            train = replace(train, weights=train.weights * factors)

        analyzers = [character_svm.ANALYZERS[analyzer_index]]
        c_values = character_svm.C_VALUES[:1]
        return character_svm.fit_character_svm(data.task, train, rows.splitter, analyzers, c_values)

    def label(self, member: int, inputs: Inputs) -> Tensor:
        return self._models[member].compute_logits(inputs["text"].tolist())

    def describe_members(self, member_count: int) -> str:
        return console.format_count(member_count, "character SVM")
