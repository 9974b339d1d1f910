"""What only a real GPU can show. `--device cuda` runs these."""

import copy

import pytest
import torch
from oracle import random_coords
from torch.testing import assert_close

import sparseconv as sc
from sparseconv.backends import placement
from sparseconv.metadata import caches_of

pytestmark = pytest.mark.skipif(
    "not config.getoption('--device')", reason="needs a real GPU, named by --device"
)


def step(model, features, coords):
    y = model(sc.SparseTensor(features, coords)).features
    return y, torch.autograd.grad(y.square().mean(), list(model.parameters()))


@pytest.fixture
def problem():
    model = sc.models.UNet(4, 3, down_channels=[64, 160])
    return model, torch.randn(40_000, 4), random_coords(40_000, (60, 60, 20), 2)


def test_a_large_network_matches_the_cpu_and_repeats(gpu, problem):
    expected = step(*problem)
    first, second = (gpu(step, *problem) for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, expected, rtol=1e-2, atol=1e-3)


def test_a_side_stream(gpu, problem):
    expected, (model, features, coords) = gpu(step, *problem), problem
    late, coords = features.to(gpu.device), coords.to(gpu.device)
    with torch.cuda.stream(torch.cuda.Stream(gpu.device)):
        x = sc.SparseTensor(torch.zeros_like(late), coords)
        torch.cuda._sleep(10**9)  # A kernel on another stream would run before its input is there.
        y = model(x.with_features(x.features + late)).features.cpu()
    assert torch.equal(y, expected[0])


@pytest.mark.parametrize("planned", [False, True])
@torch.no_grad()
def test_prefetching_on_a_side_stream(gpu, problem, planned):
    """The side stream overwrites all its free memory while the model's kernels are still queued."""
    model, features, coords = problem
    x, side = sc.SparseTensor(features, coords), torch.cuda.Stream(gpu.device)
    if planned:
        model.eval()(x)  # Its rulebooks then travel with it.
    model, main = model.eval().to(gpu.device), torch.cuda.current_stream(gpu.device)
    expected, pinned = model(x.to(gpu.device)).features.cpu(), x.pin_memory()
    with torch.cuda.stream(side):
        batch = pinned.to(gpu.device, non_blocking=True)
        model(batch)  # This stream builds whatever is missing: grids, rulebooks and schedules.
    main.wait_stream(side)
    batch.record_stream(main)
    torch.cuda._sleep(2 * 10**9)
    y = model(batch).features
    del batch
    with torch.cuda.stream(side):
        sizes = [2**power for power in range(21, 6, -1) for _ in range(32)]
        _held = [torch.full((size,), -1, dtype=torch.int32, device=gpu.device) for size in sizes]
    assert torch.equal(y.cpu(), expected)


@torch.no_grad()
def test_a_rulebook_that_another_stream_has_yet_to_build(gpu, problem):
    layer = sc.nn.SubmanifoldConv3d(4, 8, 3, device=gpu.device)
    features, coords = (part.to(gpu.device) for part in problem[1:])
    known, x = (sc.SparseTensor(features, rows) for rows in (coords, coords.clone()))
    expected = layer(known).features.cpu()
    with torch.cuda.stream(torch.cuda.Stream(gpu.device)):
        torch.cuda._sleep(2 * 10**9)
        layer(x)
    assert torch.equal(layer(x).features.cpu(), expected)


@torch.no_grad()
def test_one_fused_model_on_two_streams_at_once(gpu, problem):
    """The first stream is held up before it has packed the weights or cleared its scratch."""
    model, features, coords = (part.to(gpu.device) for part in problem)
    inputs = [sc.SparseTensor(features.half(), coords) for _ in range(2)]
    for x in inputs:
        expected = sc.fuse(model).half()(x).features
    fused, outputs = sc.fuse(model).half(), []
    torch.cuda.synchronize(gpu.device)
    for x, delay in zip(inputs, (2 * 10**9, 0), strict=True):
        with torch.cuda.stream(torch.cuda.Stream(gpu.device)):
            torch.cuda._sleep(delay)
            outputs.append(fused(x).features)
    torch.cuda.synchronize(gpu.device)
    assert all(torch.equal(each, expected) for each in outputs)


