"""Stock causal language models in the LightningModules and `TransferDataModule`."""

import copy
import json

import pytest
import pytorch_lightning as pl
import torch
from helpers import ROOT, raises_user_error
from scipy import stats
from sklearn.metrics import roc_auc_score
from tiny_language_models import (
    CONTEXT_LENGTH,
    EOS_ID,
    VOCABULARY_SIZE,
    build_causal_model,
    build_lora_config,
    build_lora_members,
    draw_sequences,
    pad_sequences,
    peft,
    transformers,
)
from torch.testing import assert_close
from torch.utils.data import DataLoader

import end2_lightning
from end2_lightning import EnD2Module, EnDModule, IndividualModule, TransferDataModule
from end2_lightning.language.members import LanguageEnsemble
from end2_lightning.language.targets import compute_teacher_targets
from end2_lightning.losses.categorical import predict_ensemble
from end2_lightning.losses.direct import DirectLoss

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SEQUENCES = draw_sequences(12)


def build_trainer(**options):
    quiet_options = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return pl.Trainer(accelerator="cpu", **quiet_options, **options)


def build_loader(sequences=SEQUENCES, side="right", batch_size=4):
    return DataLoader(sequences, batch_size, collate_fn=lambda items: pad_sequences(items, side))


def build_student(model=None, **options):
    """Return a student whose extra head already depends on its input."""
    if model is None:
        model = build_causal_model(seed=1)
    student = EnD2Module(model, classes=VOCABULARY_SIZE, method="end2_direct", **options)
    torch.nn.init.normal_(student.extra_head.output_layer.weight, std=0.3)
    return student


@torch.no_grad()
def predict_with_adapters(members, sequence):
    """Return the ensemble's prediction [T − 1] for an unpadded sequence, from PEFT alone."""
    members = copy.deepcopy(members).eval()
    logits = []
    for name in members.peft_config:
        members.set_adapter(name)
        logits.append(members(input_ids=sequence[None]).logits[0, :-1])
    return predict_ensemble(torch.stack(logits, 1))


@torch.no_grad()
def compute_mean_divergence(members, student):
    """Return the KL divergence per token of the student from the ensemble's mean, on the first sequences."""
    expected = torch.cat([predict_with_adapters(members, row).mean for row in SEQUENCES[:3]])
    actual = torch.cat([student(row[None]).mean[0, :-1] for row in SEQUENCES[:3]])
    return torch.nn.functional.kl_div(actual.log(), expected, reduction="batchmean")


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_loss_and_gradient_match_transformers_on_right_padding(architecture, side):
    # The longest sequence gets its own forward pass.
    sequences = [*SEQUENCES, torch.arange(CONTEXT_LENGTH) % VOCABULARY_SIZE]
    model = build_causal_model(architecture)
    expected_loss = model(**pad_sequences(sequences)).loss
    expected_gradients = torch.autograd.grad(expected_loss, list(model.parameters()))

    module = IndividualModule(model, VOCABULARY_SIZE)
    batch = module._get_loader_provider().finish_batch(pad_sequences(sequences, side), module)
    loss, _ = module.compute_loss(batch)
    assert_close(loss, expected_loss)
    assert_close(torch.autograd.grad(loss, list(model.parameters())), expected_gradients)


def test_masked_prompt_tokens_count_in_no_metric():
    batch = pad_sequences(SEQUENCES)
    batch["labels"][:, :3] = -100
    model = build_causal_model()
    module = IndividualModule(model, VOCABULARY_SIZE)
    (metrics,) = build_trainer().test(module, DataLoader([batch], None), verbose=False)
    assert metrics["test/nll"] == pytest.approx(model.eval()(**batch).loss.item(), rel=1e-5)


def test_batch_without_scored_tokens_has_zero_loss():
    batch = pad_sequences([torch.tensor([3]), torch.tensor([4])])
    student = build_student()
    data = TransferDataModule(
        [{"input_ids": row} for row in batch["input_ids"]], build_lora_members()
    )
    trainer = build_trainer(max_steps=1)
    trainer.fit(student, data)
    assert trainer.callback_metrics["train/loss"] == 0
    assert all(weight.isfinite().all() for weight in student.parameters())


