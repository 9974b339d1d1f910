"""A sparse tensor in pytrees, files, loader workers and threads."""

import copy
import io
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import random_coords
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

import sparseconv as sc
from sparseconv.backends import cpu


def unet():
    return sc.models.UNet(2, 3, stem_channels=3, down_channels=[4, 4], dimensions=2).eval()


def cloud(count=40, side=16):
    features, coords = torch.randn(count, 2), random_coords(count, (side, side), 2)
    return sc.SparseTensor(features, coords, batch_size=3, spatial_shape=side)


@torch.no_grad()
def coarse():
    return sc.nn.Conv2d(2, 2, 2, 2)(cloud())


def assert_same(x, y):
    assert_close([x.features, x.coords], [y.features, y.coords], rtol=0, atol=0)
    assert (x.batch_size, x.spatial_shape, x.stride) == (y.batch_size, y.spatial_shape, y.stride)


def through_a_file(value, zipped=True):
    """Recent torch's safe loader refuses its format from before 1.6."""
    torch.save(value, buffer := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=zipped)


def forbid_site_work(monkeypatch):
    for name in ("hash_grid", "neighbours", "reverse", "parents", "reach"):
        monkeypatch.setattr(cpu, name, lambda *_, name=name: pytest.fail(f"{name} ran again"))


def test_a_pytree_keeps_its_metadata_while_the_coordinates_are_the_same():
    x = coarse()
    assert [path for path, _ in pytree.tree_leaves_with_path(x)] == [
        (pytree.GetAttrKey(name),) for name in ("features", "coords")
    ]
    y = pytree.tree_map(lambda t: t.double() if t.is_floating_point() else t, {"x": [x]})["x"][0]
    assert y.metadata is x.metadata and y.dtype == torch.float64
    assert_same(pytree.tree_map(torch.clone, x), x)
    leaves, spec = pytree.tree_flatten(x)
    assert_same(
        pytree.tree_unflatten(leaves, pytree.treespec_loads(pytree.treespec_dumps(spec))), x
    )
    assert pytree.tree_leaves(pytree.tree_map(lambda t: t.ndim, x)) == [2, 2]
    assert repr(pytree.tree_map(lambda t: t.ndim, x)) == "SparseTensor(2, 2)"
    with pytest.raises(ValueError, match="duplicate"):
        pytree.tree_map(torch.zeros_like, x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_of_models_and_tensors_before_and_after_use(duplicate):
    model, x = unet(), cloud()
    before = duplicate([model, x])
    expected = model(x)
    for other_model, other_x in (before, duplicate([model, x])):
        assert_same(other_model(other_x), expected)


@pytest.mark.parametrize("zipped", [True, False])
def test_sparse_tensors_come_back_from_a_file(zipped):
    x = coarse()
    given = [x, x.with_features(-x.features), sc.nn.Unpool2d(3)(x)]
    loaded = through_a_file(given, zipped)
    for pair in zip(loaded, given, strict=True):
        assert_same(*pair)
    assert loaded[0].metadata is loaded[1].metadata


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("_coords", lambda c: c[[0, *range(len(c) - 1)]], "duplicate"),
        ("_coords", lambda c: c + torch.tensor([0, 8, 0]), "outside spatial_shape"),
        ("_coords", lambda c: c[1:], "rows"),
        ("_coords", lambda c: c.float(), "must hold integers"),
        ("_batch_size", lambda _: 1, "sample index"),
        ("_spatial_shape", lambda _: (8, 8, 8), "spatial_shape"),
        ("_stride", lambda _: ((2, 0), (2, 1)), "stride"),
        ("_stride", lambda _: ((2, 1),), "stride"),
    ],
)
def test_a_loaded_tensor_is_checked_like_any_other(field, change, message):
    x = coarse()
    setattr(x.metadata, field, change(getattr(x.metadata, field)))
    with pytest.raises((TypeError, ValueError), match=message):
        through_a_file(x)


def test_a_file_holds_no_rulebooks():
    x = cloud()
    size = len(pickle.dumps(x))
    unet()(x)
    assert abs(len(pickle.dumps(x)) - size) < 16


def test_pinning_and_moving_bring_the_rulebooks(monkeypatch):
    """Real pinning needs a GPU, and tests/gpu does it. Here a copy stands in for it."""
    model, x, pinned = unet(), cloud(), []
    expected = model(x)
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda t: pinned.append(t.clone()) or pinned[-1]
    )
    y = torch.utils.data._utils.pin_memory.pin_memory({"x": x})["x"]
    forbid_site_work(monkeypatch)
    assert_same(model(y), expected)
    held = [y.features, *y.metadata._family()[0]]
    assert len(held) > 8 and set(map(id, held)) == set(map(id, pinned))
    assert model.to("meta")(y.to("meta", non_blocking=True)).features.shape == (40, 3)


