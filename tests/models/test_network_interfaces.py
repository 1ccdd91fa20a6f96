"""Hidden-feature extraction and the optional interfaces of a network."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import torch
from torch import nn

from end2_lightning.models import protocols
from end2_lightning.models.features import (
    find_feature_layer,
    forward_with_features,
    register_feature_hook,
)


def build_network():
    return nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2))


def test_forward_with_features_returns_input_of_last_linear_layer():
    network = build_network()
    inputs = torch.randn(4, 3)
    assert forward_with_features(network, inputs)[1] is None

    register_feature_hook(network, find_feature_layer(network, inputs))
    outputs, features = forward_with_features(network, inputs)
    assert torch.equal(outputs, network(inputs))
    assert torch.equal(features, network[:2](inputs))


def test_concurrent_calls_return_separate_features():
    network = build_network()
    register_feature_hook(network, "2")
    barrier = Barrier(2, timeout=30)

    def wait_for_other_thread(*_):
        barrier.wait()

    network.register_forward_hook(wait_for_other_thread)
    batches = torch.randn(2, 4, 3)
    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(forward_with_features, [network, network], batches))
    for batch, (_, features) in zip(batches, results, strict=True):
        assert torch.equal(features, network[:2](batch))


class PlainNetwork(nn.Identity):
    def prepare(self, sample):
        self.sample = sample


class GroupedNetwork(nn.Identity):
    preparation_row_count = 2

    def prepare(self, sample, group_ids=None):
        self.group_ids = group_ids


class ForwardingWrapper:
    def __init__(self, network):
        self.network = network

    def __getattr__(self, name):
        return getattr(self.network, name)


def test_prepare_receives_group_ids_only_if_declared():
    sample = torch.zeros(2, 3)
    group_ids = np.array([7, 8, 9])
    plain_network = PlainNetwork()
    protocols.prepare_network(plain_network, sample, group_ids)
    assert plain_network.sample is sample
    assert (
        protocols.get_preparation_row_count(plain_network)
        == protocols.DEFAULT_PREPARATION_ROW_COUNT
    )

    grouped_network = GroupedNetwork()
    protocols.prepare_network(grouped_network, sample, group_ids)
    assert grouped_network.group_ids.tolist() == [7, 8]
    assert protocols.get_preparation_row_count(grouped_network) == 2


def test_supports_prepare_finds_forwarded_method():
    assert protocols.supports_prepare(ForwardingWrapper(PlainNetwork()))
    assert not protocols.supports_prepare(ForwardingWrapper(nn.Identity()))
