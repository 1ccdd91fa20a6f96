"""`FakeGpu` raises the errors of a real GPU, and counts its transfers, synchronizations and memory."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from fake_gpu import FakeGpu
from torch import nn

from end2_lightning.utils.process_state import suppress_lightning_logs


@pytest.fixture
def gpu():
    with FakeGpu(count=2, total_bytes=10_000) as simulated_gpu:
        yield simulated_gpu


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.ones(3).mul_(x),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: x + x.to("cuda:1"),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: torch.stack([x.sum(), torch.ones(())]),
        lambda x: torch.where(x > 0, x, other=torch.ones(3)),
        lambda x: x.index_select(0, torch.arange(2)),
        lambda x: torch.ones(3)[x.long()],
        lambda x: nn.Linear(3, 1)(x),
        lambda x: nn.Linear(3, 1).cuda()(x.cpu()),
        lambda x: x.bernoulli_(0.5, generator=torch.Generator()),
        lambda x: torch.rand(3, generator=torch.Generator("cuda")),
    ],
)
def test_mixing_devices_raises(gpu, operation):
    with pytest.raises(RuntimeError, match="same device"):
        operation(torch.ones(3, device="cuda"))


def test_derived_tensors_keep_device(gpu):
    layer = nn.Linear(3, 1).to("cuda:1")
    x = torch.ones(2, 3, device="cuda:1")
    layer(x * torch.tensor(2.0)).sum().backward()
    tensors = [
        layer.weight,
        layer.weight.grad,
        copy.deepcopy(layer).bias,
        x.T[0],
        x.new_ones(1),
        torch.ones(1).to(x),
    ]
    assert {str(tensor.device) for tensor in tensors} == {"cuda:1"}
    assert layer.weight.grad.cpu().numpy().tolist() == [[4, 4, 4]]
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


@pytest.mark.parametrize(
    ("operation", "synchronization_count", "upload_count"),
    [
        (lambda x: (x[1:, None].exp() * 2).sum().backward(), 0, 0),
        (lambda x: x[x.long()].masked_fill(x > 0, 1), 0, 0),
        (lambda x: torch.ones(3).pin_memory().to(x.device, non_blocking=True), 0, 1),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), 1, 1),
        (lambda x: torch.ones(3).pin_memory().cuda(), 1, 1),
        (lambda x: x.detach().copy_(torch.ones(3)), 1, 1),
        (lambda x: x.new_tensor(2.0), 1, 1),
        (lambda x: torch.tensor([2.0], device=x.device), 1, 1),
        (lambda x: x[[0]], 1, 1),
        (lambda x: x[torch.arange(2)], 1, 1),
        (lambda x: x.cpu(), 1, 0),
        (lambda x: x.sum().item(), 1, 0),
        (lambda x: x.tolist(), 1, 0),
        (lambda x: bool(x.any()), 1, 0),
        (lambda x: x[x > 0], 1, 0),
        (lambda x: x[x > 0].sum().backward(), 2, 0),
        (lambda x: x.nonzero(), 1, 0),
        (lambda x: x.unique(), 1, 0),
        (lambda x: torch.equal(x, x), 1, 0),
    ],
)
def test_synchronizations_and_uploads_are_counted(
    gpu, operation, synchronization_count, upload_count
):
    operation(torch.ones(3, device="cuda", requires_grad=True))
    assert len(gpu.synchronizations) == synchronization_count
    assert len(gpu.uploads) == upload_count


def test_memory_is_allocated_until_last_view_is_deleted(gpu):
    view = torch.ones(1000).cuda()[:1]
    assert view.double().nbytes == 8
    assert gpu.allocated_bytes == 4000
    assert gpu.peak_bytes == 4008
    with pytest.raises(torch.OutOfMemoryError):
        view.new_ones(2000)
    del view
    assert gpu.allocated_bytes == 0


def test_synchronizations_are_attributed_to_training_steps(gpu):
    class SynchronizingModule(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

        def train_dataloader(self):
            return torch.ones(3, 1, device=self.device)

        def training_step(self, batch):
            return self.layer(batch).sum() * batch.item()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    with suppress_lightning_logs():
        trainer = pl.Trainer(accelerator="cuda", devices=1, max_epochs=1, barebones=True)
        trainer.fit(SynchronizingModule())
    step_events = [event for event in gpu.synchronizations if event.is_in_step]
    assert [event.location.partition(":")[0] for event in step_events] == [__name__] * 3
    assert gpu.step_count == 3
    assert len(gpu.synchronizations) > 3
