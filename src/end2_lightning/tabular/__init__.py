"""Tabular data: file reading, cell parsing, column type inference, feature encoding and boosted-tree teachers."""