def test_a_pinning_loader_brings_rulebooks_from_the_cpu(gpu, problem):
    model, features, coords = problem
    expected = model(x := sc.SparseTensor(features, coords)).features
    (pinned,) = torch.utils.data.DataLoader([x], None, num_workers=2, pin_memory=True)
    moved = pinned.to(gpu.device, non_blocking=True)
    assert pinned.is_pinned() and caches_of(moved.metadata).rulebooks
    assert_close(model.to(gpu.device)(moved).features.cpu(), expected, rtol=1e-2, atol=1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(gpu, problem):
    other = [copy.deepcopy(part).to("cuda:1") for part in problem]
    assert_close(step(*other), gpu(step, *problem), check_device=False)
    assert torch.cuda.current_device() == 0


def test_running_out_of_memory_leaves_it_usable(gpu, problem):
    expected, held = gpu(step, *problem), torch.cuda.memory_allocated()
    features, coords = (part.to(gpu.device) for part in problem[1:])
    weight = torch.ones(2**24, 4, 1, 1, 1, device=gpu.device)
    with pytest.raises(torch.OutOfMemoryError):
        sc.functional.submanifold_conv(sc.SparseTensor(features, coords), weight)
    del features, coords, weight
    assert torch.cuda.memory_allocated() <= held + 2**16  # A few constants stay.
    assert_close(gpu(step, *problem), expected, rtol=0, atol=0)


@torch.no_grad()
def test_fused_inference_in_cuda_graphs(gpu, problem):
    model, features, coords = (part.to(gpu.device) for part in problem)
    model, x = sc.fuse(model).half(), sc.SparseTensor(features.half(), coords)
    model(x)
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            outputs.append(model(x).features)
    for graph, output in reversed(list(zip(graphs, outputs, strict=True))):  # The second alone.
        x.features.normal_()
        model.stem[0].weight.mul_(1.5)
        expected = model(x).features
        graph.replay()
        assert torch.equal(output, expected)


def test_layers_constants_in_a_cuda_graph(gpu, problem):
    coords, graph = problem[2].to(gpu.device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scaled = coords * placement.constant([1, 2, 3, 4], coords)
    graph.replay()
    assert torch.equal(scaled.cpu(), problem[2] * torch.tensor([1, 2, 3, 4]))


def test_a_graph_may_not_build_rulebooks(gpu, problem):
    model, features, coords = (part.to(gpu.device) for part in problem)
    x = sc.SparseTensor(features, coords)
    with pytest.raises(RuntimeError, match="captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        features.add(1)  # torch warns of an empty graph.
        model(x)
    assert torch.equal(model(x).features, model(sc.SparseTensor(features, coords)).features)


@torch.no_grad()
def test_compiling_to_reduce_overhead(gpu, problem):
    model = sc.nn.Sequential(
        sc.nn.SubmanifoldConv3d(4, 32, 3), sc.nn.Tanh(), sc.nn.Conv3d(32, 32, 2, 2)
    )
    model, (features, coords) = model.to(gpu.device), (part.to(gpu.device) for part in problem[1:])

    def scores(features, coords):
        return model(sc.SparseTensor(features, coords, batch_size=2)).features

    compiled = torch.compile(scores, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        coords = coords[torch.randperm(len(coords), device=gpu.device)]
        assert_close(compiled(features, coords), scores(features, coords), rtol=1e-4, atol=1e-4)


def test_sums_that_programs_share_repeat_under_load(gpu):
    """Whichever program comes last adds the parts, so a missing barrier would show as a change."""
    coords = random_coords(3000, (20, 20, 10)).to(gpu.device)
    model = sc.nn.ResidualBlock(256, 256, device=gpu.device)
    inputs, busy = torch.randn(2, 3000, 256, device=gpu.device), torch.cuda.Stream(gpu.device)
    with torch.autocast(gpu.device.type, torch.float16):
        expected = [step(model, features, coords) for features in inputs]
        for turn in range(100):  # Stale parts would be the other input's.
            with torch.cuda.stream(busy):
                inputs.cumsum(1)
            assert_close(step(model, inputs[turn % 2], coords), expected[turn % 2], rtol=0, atol=0)


def test_unaligned_features_after_aligned_ones(gpu):
    layer = sc.nn.ResidualBlock(32, 32, device=gpu.device)
    coords, memory = (
        random_coords(500, (9, 9, 9)).to(gpu.device),
        torch.randn(16_001).to(gpu.device),
    )
    shifted = memory[1:].view(500, 32)
    expected = step(layer, shifted.clone(), coords)
    assert_close(step(layer, shifted, coords), expected, rtol=1e-4, atol=1e-5)
