"""Each library's network under the real training tools, against a loop in plain torch."""

import copy
import datetime
import warnings

import pytest
import torch
from libraries import LIBRARIES, gradients
from oracle import random_coords
from torch import distributed
from torch.optim import swa_utils
from torch.testing import assert_close

import sparseconv as sc


@pytest.fixture(params=LIBRARIES)
def library(request):
    return LIBRARIES[request.param]


def plain_gradients(library, dtype=torch.float32, autocast=None, seeds=(0,)):
    """The mean over the clouds of these seeds."""
    model = library.network().to(dtype)
    for seed in seeds:
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            y = model(library.cloud(seed, dtype))
        (library.loss(y) / len(seeds)).backward()
    return gradients(model)


PRECISIONS = {
    "32-true": (torch.float32, None),
    "64-true": (torch.float64, None),
    "bf16-true": (torch.bfloat16, None),
    "16-true": (torch.float16, None),
    "bf16-mixed": (torch.float32, torch.bfloat16),
    "16-mixed": (torch.float32, torch.bfloat16),  # On a CPU, Lightning falls back to bfloat16.
}


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("precision", PRECISIONS)
def test_lightning(library, precision, tmp_path):
    lightning, found = pytest.importorskip("lightning"), []

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = library.network()

        def training_step(self, batch):
            return library.loss(self.model(batch["x"]))

        def on_after_backward(self):
            found.append(copy.deepcopy(gradients(self.model)))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    options = {"accelerator": "cpu", "precision": precision}
    trainer = lightning.Trainer(max_steps=1, default_root_dir=tmp_path, **options, **quiet)
    trainer.fit(Task(), iter([{"x": library.cloud()}]))

    fabric = lightning.Fabric(**options)
    model = fabric.setup(library.network())
    y = model(library.cloud())
    fabric.backward(library.loss(y))
    assert y.dtype == torch.float32
    assert_close([*found, gradients(model)], 2 * [plain_gradients(library, *PRECISIONS[precision])])


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_accelerate(library, precision, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    for state in "AcceleratorState", "PartialState", "GradientState":  # Each is a singleton.
        monkeypatch.setattr(getattr(accelerate.state, state), "_shared_state", {})
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision=precision)
    loader = torch.utils.data.DataLoader([library.cloud()], collate_fn=lambda samples: samples[0])
    model, loader = accelerator.prepare(library.network(), loader)
    (y,) = map(model, loader)
    accelerator.backward(library.loss(y))
    assert y.dtype == torch.float32
    autocast = torch.bfloat16 if precision == "bf16" else None  # It has no fp16 autocast on a CPU.
    assert_close(gradients(model), plain_gradients(library, autocast=autocast))


def test_an_averaged_model(library):
    model, x = library.network(), library.cloud()
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.75))
    fused = sc.fuse(averaged)
    expected = copy.deepcopy(model)
    for each in averaged, fused:
        each.update_parameters(model)
    fused(x)  # It packs the weights that are about to change.
    with torch.no_grad():
        for weight, mean in zip(model.parameters(), expected.parameters(), strict=True):
            weight += 1
            mean += 0.25
    for each in averaged, fused:
        each.update_parameters(model)
        assert_close(library.features(each.eval()(x)), library.features(expected.eval()(x)))
    for each in averaged, expected:
        swa_utils.update_bn([[x]], each)
        library.loss(each(x)).backward()
    assert_close(gradients(averaged), gradients(expected))
    assert_close(averaged.module.state_dict(), expected.state_dict())


class OwnForward(torch.nn.Module):
    """It hands a sparse tensor to a linear layer, as only a user's code does."""

    def __init__(self):
        super().__init__()
        self.attention, self.head = sc.nn.WindowAttention(2, 1, 4), sc.nn.Linear(2, 3)
        self.tail = sc.nn.Sequential(sc.nn.Linear(3, 3), sc.nn.ReLU())

    def forward(self, x):
        return self.tail(self.head(self.attention(x)))


def point_transformer():
    sizes = {"depths": (1, 1), "decoder_channels": (4,), "decoder_depths": (1,), "head_channels": 2}
    return sc.models.PointTransformerV3(2, 3, channels=(4, 4), patch_size=8, **sizes)


