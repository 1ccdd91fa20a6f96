"""A user's training code that does not import this library: a LightningModule, and a DataModule of dict batches."""

from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader


class Optimizer(torch.optim.RMSprop):
    pass


class Schedule(torch.optim.lr_scheduler.StepLR):
    pass


def make_blobs(row_count, seed):
    """Return 2×2 images [N, 2, 2] in which class k has a bright pixel k, and their labels [N]."""
    labels = torch.arange(row_count) % 3
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(row_count, 2, 2, generator=generator)
    class_means = 3 * torch.eye(4)[labels].view(-1, 2, 2)
    return class_means + noise, labels


class BlobDataModule(pl.LightningDataModule):
    """Stores its images multiplied by 100. Only its `on_after_batch_transfer` hook restores their scale."""

    def __init__(self, row_count: int = 300):
        super().__init__()
        self.row_count = row_count

    def setup(self, stage):
        split_names_by_stage = {"fit": ("train", "val"), "test": ("test",)}
        for split_name in split_names_by_stage.get(stage, ("val", "test")):
            images, labels = make_blobs(self.row_count, seed=len(split_name))
            items = []
            for image, label in zip(images, labels, strict=True):
                items.append({"image": 100 * image, "label": label, "id": "a"})
            setattr(self, f"{split_name}_set", items)

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=30, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=100)

    def test_dataloader(self):
        return DataLoader(self.test_set, batch_size=100)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch | {"image": batch["image"] / 100}


def unpack_batch(batch):
    return batch["image"], batch["label"]


class Net(nn.Sequential):
    def __init__(self, output_size: int = 3, width: int = 16):
        super().__init__(
            nn.Flatten(), nn.Linear(4, width), nn.ReLU(), nn.Linear(width, output_size)
        )


class Classifier(pl.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.body = Net(3, width)

    def forward(self, images):
        return {"logits": self.body(images)}

    def training_step(self, batch, batch_index):
        logits = self(batch["image"])["logits"]
        return nn.functional.cross_entropy(logits, batch["label"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


def train_members(directory, member_count=5):
    """Train `member_count` classifiers of different widths, and save their checkpoints to `directory`."""
    for seed in range(member_count):
        torch.manual_seed(seed)
        trainer = pl.Trainer(max_epochs=3, barebones=True)
        trainer.fit(Classifier(8 + seed), BlobDataModule())
        trainer.save_checkpoint(Path(directory) / f"member{seed}.ckpt")


def corrupt_checkpoint(path):
    """Permute the classes of the checkpoint at `path`, so that it always predicts a wrong one."""
    checkpoint = torch.load(path, weights_only=True)
    for name in ("body.3.weight", "body.3.bias"):
        checkpoint["state_dict"][name] = 10 * checkpoint["state_dict"][name].roll(1, 0)
    torch.save(checkpoint, path)
