"""Collating a dataset's samples into a batch."""

import collections
import functools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sparseconv as sc


def test_collate_keeps_float64_and_lists_text():
    origins, names = sc.collate([(6600000.37, np.array(["car"]))] * 2)
    assert (origins.tolist(), len(names)) == ([6600000.37] * 2, 2)
    with pytest.raises(ValueError, match=r"\['a'\] and another \['b'\]"):
        sc.collate([{"a": 1}, {"b": 1}])


Sample = collections.namedtuple("Sample", "x voxel extras")


def sample(index):
    points = torch.rand(5000 * index, 3, generator=torch.Generator().manual_seed(index))
    return Sample(
        *sc.voxelize(points, points, 0.1), {"label": index, "name": "a", "z": points[:, 2].numpy()}
    )


class Samples:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return sample(index)


@pytest.mark.parametrize("workers", [0, 2])
def test_collate(workers):
    collate = functools.partial(sc.collate, row_indices=[1])
    (batch,) = torch.utils.data.DataLoader(Samples(), 3, collate_fn=collate, num_workers=workers)
    samples = [sample(index) for index in range(3)]
    assert (batch.x.batch_size, batch.extras["label"].tolist(), batch.extras["name"]) == (
        3,
        [0, 1, 2],
        ["a"] * 3,
    )
    assert_close(batch.x.features[batch.voxel], torch.cat([s.x.features[s.voxel] for s in samples]))
    assert_close(batch.extras["z"].numpy(), np.concatenate([s.extras["z"] for s in samples]))


def test_collate_takes_a_dataset_and_an_array_of_keys():
    sample = sc.voxelize(torch.tensor([[0.0], [5.0]]), torch.ones(2, 1), 1.0)
    dataset = torch.utils.data.Subset([sample, sample], [0, 1])
    x, rows = sc.collate(dataset, row_indices=torch.tensor([1]).numpy())
    assert x.batch_size == 2 and rows.tolist() == [0, 1, 2, 3]
