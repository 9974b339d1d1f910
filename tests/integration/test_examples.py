"""The examples learn, at a small size, and the documentation's snippets run."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from cheaper import seeds

ROOT = Path(__file__).parents[2]
PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize(
    ("name", "size", "least"),
    [
        ("residual_network", [40], 0.9),  # Guessing gives 0.5.
        ("digits", [2], 0.8),
        ("shape_completion", [60], 0.3),  # The input has 0.1.
        ("training_loop", [120, 0], 0.95),  # All ground gives 0.75.
    ],
)
@pytest.mark.parametrize("seed", seeds(1, 3))
def test_an_example(name, size, least, seed):
    torch.manual_seed(seed)
    assert runpy.run_path(ROOT / "examples" / f"{name}.py")["main"](*size) > least


@pytest.mark.slow
def test_the_point_transformer_learns_real_lidar(data):
    main = runpy.run_path(ROOT / "examples/point_transformer.py")["main"]
    assert main(data / "lidar", 60) > 0.5  # One class for all gives under 0.2.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})
