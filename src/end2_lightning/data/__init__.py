"""Datasets, splits, input encoding and augmentation, and the loaders behind `TransferDataModule`."""
