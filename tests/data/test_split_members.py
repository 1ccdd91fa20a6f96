"""`split_members`, on torch-uncertainty's layers and wrappers, and on modules of every output layout."""

import numpy as np
import pytest
import torch
from helpers import raises_user_error
from pytorch_lightning import Trainer
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset
from torch_uncertainty.layers import BatchLinear, MaskedLinear, PackedConv2d, PackedLinear
from torch_uncertainty.methods import batch_ensemble, deep_ensembles, mc_dropout
from torch_uncertainty.models import mlp

from end2_lightning import EnD2Module, TransferDataModule, distill, split_members
from end2_lightning.data.member_adapters import UserEnsembleAdapter
from end2_lightning.tasks.classification import ClassificationTask

MEMBER_COUNT = 4
CLASS_COUNT = 3
FEATURE_COUNT = 16
INPUTS = torch.randn(40, FEATURE_COUNT, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(len(INPUTS)) % CLASS_COUNT
MLP_ARGUMENTS = (FEATURE_COUNT, CLASS_COUNT, [32])


def build_plain_network():
    return nn.Sequential(
        nn.Linear(FEATURE_COUNT, 32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, CLASS_COUNT)
    )


def build_packed_convnet():
    return nn.Sequential(
        nn.Unflatten(1, (1, 4, 4)),
        PackedConv2d(1, 8, 4, alpha=2, num_estimators=MEMBER_COUNT, first=True),
        nn.Flatten(),
        PackedLinear(8, CLASS_COUNT, alpha=2, num_estimators=MEMBER_COUNT, last=True),
    )


def build_masked_layer():
    layer = MaskedLinear(FEATURE_COUNT, CLASS_COUNT, num_estimators=MEMBER_COUNT, scale=2)
    layer.register_forward_pre_hook(lambda _, arguments: arguments[0].repeat(MEMBER_COUNT, 1))
    return layer


TORCH_UNCERTAINTY_MODULES = {
    "packed_mlp": lambda: mlp.packed_mlp(*MLP_ARGUMENTS, num_estimators=MEMBER_COUNT, alpha=2),
    "packed_convnet": build_packed_convnet,
    "batched_mlp": lambda: mlp.batched_mlp(*MLP_ARGUMENTS, num_estimators=MEMBER_COUNT),
    "masksembles": build_masked_layer,
    "mimo_mlp": lambda: mlp.mimo_mlp(*MLP_ARGUMENTS, num_estimators=MEMBER_COUNT),
    "batch_ensemble": lambda: batch_ensemble(
        build_plain_network(), MEMBER_COUNT, convert_layers=True
    ),
    "deep_ensembles": lambda: deep_ensembles([build_plain_network() for _ in range(MEMBER_COUNT)]),
}
# Each converts [B, M, K] to another layout.
LAYOUTS = {
    "rows_first": lambda outputs: outputs,
    "members_first": lambda outputs: outputs.transpose(0, 1),
    "row_major": lambda outputs: outputs.flatten(0, 1),
    "member_major": lambda outputs: outputs.transpose(0, 1).flatten(0, 1),
    "dict": lambda outputs: {"logits": outputs.flatten(0, 1)},
}


class LinearMembers(nn.Module):
    """Linear members, whose outputs [B, M, K] `convert_outputs` rearranges."""

    def __init__(self, convert_outputs, member_count=MEMBER_COUNT):
        super().__init__()
        self.linear = nn.Linear(FEATURE_COUNT, member_count * CLASS_COUNT)
        self.convert_outputs = convert_outputs

    def compute_logits(self, inputs):
        return self.linear(inputs).unflatten(1, (-1, CLASS_COUNT))

    def forward(self, inputs):
        return self.convert_outputs(self.compute_logits(inputs))


@pytest.fixture(autouse=True)
def seeded_weights():
    torch.manual_seed(0)


def create_adapter(members):
    task = ClassificationTask(list(range(CLASS_COUNT)))
    return UserEnsembleAdapter(members, INPUTS, None, task, "logits")


def compute_probabilities(members, inputs=INPUTS):
    return torch.from_numpy(create_adapter(members).compute_outputs(inputs)).float()


def record_batch_sizes(module):
    """Return a list that receives the batch size of each forward pass of `module` and of its copies."""
    batch_sizes = []
    module.register_forward_pre_hook(lambda _, arguments: batch_sizes.append(len(arguments[0])))
    return batch_sizes


@pytest.mark.parametrize("name", TORCH_UNCERTAINTY_MODULES)
def test_torch_uncertainty_members_equal_single_row_outputs(name):
    module = TORCH_UNCERTAINTY_MODULES[name]()

    actual = compute_probabilities(split_members(module, member_count=MEMBER_COUNT))

    assert module.training
    module.eval()
    # For one row the outputs are [M, K] in either order.
    expected = torch.stack([module(row[None]) for row in INPUTS]).softmax(-1)
    assert_close(actual, expected)


def test_order_is_found_for_mc_dropout():
    module = mc_dropout(build_plain_network(), MEMBER_COUNT)
    members = split_members(module, MEMBER_COUNT)
    random_state = torch.get_rng_state()

    actual = compute_probabilities(members)

    assert torch.equal(torch.get_rng_state(), random_state)
    expected = module.eval()(INPUTS).unflatten(0, (MEMBER_COUNT, -1)).transpose(0, 1)
    assert_close(actual, expected.softmax(-1))


@pytest.mark.parametrize("member_count", [2, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_same_members(layout, member_count):
    module = LinearMembers(LAYOUTS[layout], member_count)
    for row_count in (1, member_count, len(INPUTS)):
        inputs = INPUTS[:row_count]
        members = split_members(module, member_count)
        actual = torch.stack([member(inputs) for member in members], 1)
        assert_close(actual, module.compute_logits(inputs))


@pytest.mark.parametrize("layout", ["row_major", "member_major"])
def test_uninformative_first_batch_does_not_fix_order(layout):
    module = LinearMembers(LAYOUTS[layout])
    nn.init.zeros_(module.linear.bias)
    member = split_members(module, MEMBER_COUNT)[1]

    assert_close(member(torch.zeros(5, FEATURE_COUNT)), torch.zeros(5, CLASS_COUNT))
    assert_close(member(INPUTS), module.compute_logits(INPUTS)[:, 1])


def test_one_forward_pass_serves_all_members():
    module = TORCH_UNCERTAINTY_MODULES["packed_mlp"]()
    batch_sizes = record_batch_sizes(module)
    adapter = create_adapter(split_members(module, MEMBER_COUNT))
    adapter.compute_outputs(INPUTS)
    batch_sizes.clear()

    adapter.compute_outputs(INPUTS)

    assert batch_sizes == [len(INPUTS)]
    _, byte_count = adapter.get_predictor_and_size()
    assert byte_count == sum(parameter.nbytes for parameter in module.parameters())


def test_members_of_several_modules_can_be_combined():
    first = LinearMembers(LAYOUTS["row_major"])
    second = LinearMembers(LAYOUTS["member_major"])
    plain = nn.Linear(FEATURE_COUNT, CLASS_COUNT)
    members = [split_members(first, MEMBER_COUNT)[2], plain, split_members(second, MEMBER_COUNT)[1]]

    logits = [
        first.compute_logits(INPUTS)[:, 2],
        plain(INPUTS),
        second.compute_logits(INPUTS)[:, 1],
    ]
    assert_close(compute_probabilities(members), torch.stack(logits, 1).softmax(-1))


def test_fingerprint_depends_on_selected_members():
    members = split_members(LinearMembers(LAYOUTS["row_major"]), MEMBER_COUNT)
    assert create_adapter(members[:2]).fingerprint() != create_adapter(members[2:]).fingerprint()


@pytest.mark.parametrize(
    "convert_outputs",
    [
        lambda outputs: outputs.flatten(0, 1).flip(0),
        lambda outputs: (outputs - outputs.mean(0)).flatten(0, 1),
        lambda outputs: outputs.flatten(0, 1) + np.random.default_rng().normal(),
    ],
    ids=["reversed", "batch_statistics", "unseeded_noise"],
)
def test_unknown_order_raises(convert_outputs):
    members = split_members(LinearMembers(convert_outputs), MEMBER_COUNT)
    with raises_user_error("ambiguous_member_order", r"return \[B, M, K\]"):
        compute_probabilities(members)


def test_inputs_repeated_in_wrong_order_raise():
    layer = BatchLinear(FEATURE_COUNT, CLASS_COUNT, MEMBER_COUNT)
    layer.register_forward_pre_hook(
        lambda _, arguments: arguments[0].repeat_interleave(MEMBER_COUNT, 0)
    )
    with raises_user_error("ambiguous_member_order", "repeat_interleave"):
        compute_probabilities(split_members(layer, MEMBER_COUNT))


@pytest.mark.parametrize(
    ("build_module", "member_count"),
    [
        (TORCH_UNCERTAINTY_MODULES["packed_mlp"], 2),
        (lambda: LinearMembers(lambda outputs: outputs.flatten(1)), MEMBER_COUNT),
        (lambda: BatchLinear(FEATURE_COUNT, CLASS_COUNT, 2), 2),
        (build_plain_network, CLASS_COUNT),
    ],
    ids=["wrong_count", "concatenated_outputs", "inputs_not_repeated", "single_network"],
)
def test_unexpected_shape_raises(build_module, member_count):
    with raises_user_error("output_shape_mismatch", f"member_count={member_count}"):
        compute_probabilities(split_members(build_module(), member_count))


def test_invalid_arguments_raise():
    with raises_user_error("invalid_value", "member_count=1"):
        split_members(build_plain_network(), 1)
    with raises_user_error("unsupported_member", "got a list"):
        split_members([build_plain_network()], 2)


def test_unsplit_module_error_names_split_members():
    module = TORCH_UNCERTAINTY_MODULES["packed_mlp"]()
    with raises_user_error("output_shape_mismatch", "split_members"):
        compute_probabilities([module])
    with raises_user_error("unsupported_member", "split_members"):
        create_adapter(module)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_transfer_data_module_runs_module_once_per_batch():
    module = TORCH_UNCERTAINTY_MODULES["mimo_mlp"]()
    batch_sizes = record_batch_sizes(module)
    members = split_members(module, MEMBER_COUNT)
    data = TransferDataModule(TensorDataset(INPUTS, LABELS), members, batch_size=20)
    student = EnD2Module(nn.Linear(FEATURE_COUNT, CLASS_COUNT + 1), classes=CLASS_COUNT)

    Trainer(max_epochs=3, barebones=True).fit(student, data)

    assert batch_sizes.count(20) == 6


@pytest.mark.usefixtures("short_detector_training")
def test_distill_scores_each_packed_member():
    module = TORCH_UNCERTAINTY_MODULES["packed_mlp"]()
    overrides = ["model.steps=5", "model.min_epochs=1", "auxiliary=none", "control=false"]
    test_inputs = torch.randn(30, FEATURE_COUNT)
    test_labels = LABELS[:30]

    student = distill(
        split_members(module, member_count=MEMBER_COUNT),
        INPUTS,
        LABELS,
        x_test=test_inputs,
        y_test=test_labels,
        overrides=overrides,
    )

    member_logits = module(test_inputs).chunk(MEMBER_COUNT)
    expected = [nn.functional.cross_entropy(logits, test_labels).item() for logits in member_logits]
    member_rows = student.results[student.results["method"] == "individual"]
    assert member_rows["nll"].tolist() == pytest.approx(expected, rel=1e-4)
