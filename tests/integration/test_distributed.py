"""Two real processes over gloo, against one process that has all the rows."""

import copy
import datetime
import os

import pytest
import torch
from oracle import random_coords
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import sparseconv as sc

SPLITS = [(40, 13), (0, 25), (25, 0), (1, 0), (0, 0)]


class Net(torch.nn.Module):
    """Its own `forward` calls a norm on a sparse tensor, and a plain block holds one of torch's."""

    def __init__(self):
        super().__init__()
        self.unet = sc.models.UNet(2, 3, stem_channels=3, down_channels=[4], dimensions=2)
        self.norm = sc.nn.BatchNorm(3, momentum=None)
        plain = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        self.tail = sc.nn.Sequential(plain)

    def forward(self, x):
        return self.tail(self.norm(self.unet(x)))


def seeded_net():
    torch.manual_seed(0)
    return Net().double()


def clouds(counts):
    torch.manual_seed(sum(counts))
    return [
        sc.SparseTensor(torch.randn(n, 2).double() + rank, random_coords(n, (9, 9)), batch_size=1)
        for rank, n in enumerate(counts)
    ]


def images():
    torch.manual_seed(0)
    return torch.randn(2, 2, 3, 4, 5).bfloat16()


def step(model, x, scale=1):
    model.zero_grad()
    x = x.with_features(x.features.clone().requires_grad_())
    y = model(x).features
    (y.sin().sum() * scale).backward()
    grads = [parameter.grad for parameter in model.parameters()]
    return y.detach(), x.features.grad / scale, copy.deepcopy([grads, list(model.buffers())])


def unsynchronised():
    net = seeded_net()
    net.tail[0][1] = torch.nn.Identity()  # torch's norm refuses a batch of one row.
    return net


def second_derivative(norm, x):
    features = x.features.clone().requires_grad_()
    loss = norm.double()(x.with_features(features)).features.sin().sum()
    (first,) = torch.autograd.grad(loss, features, create_graph=True)
    return torch.autograd.grad(first.square().sum(), features)[0]


def join(rank, folder):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    os.chdir(folder)  # On Windows, torch's store opens only ASCII names.
    distributed.init_process_group(
        "gloo", None, timeout, 2, rank, distributed.FileStore("store", 2)
    )


def train(rank, folder):
    join(rank, folder)
    results = []
    for net in (sc.nn.SyncBatchNorm.convert_sync_batchnorm(seeded_net()), unsynchronised()):
        model = DistributedDataParallel(net)
        results.append([step(model, clouds(counts)[rank], 2) for counts in SPLITS])
    converted = torch.nn.SyncBatchNorm.convert_sync_batchnorm(seeded_net().unet)
    results.append(step(converted, clouds(SPLITS[0])[rank])[0])
    dense = sc.nn.SyncBatchNorm.convert_sync_batchnorm(torch.nn.BatchNorm2d(3))
    results.append((dense(images()[rank]), isinstance(dense, torch.nn.BatchNorm2d)))
    results.append(second_derivative(sc.nn.SyncBatchNorm(2), clouds(SPLITS[0])[rank]))
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(train, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_synchronised_norms_give_what_one_process_gives_on_all_rows(ranks):
    net = seeded_net()
    net.tail = sc.nn.Sequential(net.tail[0][0], sc.nn.BatchNorm(3).double())
    for counts, *results in zip(SPLITS, ranks[0][0], ranks[1][0], strict=True):
        y, grad, state = step(net, sc.batch(clouds(counts)))
        outputs, grads, states = zip(*results, strict=True)
        assert_close([torch.cat(outputs), torch.cat(grads), *states], [y, grad, state, state])


def test_gradients_are_averaged_though_a_process_has_no_sites(ranks):
    for counts, *results in zip(SPLITS, ranks[0][1], ranks[1][1], strict=True):
        first, second = (step(unsynchronised(), x)[2][0] for x in clouds(counts))
        for _, _, (grads, _) in results:
            assert_close(grads, [a + b for a, b in zip(first, second, strict=True)])


def test_torchs_converter_synchronises_our_norms(ranks):
    expected = seeded_net().unet(sc.batch(clouds(SPLITS[0]))).features
    assert_close(torch.cat([ranks[0][2], ranks[1][2]]), expected)


def test_a_dense_norm_is_synchronised_and_keeps_its_class_and_layout(ranks):
    expected = torch.nn.BatchNorm2d(3)(images().flatten(0, 1)).split(2)
    for rank in range(2):
        y, is_still_2d = ranks[rank][3]
        assert_close(y, expected[rank], check_stride=True)
        assert is_still_2d


def test_a_synchronised_norm_has_a_second_derivative(ranks):
    expected = second_derivative(sc.nn.BatchNorm(2), sc.batch(clouds(SPLITS[0])))
    assert_close(torch.cat([ranks[0][4], ranks[1][4]]), expected)


def train_compiled(rank, folder):
    join(rank, folder)
    layers = sc.nn.Sequential(sc.nn.Conv2d(2, 3, 2, 2), sc.nn.SyncBatchNorm(3)).double()
    twin, x = copy.deepcopy(layers), clouds(SPLITS[0])[rank]
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(step(compiled, x), step(twin, x))
    distributed.destroy_process_group()


@pytest.mark.slow
def test_a_synchronised_norm_compiles(tmp_path):
    torch.multiprocessing.spawn(train_compiled, (tmp_path,), nprocs=2)


@pytest.mark.parametrize("converter", [torch.nn.SyncBatchNorm, sc.nn.SyncBatchNorm])
def test_a_converted_model_runs_alone_as_before(converter):
    net, x = seeded_net(), clouds([30])[0]
    converted = converter.convert_sync_batchnorm(copy.deepcopy(net))
    assert isinstance(converted.norm, converter) and isinstance(converted.unet.stem[1], converter)
    assert_close(step(converted, x), step(net, x))
    assert list(converted.state_dict()) == list(net.state_dict())
    with torch.no_grad():
        assert_close(sc.fuse(converted)(x).features, net.eval()(x).features)