class Scans(torch.utils.data.Dataset):
    def __init__(self, plan):
        self.plan = plan

    def __len__(self):
        return 8

    def __getitem__(self, index):
        rows = 0 if index > 5 else 20_000
        values = torch.rand(rows, 4, generator=torch.Generator().manual_seed(index))
        return sc.voxelize(values[:, :2], values[:, 2:], 0.01)[0]

    def collate(self, samples):
        return self.plan(sc.batch(samples))


@pytest.mark.parametrize("start", ["fork", "spawn"])
@torch.no_grad()
def test_workers_voxelise_and_build_every_rulebook(start, threads, monkeypatch):
    threads(2)  # The parent's threads have run by the time that it forks.
    model, example = unet(), Scans(None)[0]
    model(example)
    scans = Scans(sc.RulebookPlan(example))
    expected = [model(x) for x in DataLoader(scans, 2, collate_fn=sc.batch)]
    options = {"num_workers": 2, "multiprocessing_context": start, "timeout": 120}
    batches = list(DataLoader(scans, 2, collate_fn=scans.collate, **options))
    forbid_site_work(monkeypatch)
    for x, y in zip(batches, expected, strict=True):
        assert_same(model(x), y)
        assert x.coords.untyped_storage().nbytes() == x.coords.nbytes  # So a file gets no more.


def test_bounds_beyond_the_range_of_sites_survive_a_copy():
    x = sc.nn.Unpool1d(4)(
        sc.SparseTensor(torch.ones(1, 1), torch.tensor([[0, 1]]), spatial_shape=2**30)
    )
    assert_same(copy.deepcopy(x), x)


def test_a_plan_follows_bounds_and_generated_sites(monkeypatch):
    layers = (
        sc.nn.LocalConv2d(2, 2, 16, 3),
        sc.nn.MaxPool2d(3, 2),
        sc.nn.ConvTranspose2d(2, 2, 3, 2),
    )
    model, example, x = sc.nn.Sequential(*layers), cloud(), cloud(70)
    with pytest.raises(ValueError, match="call the model"):
        sc.RulebookPlan(example)
    model(example)
    expected, plan = model(copy.deepcopy(x)), pickle.loads(pickle.dumps(sc.RulebookPlan(example)))
    with pytest.raises(ValueError, match="2 dimensions"):
        plan(sc.SparseTensor(torch.ones(1, 2), torch.zeros(1, 4).long()))
    assert plan(x) is x
    forbid_site_work(monkeypatch)
    assert_same(model(x), expected)


@pytest.fixture
def switch_interval():
    before = sys.getswitchinterval()
    yield sys.setswitchinterval
    sys.setswitchinterval(before)


def test_threads_share_a_new_tensor(switch_interval):
    model, barrier = sc.nn.Sequential(unet(), sc.nn.Conv2d(3, 2, 3, 2)), threading.Barrier(4)

    def run(x):
        barrier.wait()
        y = model(x)
        return y, torch.autograd.grad(y.features.sum(), list(model.parameters()))

    switch_interval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        for x in (cloud(3000, 60) for _ in range(4)):
            results = list(pool.map(run, [x] * 4))
            for y, gradients in results:
                assert_same(y, model(copy.deepcopy(x)))
                assert_close(gradients, results[0][1], rtol=0, atol=0)
                assert y.metadata is results[0][0].metadata


def test_another_thread_runs_during_each_kernel(switch_interval, monkeypatch):
    """With no switch ever forced, the other thread gets a turn only if a kernel lets go."""
    turns, seen, done = [0], {}, threading.Event()

    def count_turns():
        while not done.is_set():
            turns[0] += 1
            time.sleep(1e-5)

    def call(kernel, *arguments, inner=cpu._call):
        def watched(*buffers):
            before, result = turns[0], kernel(*buffers)
            seen[kernel.__name__] = seen.get(kernel.__name__) or turns[0] > before
            return result

        return inner(watched, *arguments)

    monkeypatch.setattr(cpu, "_call", call)
    model = sc.nn.Sequential(unet().train(), sc.nn.MaxPool2d(3, 2), sc.nn.GlobalAvgPool())
    switch_interval(1000)
    (other := threading.Thread(target=count_turns)).start()
    for _ in range(50):
        model(cloud(100_000, 300)).sum().backward()
        if all(seen.values()):
            break
    done.set(), other.join()
    assert len(seen) > 10 and all(seen.values()), seen
