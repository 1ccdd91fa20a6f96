"""The time and the memory of a language model's training step, over those of a plain distillation loop."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.context import BenchmarkContext, BenchmarkResult
from end2_lightning import EnD2Module, TransferDataModule

MEMBER_COUNT = 2
SEQUENCE_COUNT = 8
SEQUENCE_LENGTH = 32
#: The first step warms up, the last measures memory, and the others are timed.
STEP_COUNT = 4


@dataclass
class StepMeter:
    """Measures the steps of one loop on `device`: CPU time on a CPU, and wall time on a GPU.

    Attributes:
        seconds: The duration of each timed step.
        peak_bytes: The peak size of the tensors that the last step allocated, which excludes the weights.
    """

    device: str
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @contextmanager
    def measure(self, step_index: int) -> Iterator[None]:
        """Measure the block as the step `step_index`."""
        if step_index == STEP_COUNT - 1:
            with self._measure_memory():
                yield
            return
        start_time = self._read_clock()
        yield
        if step_index > 0:
            self.seconds.append(self._read_clock() - start_time)

    def _read_clock(self) -> float:
        if self.device == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    @contextmanager
    def _measure_memory(self) -> Iterator[None]:
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            initial_bytes = torch.cuda.memory_allocated()
            yield
            self.peak_bytes = torch.cuda.max_memory_allocated() - initial_bytes
            return
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            yield
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        self.peak_bytes = int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


class InterleavedSteps(pl.Callback):
    """Measures each step of the Trainer, and then `plain_step` on the same batch."""

    def __init__(self, plain_step: Callable[[dict[str, Tensor]], None], device: str) -> None:
        self.plain_step = plain_step
        self.meter = StepMeter(device)
        self.plain_meter = StepMeter(device)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self._measurement = self.meter.measure(index)
        self._measurement.__enter__()

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        self._measurement.__exit__(None, None, None)
        with self.plain_meter.measure(index):
            self.plain_step(batch)


def benchmark_language_step(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare `EnD2Module` with a plain loop, on DistilGPT-2's architecture with random weights."""
    equal_lengths = torch.full((SEQUENCE_COUNT,), SEQUENCE_LENGTH)
    mixed_lengths = torch.linspace(SEQUENCE_LENGTH / 4, SEQUENCE_LENGTH, SEQUENCE_COUNT).long()
    cases = {"unpadded": equal_lengths, "padded": mixed_lengths}
    for name, lengths in context.select_cases(cases).items():
        steps = _measure_steps(lengths, context.device)
        seconds = min(steps.meter.seconds)
        plain_seconds = min(steps.plain_meter.seconds)
        megabytes = steps.meter.peak_bytes / 1e6
        plain_megabytes = steps.plain_meter.peak_bytes / 1e6
        yield BenchmarkResult(
            f"A language model's step on {int(lengths.sum())} tokens, {name}",
            "a plain distillation loop",
            f"{seconds / plain_seconds:.2f}× the time, {megabytes / plain_megabytes:.2f}× the memory",
            f"{seconds:.3g} s and {megabytes:.0f} MB; {plain_seconds:.3g} s and {plain_megabytes:.0f} MB",
        )


def _measure_steps(lengths: Tensor, device: str) -> InterleavedSteps:
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    lora_config = LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", fan_in_fan_out=True
    )
    model = get_peft_model(GPT2LMHeadModel(GPT2Config(n_layer=6)), lora_config).eval().to(device)
    plain_model = copy.deepcopy(model)
    members = copy.deepcopy(model)
    for index in range(1, MEMBER_COUNT):
        members.add_adapter(f"member{index}", lora_config)
    members.eval().to(device)

    vocabulary_size = model.config.vocab_size
    batch = {
        "input_ids": torch.randint(vocabulary_size, (SEQUENCE_COUNT, SEQUENCE_LENGTH)),
        "attention_mask": (torch.arange(SEQUENCE_LENGTH) < lengths.unsqueeze(1)).long(),
    }
    steps = InterleavedSteps(_build_plain_step(plain_model, members), device)
    trainer = pl.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=1,
        callbacks=[steps],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    student = EnD2Module(model, classes=vocabulary_size, method="end2_direct")
    loader: DataLoader[Any] = DataLoader([batch] * STEP_COUNT, batch_size=None)
    trainer.fit(student, TransferDataModule(loader, teacher=members))
    return steps


def _build_plain_step(student: Any, members: Any) -> Callable[[dict[str, Tensor]], None]:
    """Return a step that distills only the members' mean, which it accumulates in place."""
    weights = [weight for weight in student.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights)

    def run_step(batch: dict[str, Tensor]) -> None:
        is_scored = batch["attention_mask"][:, 1:].bool()
        with torch.no_grad():
            mean = torch.zeros((), device=is_scored.device)
            for index, name in enumerate(members.peft_config):
                members.set_adapter(name)
                probabilities = members(**batch, use_cache=False).logits[:, :-1].softmax(-1)
                mean = probabilities if index == 0 else mean.add_(probabilities)
            del probabilities
            mean = mean[is_scored].div_(MEMBER_COUNT)
        logits = student(**batch, use_cache=False).logits[:, :-1][is_scored]
        torch.nn.functional.cross_entropy(logits, mean).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step
