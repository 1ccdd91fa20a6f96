"""`split_members`, for one module that returns the outputs of all members, as BatchEnsemble and MIMO do.

B counts the rows of a batch, M members and K outputs.
"""

import math
from enum import Enum
from numbers import Integral

import torch
from torch import Tensor, nn

from end2_lightning.models.layers import extract_logits
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs

#: The maximum number of rows of a batch that are tried in the search for the layout.
MAX_PROBE_COUNT = 8
#: An output is unchanged between two forward passes if it differs by at most this fraction of the largest output.
RERUN_TOLERANCE = 1e-5
#: The same limit for equal rows at two indices of a batch, which a 16-bit matrix product may round differently.
EQUAL_ROW_TOLERANCE = 0.02


class Layout(Enum):
    """The index in a module's outputs of member m's outputs for row b."""

    ROWS_FIRST = "[b, m]"
    MEMBERS_FIRST = "[m, b]"
    ROW_MAJOR = "[b·M + m]"
    MEMBER_MAJOR = "[m·B + b]"

    def matches(self, outputs: Tensor, row_count: int, member_count: int) -> bool:
        """Return whether the shape of `outputs` is that of this layout for `row_count` rows and `member_count`."""
        match self:
            case Layout.ROWS_FIRST:
                return outputs.ndim > 2 and outputs.shape[:2] == (row_count, member_count)
            case Layout.MEMBERS_FIRST:
                return outputs.ndim > 2 and outputs.shape[:2] == (member_count, row_count)
            case _:
                return outputs.shape[:1] == (member_count * row_count,)

    def arrange_outputs(self, outputs: Tensor, member_count: int) -> Tensor:
        """Return `outputs` of `member_count` members, which have this layout, as [B, M, ...]."""
        match self:
            case Layout.ROWS_FIRST:
                return outputs
            case Layout.MEMBERS_FIRST:
                return outputs.transpose(0, 1)
            case Layout.ROW_MAJOR:
                return outputs.unflatten(0, (-1, member_count))
            case Layout.MEMBER_MAJOR:
                return outputs.unflatten(0, (member_count, -1)).transpose(0, 1)


class JointMembers(nn.Module):
    """Returns the outputs [B, M, ...] of `module`, which computes all `member_count` members in one forward pass.

    The shape [M·B, K] does not reveal the order of its rows. The first call therefore replaces one input of a small
    batch, and observes which outputs change.
    """

    def __init__(self, module: nn.Module, member_count: int) -> None:
        super().__init__()
        self.module = module
        self.member_count = member_count
        self._layout: Layout | None = None

    def forward(self, inputs: Inputs) -> Tensor:
        if self._layout is not None:
            return self._compute_outputs(inputs, self._layout)

        layouts = self._find_layouts(inputs)
        if len(layouts) == 1:
            self._layout = layouts[0]
            return self._compute_outputs(inputs, self._layout)

        # These inputs do not reveal the order. For a single row, both orders are the same.
        row_outputs = [
            self._compute_outputs(inputs[index : index + 1], layouts[0])
            for index in range(len(inputs))
        ]
        return torch.cat(row_outputs)

    def _compute_outputs(self, inputs: Inputs, layout: Layout) -> Tensor:
        outputs = self._run_module(inputs)
        if not layout.matches(outputs, len(inputs), self.member_count):
            raise self._create_shape_error(outputs, len(inputs))
        return layout.arrange_outputs(outputs, self.member_count)

    def _run_module(self, inputs: Inputs) -> Tensor:
        outputs = extract_logits(self.module(inputs))
        if not isinstance(outputs, Tensor):
            raise UserError(
                f"The module of split_members returns a {type(outputs).__name__}; expected one tensor with the "
                "outputs of all members. Stack them as [B, M, K].",
                code="output_shape_mismatch",
            )
        return outputs

    @torch.no_grad()
    def _run_probe(self, inputs: Inputs, row_indices: list[int], seed: int = 0) -> Tensor:
        """Return the module's outputs for `inputs[row_indices]`. `seed` fixes any dropout masks or sampled weights."""
        gpus = {parameter.device for parameter in self.parameters() if parameter.is_cuda}
        with torch.random.fork_rng(devices=list(gpus)):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(seed)
            return self._run_module(inputs[torch.tensor(row_indices)])

    def _find_layouts(self, inputs: Inputs) -> list[Layout]:
        """Return the layouts that agree with the module's behavior on rows of `inputs`. There is at least one."""
        member_count = self.member_count
        # With B = M, the shapes [B, M, K] and [M, B, K] would be equal.
        row_count = 3 if member_count == 2 else 2
        equal_indices = [0] * row_count
        reference = self._run_probe(inputs, equal_indices)
        layouts = [
            layout for layout in Layout if layout.matches(reference, row_count, member_count)
        ]
        if not layouts:
            raise self._create_shape_error(reference, row_count)

        stride = math.ceil(len(inputs) / MAX_PROBE_COUNT)
        for other_index in range(len(inputs) - 1, 0, -stride):
            if len(layouts) < 2:
                break
            outputs = self._run_probe(inputs, [*equal_indices[:-1], other_index])
            is_unchanged = _mark_close_values(outputs, reference, RERUN_TOLERANCE)
            layouts = [
                layout
                for layout in layouts
                if layout.arrange_outputs(is_unchanged, member_count)[:-1].all()
            ]
        if not layouts:
            raise UserError(
                "The order of the module's outputs [M·B, K] cannot be determined: replacing one input changes the "
                f"outputs of others. {self._describe_mode()}Make it return [B, M, K].",
                code="ambiguous_member_order",
            )

        reseeded = self._run_probe(inputs, equal_indices, seed=1)
        if _mark_close_values(reseeded, reference, RERUN_TOLERANCE).all():
            return self._select_consistent_layouts(layouts, reference)
        return layouts

    def _select_consistent_layouts(self, layouts: list[Layout], outputs: Tensor) -> list[Layout]:
        """Return the `layouts` in which the `outputs` of a deterministic module for equal rows are equal."""
        consistent_layouts = []
        for layout in layouts:
            arranged = layout.arrange_outputs(outputs, self.member_count)
            if _mark_close_values(arranged, arranged[:1], EQUAL_ROW_TOLERANCE).all():
                consistent_layouts.append(layout)
        if not consistent_layouts:
            raise UserError(
                "The module returns different outputs for equal inputs, so its members depend on a row's index in the "
                "batch. Repeat the inputs in the order that its layers expect: BatchEnsemble layers need "
                "x.repeat(M, ...), not repeat_interleave.",
                code="ambiguous_member_order",
            )
        return consistent_layouts

    def _describe_mode(self) -> str:
        """Return a sentence that recommends evaluation mode if the module is in training mode, or an empty string."""
        return "It is in training mode, so call eval() first. " if self.module.training else ""

    def _create_shape_error(self, outputs: Tensor, row_count: int) -> UserError:
        member_count = self.member_count
        return UserError(
            f"The module returns the shape {tuple(outputs.shape)} for {row_count} inputs; with "
            f"member_count={member_count}, expected ({row_count}, {member_count}, K) or "
            f"({member_count * row_count}, K). {self._describe_mode()}Check member_count, reshape [B, M·K] to "
            "[B, M, K], or make the module repeat its inputs for each member.",
            code="output_shape_mismatch",
        )


