"""Synthetic auxiliary rows and images."""

import torch
from row_sets import to_row_set

from end2_lightning.data.kind_inference import infer_kind_from_shape
from end2_lightning.data.sources import as_source
from end2_lightning.data.synthetic_rows import swap_with_neighbors


def test_synthetic_images_are_distinct_from_training_images():
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (50, 8, 8, 1), dtype=torch.uint8, generator=generator)
    input_kind = infer_kind_from_shape((8, 8, 1))

    synthetic = input_kind.synthesise(
        as_source(images), 101, torch.Generator().manual_seed(0), near_share=0
    )

    assert synthetic.shape == (101, 8, 8, 1)
    assert synthetic.dtype == torch.uint8
    assert len(to_row_set(synthetic) - to_row_set(images)) >= 95


def test_swap_with_neighbors_preserves_clusters_and_one_hot_codes():
    generator = torch.Generator().manual_seed(0)
    cluster_centers = 100.0 * torch.randint(2, (400, 1), generator=generator)
    coordinates = cluster_centers + torch.randn(400, 3, generator=generator)
    one_hot_codes = torch.eye(4).repeat(100, 1)
    features = torch.cat([coordinates, one_hot_codes], 1)
    feature_to_column = torch.tensor([0, 1, 2, 3, 3, 3, 3])

    synthetic = swap_with_neighbors(features, 2000, generator, feature_to_column)

    synthetic_coordinates, synthetic_codes = synthetic.split([3, 4], dim=1)
    high_coordinate_counts = (synthetic_coordinates > 50).sum(1)
    is_in_one_cluster = high_coordinate_counts % 3 == 0  # none or all of the 3 coordinates
    assert is_in_one_cluster.double().mean() > 0.99
    assert (synthetic_codes.sum(1) == 1).all()
    assert synthetic_codes.unique().tolist() == [0, 1]
    assert len(synthetic.unique(dim=0)) > 1400