def test_forward_returns_each_position_in_the_callers_layout():
    student = build_student()
    batch = pad_sequences(SEQUENCES[:3], "left")
    prediction = student(batch)
    for row, sequence in enumerate(SEQUENCES[:3]):
        expected = student.net(input_ids=sequence[None]).logits[0].softmax(-1)
        assert_close(prediction.mean[row, -len(sequence) :].float(), expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_metrics_match_unpadded_references(side):
    members = build_lora_members()
    student = build_student()
    ood_sequences = draw_sequences(7, seed=1, max_length=20)
    data = TransferDataModule(
        build_loader(),
        members,
        test=build_loader(side=side),
        ood=build_loader(ood_sequences, side),
    )
    metrics = build_trainer().test(student, data, verbose=False)[0]

    with torch.no_grad():
        predictions = [student(sequence[None])[0][:-1] for sequence in SEQUENCES]
        ood_predictions = [student(sequence[None])[0][:-1] for sequence in ood_sequences]
    teachers = [predict_with_adapters(members, sequence) for sequence in SEQUENCES]
    labels = torch.cat([sequence[1:] for sequence in SEQUENCES])
    nll, teacher_nll = [
        torch.nn.functional.nll_loss(torch.cat([item.mean for item in items]).log(), labels)
        for items in (predictions, teachers)
    ]
    correlation = stats.spearmanr(
        torch.cat([prediction.knowledge for prediction in predictions]),
        torch.cat([teacher.knowledge for teacher in teachers]),
    )
    means = [prediction.knowledge.mean() for prediction in predictions + ood_predictions]
    auroc = roc_auc_score([0] * len(SEQUENCES) + [1] * len(ood_sequences), means)
    assert metrics["test/perplexity"] == pytest.approx(nll.exp().item(), rel=1e-4)
    assert metrics["test/perplexity_ratio"] == pytest.approx(
        (nll - teacher_nll).exp().item(), rel=1e-4
    )
    assert metrics["test/knowledge_spearman"] == pytest.approx(correlation.statistic, abs=2e-3)
    assert metrics["test/ood_auroc_knowledge"] == pytest.approx(auroc)


@pytest.mark.parametrize(
    ("module_class", "method"),
    [
        (EnDModule, "end"),
        (EnD2Module, "end2_direct"),
        (EnD2Module, DirectLoss(top_k=5)),
        (EnD2Module, DirectLoss(soft_temperature=2.0)),
        (EnD2Module, "end2_matched"),
    ],
)
def test_streamed_targets_match_method_targets(module_class, method):
    module = module_class(build_causal_model(), VOCABULARY_SIZE, method=method)
    teacher = torch.randn(100, 3, VOCABULARY_SIZE)
    targets = compute_teacher_targets(module.language_model, teacher.unbind(1), temperature=2.0)
    expected = module.method.targets(teacher.double(), 2.0)
    assert_close(targets.double(), expected, atol=1e-5, rtol=1e-4)


def test_student_learns_its_adapters_and_leaves_them_unchanged():
    members = build_lora_members().train()
    members.set_adapter("member1")
    weights = copy.deepcopy(members.state_dict())
    gradient_flags = [weight.requires_grad for weight in members.parameters()]
    items = [{"input_ids": sequence.tolist()} for sequence in SEQUENCES]
    data = TransferDataModule(items, members, test=build_loader(side="left"), batch_size=12)
    student = EnD2Module(build_causal_model(), VOCABULARY_SIZE, method="end2_direct", lr=0.01)
    initial_divergence = compute_mean_divergence(members, student)
    trainer = build_trainer(max_epochs=60)
    trainer.fit(student, data)
    (metrics,) = trainer.test(student, data, verbose=False)

    assert metrics["test/knowledge_spearman"] > 0.9
    assert compute_mean_divergence(members, student) < initial_divergence / 4
    assert_close(members.state_dict(), weights)
    assert [weight.requires_grad for weight in members.parameters()] == gradient_flags
    assert members.active_adapter == "member1"
    assert all(layer.training for layer in members.modules())


def test_auxiliary_tokens_have_targets_and_no_label_loss():
    student = build_student(label_weight=1.0)
    auxiliary = draw_sequences(4, seed=2, max_length=15)
    data = TransferDataModule(
        build_loader(), build_lora_members(), auxiliary=build_loader(auxiliary)
    )
    build_trainer(max_steps=1).fit(student, data)
    batch = data.provider.finish_batch(pad_sequences(SEQUENCES[:4]), student)
    auxiliary_labels = torch.cat([sequence[1:] for sequence in auxiliary])
    assert sorted(batch.labels[batch.is_auxiliary].tolist()) == sorted(auxiliary_labels.tolist())
    assert len(batch.targets) == len(auxiliary_labels) + sum(len(row) - 1 for row in SEQUENCES[:4])


def test_peft_wrappers_of_one_base_model_use_their_own_adapters():
    base = build_causal_model()
    wrappers = [peft.get_peft_model(base, build_lora_config(), name) for name in ("a", "b")]
    student = build_student()
    data = TransferDataModule(build_loader(), wrappers)
    build_trainer(max_steps=1).fit(student, data)
    batch = data.provider.finish_batch(pad_sequences(SEQUENCES[:1]), student)
    expected = predict_with_adapters(wrappers[1], SEQUENCES[0])
    assert expected.knowledge.min() > 1e-3
    assert_close(batch.targets[:, 1:], expected.mean.float())


def test_ensemble_rejects_adapters_that_overwrite_each_other():
    base = build_causal_model()
    wrappers = [peft.get_peft_model(base, build_lora_config()) for _ in range(2)]
    with raises_user_error("invalid_teacher", "Member 1 is the same network"):
        LanguageEnsemble(wrappers)


def test_fit_rejects_student_that_is_the_members_base_model():
    members = build_lora_members()
    student = build_student(members.get_base_model())
    with raises_user_error("invalid_teacher", "shares its layers"):
        build_trainer(max_steps=1).fit(student, TransferDataModule(build_loader(), members))


@pytest.mark.parametrize(
    ("changes", "code", "message"),
    [
        (
            {"input_ids": torch.full((1, 4), VOCABULARY_SIZE)},
            "invalid_batch",
            "token IDs from 0 to 23",
        ),
        ({"labels": torch.zeros(1, 3, dtype=torch.long)}, "invalid_batch", "labels has the shape"),
        ({"position_ids": torch.tensor([[0, 1, 0, 1]])}, "invalid_batch", "packed"),
        ({"input_ids": torch.ones(1, 40, dtype=torch.long)}, "sequence_too_long", "39 positions"),
    ],
)
def test_fit_rejects_invalid_batch(changes, code, message):
    batch = {"input_ids": torch.tensor([[2, 3, 4, 5]])} | changes
    data = TransferDataModule(DataLoader([batch], None), build_lora_members())
    with raises_user_error(code, message):
        build_trainer(max_steps=1).fit(build_student(), data)


def test_module_rejects_other_vocabulary_size():
    with raises_user_error("output_shape_mismatch", "net.config.vocab_size"):
        EnD2Module(build_causal_model(), VOCABULARY_SIZE - 1, method="end2_direct")


@pytest.mark.parametrize("side", ["left", "right"])
def test_generate_matches_transformers_on_each_unpadded_prompt(side):
    student = build_student().train()
    prompts = pad_sequences(SEQUENCES[:6], side)
    end_ids = [EOS_ID, 2, 3, 4, 5, 6, 7]
    options = {"max_new_tokens": 6, "eos_token_id": end_ids, "repetition_penalty": 1.0}
    result = student.generate(prompts["input_ids"], prompts["attention_mask"], **options)
    assert student.net.training
    assert not result.mask.all()

    student.eval()
    for row, prompt in enumerate(SEQUENCES[:6]):
        sequence = student.net.generate(prompt[None], **options)
        new_tokens = sequence[0, len(prompt) :]
        with torch.no_grad():
            expected = student(sequence)[0][len(prompt) - 1 : -1].map(torch.Tensor.float)
        mask = result.mask[row]
        assert torch.equal(result.tokens[row, mask], new_tokens)
        assert_close(result.knowledge[row, mask], expected.knowledge)
        assert_close(result.sequence_knowledge[row], expected.knowledge.mean())
        assert_close(result.sequence_total[row], expected.total.mean())
        assert_close(result.sequence_data[row], expected.data.mean())
        expected_nll = torch.nn.functional.nll_loss(expected.mean.log(), new_tokens)
        assert_close(result.sequence_nll[row], expected_nll)


def test_beam_search_scores_match_those_of_transformers():
    student = build_student()
    prompts = pad_sequences(SEQUENCES[:2], "left")
    del prompts["labels"]
    options = {"max_new_tokens": 4, "num_beams": 3, "num_return_sequences": 2}
    result = student.generate(**prompts, **options)
    expected = student.net.generate(
        **prompts, **options, return_dict_in_generate=True, output_scores=True
    )
    assert torch.equal(result.sequences, expected.sequences)
    assert_close(-result.sequence_nll, expected.sequences_scores)


def test_predict_returns_scored_sequences():
    student = build_student()
    data = TransferDataModule(build_loader(), test=build_loader(side="left"))
    first_batch = build_trainer().predict(student, data)[0]
    assert first_batch.mask.sum(1).tolist() == [len(sequence) - 1 for sequence in SEQUENCES[:4]]
    assert (first_batch.knowledge[first_batch.mask] > 0).all()


@pytest.mark.parametrize("uses_adapter", [False, True])
def test_saved_student_generates_the_same_tokens_and_uncertainties(tmp_path, uses_adapter):
    model = build_causal_model(seed=1)
    if uses_adapter:
        model = peft.get_peft_model(model, build_lora_config())
    student = build_student(model)
    build_trainer(max_steps=2).fit(
        student, TransferDataModule(build_loader(), build_lora_members())
    )
    student.save(tmp_path)
    student.save(tmp_path)

    prompt = SEQUENCES[0][None]
    expected = student.generate(prompt, max_new_tokens=5)
    result = end2_lightning.load(tmp_path).generate(prompt, max_new_tokens=5)
    assert_close(vars(result), vars(expected), atol=1e-4, rtol=1e-4)
    stock_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(stock_model.generate(prompt, max_new_tokens=5), expected.sequences)
    assert {path.suffix for path in tmp_path.glob("[!.]*")} == {".json", ".safetensors"}


def test_checkpoint_restores_extra_head(tmp_path):
    student = build_student()
    trainer = build_trainer(max_steps=2)
    trainer.fit(student, TransferDataModule(build_loader(), build_lora_members()))
    trainer.save_checkpoint(tmp_path / "student.ckpt")
    restored = EnD2Module.load_from_checkpoint(
        tmp_path / "student.ckpt", net=build_causal_model(seed=2), weights_only=True
    )
    assert_close(restored(SEQUENCES[0][None]).knowledge, student(SEQUENCES[0][None]).knowledge)


def test_save_keeps_a_users_model(tmp_path):
    build_causal_model().save_pretrained(tmp_path)
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with raises_user_error("output_exists"):
        build_student().save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


def test_load_rejects_damaged_head_and_custom_method(tmp_path):
    build_student().save(tmp_path)
    record_path = tmp_path / "language_model.json"
    record = json.loads(record_path.read_text())
    record_path.write_text(json.dumps(record | {"method": {"_target_": "my_package.MyLoss"}}))
    with raises_user_error("untrusted_code"):
        end2_lightning.load(tmp_path)

    record_path.write_text(json.dumps(record))
    head_path = tmp_path / "extra_head.safetensors"
    head_path.write_bytes(head_path.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    with raises_user_error("corrupt_bundle", "extra_head.safetensors"):
        end2_lightning.load(tmp_path)


def test_stored_model_of_format_1_loads_with_its_head():
    student = end2_lightning.load(ROOT / "tests" / "fixtures" / "language_model_1")
    scores = student.score(torch.tensor([[2, 3, 4, 5]]))
    expected_knowledge = torch.tensor([[0.0, 0.070822, 0.066128, 0.016258]])
    assert_close(scores.knowledge, expected_knowledge, atol=1e-5, rtol=1e-3)
