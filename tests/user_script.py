"""A user's Lightning script, on MNIST read from disk. `test_packaging.py` runs it against the installed wheel.

Its argument is the number of processes. The run with 1 trains the members, and the run with 2 reuses them.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset

import end2_lightning
from end2_lightning import EnD2Module, IndividualModule, TransferDataModule

CLASS_COUNT = 10
MEMBER_COUNT = 2
IMAGE_BYTES = 28 * 28


class DiskDataset(Dataset):
    """Reads the images at `row_indices` on demand. With `is_flipped` they are upside down and unlabeled."""

    def __init__(self, row_indices, is_flipped=False):
        self.row_indices = row_indices
        self.is_flipped = is_flipped

    def __len__(self):
        return len(self.row_indices)

    def __getitem__(self, index):
        row_index = self.row_indices[index]
        pixels = np.fromfile("images.bin", np.uint8, IMAGE_BYTES, offset=IMAGE_BYTES * row_index)
        image = torch.from_numpy(pixels).view(1, 28, 28) / 255
        if self.is_flipped:
            return image.flip(1)
        (label,) = np.fromfile("labels.bin", np.uint8, 1, offset=row_index)
        return image, label


def build_network(output_size):
    return nn.Sequential(
        nn.Conv2d(1, 8, 5, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(8 * 8 * 8, output_size),  # 8 channels of 8×8 positions
    )


def train_members(train_set):
    for index in range(MEMBER_COUNT):
        member = IndividualModule(build_network(CLASS_COUNT), classes=CLASS_COUNT, lr=2e-2)
        trainer = Trainer(max_epochs=2, barebones=True)
        trainer.fit(member, TransferDataModule(train_set))
        torch.save(member.net.state_dict(), f"member{index}.pt")


def load_members():
    members = []
    for index in range(MEMBER_COUNT):
        member = build_network(CLASS_COUNT)
        member.load_state_dict(torch.load(f"member{index}.pt"))
        members.append(member)
    return members


def compare_module_and_bundle(module, test_set):
    """Return the test errors of `module` and of the saved bundle, and their largest difference in uncertainty."""
    loader = DataLoader(test_set, batch_size=len(test_set))
    images, labels = next(iter(loader))
    prediction = module(images)
    bundle_predictions = end2_lightning.load("bundle").predict(images)

    module_errors = prediction.mean.argmax(1) != labels
    bundle_errors = bundle_predictions["prediction"] != labels.numpy()
    differences = bundle_predictions["knowledge_uncertainty"] - prediction.knowledge.tolist()
    return {
        "module_error": module_errors.double().mean().item(),
        "bundle_error": float(bundle_errors.mean()),
        "max_knowledge_difference": float(np.abs(differences).max()),
    }


def main():
    torch.manual_seed(0)
    # With 2 devices, Lightning starts this script a second time.
    device_count = int(sys.argv[1])
    train_set = DiskDataset(range(2000))
    test_set = DiskDataset(range(2200, 2699))
    if device_count == 1:
        train_members(train_set)

    data = TransferDataModule(
        train_set,
        teacher=load_members(),
        auxiliary=DiskDataset(range(300), is_flipped=True),
        val=DiskDataset(range(2000, 2200)),
        test=test_set,
        batch_size=128 // device_count,
        num_workers=2,
        cache="cache",
    )
    module = EnD2Module(build_network(CLASS_COUNT + 1), classes=CLASS_COUNT, lr=2e-2)
    trainer = Trainer(
        max_epochs=3,
        logger=TensorBoardLogger("logs"),
        callbacks=[EarlyStopping("val/nll"), ModelCheckpoint(monitor="val/nll")],
        accelerator="cpu",
        devices=device_count,
    )
    trainer.fit(module, data)
    (test_metrics,) = trainer.test(module, data)

    checkpoint_path = trainer.checkpoint_callback.best_model_path
    EnD2Module.load_from_checkpoint(checkpoint_path, net=build_network(CLASS_COUNT + 1))
    module.save("bundle")

    if trainer.is_global_zero:
        summary = compare_module_and_bundle(module, test_set)
        summary["logged_error"] = test_metrics["test/error"]
        summary["package_path"] = end2_lightning.__file__
        Path(f"summary{device_count}.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main()