def minkowski_linear():
    ME = sc.compat.minkowski
    return torch.nn.Sequential(ME.MinkowskiLinear(2, 2), LIBRARIES["minkowski"].network())


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("make", [OwnForward, point_transformer, minkowski_linear])
def test_lora_equals_the_model_with_its_product_added_to_each_weight(make, dora):
    peft = pytest.importorskip("peft")
    library = LIBRARIES["minkowski" if make is minkowski_linear else "native"]
    plain, x = make().double().eval(), library.cloud(dtype=torch.float64)
    names = [name for name, layer in plain.named_modules() if isinstance(layer, torch.nn.Linear)]
    options = {"r": 2, "lora_alpha": 6, "init_lora_weights": False, "use_dora": dora}
    model = peft.get_peft_model(
        copy.deepcopy(plain), peft.LoraConfig(target_modules=names, **options)
    )
    weights = {}
    for name in names:
        layer = model.base_model.model.get_submodule(name)
        weight = layer.weight + 3 * layer.lora_B["default"].weight @ layer.lora_A["default"].weight
        if dora:
            weight = (
                weight
                * (layer.lora_magnitude_vector["default"].weight / weight.norm(dim=1).detach())[
                    :, None
                ]
            )
        weights[f"{name}.weight"] = weight
    trained = [each for each in model.parameters() if each.requires_grad]
    found, expected = (
        library.features(model.eval()(x)),
        library.features(torch.func.functional_call(plain, weights, (x,))),
    )
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), trained) for y in (found, expected)))


def test_an_adapter_in_one_of_our_models_is_given_plain_features():
    class Adapter(torch.nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base = base

        def forward(self, rows):
            return torch.einsum("nc,oc->no", rows, self.base.weight) + self.base.bias

    x = sc.SparseTensor(torch.randn(30, 2), random_coords(30, (5, 5, 5)))
    for model in point_transformer().eval(), sc.models.UNet(2, 3, down_channels=[4]).eval():
        expected = model(x).features
        for name, layer in list(model.named_modules()):
            if isinstance(layer, torch.nn.Linear):
                model.set_submodule(name, Adapter(layer))
        assert_close(model(x).features, expected)
        model.head = torch.nn.Sequential(sc.nn.SubmanifoldConv3d(model.head.base.in_features, 5, 3))
        assert model(x).features.shape == (30, 5)


def sharded(model, mesh, parts, **options):
    from torch.distributed.fsdp import fully_shard

    for part in (*parts, model):
        fully_shard(part, mesh=mesh, **options)
    return model


def with_unused_parameter(model):
    model.spare = torch.nn.Parameter(torch.ones(1))
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def in_bfloat16(model, mesh):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    for (
        norm
    ) in model.modules():  # On a CPU, torch's own norm needs statistics of its weight's type.
        if isinstance(norm, torch.nn.BatchNorm1d) and not isinstance(norm, sc.nn.BatchNorm):
            norm.running_mean, norm.running_var = (
                norm.running_mean.bfloat16(),
                norm.running_var.bfloat16(),
            )
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    return sharded(model, mesh, [], mp_policy=policy)


def leaves(model):
    return [each for each in model.modules() if list(each.parameters(recurse=False))]


WRAPPERS = {
    "ddp": lambda model, _: torch.nn.parallel.DistributedDataParallel(model),
    "ddp, static graph": lambda model, _: torch.nn.parallel.DistributedDataParallel(
        model, static_graph=True
    ),
    "ddp, unused parameter": lambda model, _: with_unused_parameter(model),
    "fsdp": lambda model, mesh: sharded(model, mesh, []),
    "fsdp, each child": lambda model, mesh: sharded(model, mesh, list(model)),
    "fsdp, each layer": lambda model, mesh: sharded(model, mesh, leaves(model)),
    "fsdp, bfloat16": in_bfloat16,
}


def run_rank(rank, folder):
    torch.set_num_threads(1)
    warnings.simplefilter("error", UserWarning)
    store, patience = distributed.FileStore(str(folder / "store"), 2), datetime.timedelta(minutes=3)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=patience)
    mesh, results = distributed.init_device_mesh("cpu", (2,)), {}
    for name, library in LIBRARIES.items():
        for wrapper, wrap in WRAPPERS.items():
            model = wrap(library.network(), mesh)
            for _ in range(2):  # Some faults show only in a second step.
                model.zero_grad()
                y = model(library.cloud(rank))
                library.loss(y).backward()
            grads = [each.grad for key, each in model.named_parameters() if "spare" not in key]
            results[name, wrapper] = (
                y.dtype,
                [g.full_tensor() if hasattr(g, "full_tensor") else g for g in grads],
            )
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_processes_average_their_gradients(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), 2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert list(first) == [(name, wrapper) for name in LIBRARIES for wrapper in WRAPPERS]
    for (name, wrapper), (dtype, found) in first.items():
        kind = torch.bfloat16 if "bfloat16" in wrapper else torch.float32
        each = [plain_gradients(LIBRARIES[name], kind, seeds=[rank]) for rank in range(2)]
        expected = [(a.float() + b.float()) / 2 for a, b in zip(*each, strict=True)]
        assert dtype == torch.float32
        assert_close(
            [found, second[name, wrapper][1]],
            [expected] * 2,
            msg=lambda text, case=(name, wrapper): f"{case}: {text}",
        )
