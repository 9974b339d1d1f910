"""A training loop of your own: loader workers voxelise, and a U-Net labels ground and posts."""

from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

import sparseconv as sc


class Scenes(Dataset):
    def __init__(self, seeds: range) -> None:
        self.seeds = seeds

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> dict[str, Any]:
        random = partial(torch.rand, generator=torch.Generator().manual_seed(self.seeds[index]))
        ground = random(3000, 3) * torch.tensor([8, 8, 0.05])
        feet = random(10, 3) * torch.tensor([8, 8, 0])
        posts = feet.repeat(100, 1) + random(1000, 3) * torch.tensor([0.1, 0.1, 3])
        points, labels = torch.cat([ground, posts]), (torch.arange(4000) >= 3000).long()
        x, point_to_voxel = sc.voxelize(points, torch.ones(4000, 1), 0.2)
        return {"x": x, "point_to_voxel": point_to_voxel, "labels": labels}


def main(scenes: int = 200, workers: int = 2) -> float:
    collate = partial(sc.collate, row_indices=["point_to_voxel"])
    loader = partial(DataLoader, batch_size=4, collate_fn=collate, num_workers=workers)
    model = sc.models.UNet(1, 2, stem_channels=16, down_channels=(16, 32))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for batch in loader(Scenes(range(scenes)), shuffle=True):
        scores = model(batch["x"]).features[batch["point_to_voxel"]]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, batch["labels"]).backward()
        optimizer.step()

    (batch,) = loader(Scenes(range(scenes, scenes + 4)))
    with torch.no_grad():
        scores = model.eval()(batch["x"]).features[batch["point_to_voxel"]]
    return (scores.argmax(1) == batch["labels"]).float().mean().item()


if __name__ == "__main__":
    print(f"Accuracy on new scenes: {main():.3f}")
