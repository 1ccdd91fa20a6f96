"""An ensemble of causal language models, whose members may be PEFT adapters on one base model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from end2_lightning.language.forward import (
    CausalModel,
    disable_training,
    get_vocabulary_size,
    run_causal_model,
)
from end2_lightning.language.tokens import TokenInputs
from end2_lightning.models.protocols import is_causal_language_model
from end2_lightning.utils.errors import UserError


class LanguageMember(NamedTuple):
    """A `model`, and the name of the adapter to activate in it, or None to use it as it is."""

    model: CausalModel
    adapter_name: str | None


class LanguageEnsemble:
    """Runs the members one at a time, so that memory does not grow with their number.

    Args:
        teacher: One PEFT model, each of whose adapters is a member, or a sequence of causal models.

    Raises:
        UserError: If `teacher` has another type, or if two of its members are the same network.
    """

    def __init__(self, teacher: object) -> None:
        self.members = _list_members(teacher)
        _check_members_are_distinct(self.members)

    def __len__(self) -> int:
        return len(self.members)

    def move_to(self, device: torch.device) -> None:
        """Move the members that are on the CPU to `device`. Any other placement is the user's choice."""
        for member in self.members:
            if member.model.device.type == "cpu":
                member.model.to(device)

    def iterate_logits(self, inputs: TokenInputs) -> Iterator[Tensor]:
        """Yield the logits [n, K] of each member in float32, without dropout or gradients."""
        for member in self.members:
            yield _compute_member_logits(member, inputs)

    def check_student(self, student: CausalModel) -> None:
        """Raise `UserError` if `student` has another vocabulary, or if training it would change a member."""
        vocabulary_size = get_vocabulary_size(student)
        trainable_ids = {id(weight) for weight in student.parameters() if weight.requires_grad}
        for index, member in enumerate(self.members):
            member_size = get_vocabulary_size(member.model)
            if member_size != vocabulary_size:
                raise UserError(
                    f"Member {index} has a vocabulary of {member_size} tokens, and the student one of "
                    f"{vocabulary_size}. Choose models with the same tokenizer.",
                    code="output_shape_mismatch",
                )
            shares_weights = any(
                id(weight) in trainable_ids for weight in member.model.parameters()
            )
            if shares_weights or _get_base_model(member.model) is _get_base_model(student):
                raise UserError(
                    f"The student shares its layers with member {index}, because PEFT modifies a base model in "
                    "place. Load the student's model separately.",
                    code="invalid_teacher",
                )


def _compute_member_logits(member: LanguageMember, inputs: TokenInputs) -> Tensor:
    model = member.model
    # Autocast would round each member's logits differently, and that noise would count as knowledge uncertainty.
    full_precision = torch.autocast(model.device.type, enabled=False)
    with _activate_adapter(model, member.adapter_name), disable_training(model), full_precision:
        return run_causal_model(model, inputs).logits.float()


@contextmanager
def _activate_adapter(model: CausalModel, adapter_name: str | None) -> Iterator[None]:
    """Select an adapter. Afterwards, restore the active one and `requires_grad`, which `set_adapter` also changes."""
    if adapter_name is None:
        yield
        return
    gradient_flags = [(weight, weight.requires_grad) for weight in model.parameters()]
    previous_name = _get_active_adapter(model)
    try:
        model.set_adapter(adapter_name)
        yield
    finally:
        model.set_adapter(previous_name)
        for weight, requires_grad in gradient_flags:
            weight.requires_grad_(requires_grad)


def _list_members(teacher: object) -> list[LanguageMember]:
    if is_causal_language_model(teacher) and hasattr(teacher, "peft_config"):
        return [LanguageMember(teacher, name) for name in teacher.peft_config]

    models: list[CausalModel] = []
    if isinstance(teacher, Sequence | nn.ModuleList):
        models = list(teacher)
    if not models or not all(is_causal_language_model(model) for model in models):
        raise UserError(
            f"teacher is a {type(teacher).__name__}; expected a PEFT model with an adapter for each member, or a "
            "list of causal language models.",
            code="invalid_teacher",
        )
    members = []
    for model in models:
        adapter_name = None
        if hasattr(model, "get_base_model") and len(model.peft_config) > 1:
            # Several PEFT models may wrap the same layers, in which the last one's adapter is active.
            adapter_name = model.active_adapter
        members.append(LanguageMember(model, adapter_name))
    return members


def _get_active_adapter(model: CausalModel) -> str:
    if hasattr(model, "get_base_model"):
        return model.active_adapter
    return model.active_adapters()[0]  # Transformers has loaded the adapters itself.


def _get_base_model(model: CausalModel) -> CausalModel:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _check_members_are_distinct(members: Sequence[LanguageMember]) -> None:
    """Raise `UserError` unless the members on each base model have different adapter names."""
    names_by_base: dict[int, list[str | None]] = {}
    for index, member in enumerate(members):
        names = names_by_base.setdefault(id(_get_base_model(member.model)), [])
        if names and (member.adapter_name in (None, *names) or None in names):
            raise UserError(
                f"Member {index} is the same network as an earlier one, because PEFT modifies a base model in "
                "place. Load each adapter under its own adapter_name, and pass that one PEFT model as teacher.",
                code="invalid_teacher",
            )
        names.append(member.adapter_name)