class MemberSlice(nn.Module):
    """Member `index` of `joint_members`, as a module that returns [B, K]."""

    def __init__(self, joint_members: JointMembers, index: int) -> None:
        super().__init__()
        self.joint_members = joint_members
        self.index = index

    def forward(self, inputs: Inputs) -> Tensor:
        return self.joint_members(inputs)[:, self.index]

    def extra_repr(self) -> str:
        return f"index={self.index}, member_count={self.joint_members.member_count}"


def split_members(module: nn.Module, member_count: int) -> list[nn.Module]:
    """Return the members of a module that computes all of them at once, for `distill` and `TransferDataModule`.

    Those two run `module` once for each batch, in evaluation mode. The order of an output [M·B, K] is measured on the
    first batch, and a module that fits neither order is rejected.

    Args:
        module: Maps B inputs to [B, M, K], [M, B, K] or [M·B, K], as BatchEnsemble, packed ensembles and MIMO do.
        member_count: M.

    Returns:
        M modules that share `module`, each of which returns one member's outputs [B, K].

    >>> heads = nn.Sequential(nn.Linear(5, 4 * 3), nn.Unflatten(1, (4, 3)))
    >>> members = split_members(heads, member_count=4)
    >>> len(members), members[0](torch.randn(10, 5)).shape
    (4, torch.Size([10, 3]))
    """
    if not isinstance(module, nn.Module):
        raise UserError(
            f"split_members got a {type(module).__name__}; expected one torch module that returns all members.",
            code="unsupported_member",
        )
    if not isinstance(member_count, Integral) or member_count < 2:
        raise UserError(
            f"member_count={member_count!r} is not valid; expected an integer of at least 2.",
            code="invalid_value",
        )
    joint_members = JointMembers(module, int(member_count))
    return [MemberSlice(joint_members, index) for index in range(member_count)]


def _mark_close_values(values: Tensor, reference: Tensor, tolerance: float) -> Tensor:
    """Return a mask of the `values` that equal `reference`, within `tolerance` times its largest finite magnitude."""
    scale = float(reference.nan_to_num(posinf=0, neginf=0).abs().max())
    return torch.isclose(values, reference, rtol=0, atol=tolerance * scale, equal_nan=True)
