"""Local convolution and average pooling on scikit-learn's 8 x 8 digits, whose ink is the sites."""

import torch
from sklearn.datasets import load_digits

import sparseconv as sc
from sparseconv import nn


def main(epochs: int = 15) -> float:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels, held_out = torch.tensor(digits.target), 400
    model = nn.Sequential(
        nn.SubmanifoldLocalConv2d(1, 16, input_size=8, kernel_size=3),
        nn.ReLU(),
        nn.AvgPool2d(2),
        nn.LocalConv2d(16, 32, input_size=4, kernel_size=3),
        nn.ReLU(),
        nn.ToDense(),
        torch.nn.Flatten(),
        torch.nn.Linear(32 * 2 * 2, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(epochs):
        for rows in (held_out + torch.randperm(len(images) - held_out)).split(32):
            scores = model(sc.SparseTensor.from_dense(images[rows]))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, labels[rows]).backward()
            optimizer.step()
    scores = model(sc.SparseTensor.from_dense(images[:held_out]))
    return (scores.argmax(1) == labels[:held_out]).float().mean().item()


if __name__ == "__main__":
    print(f"Accuracy on held-out digits: {main():.3f}")
