"""Random trees of layers for each library, each beside its definition on plain matrices.

A definition calls no module and nothing of the library. It takes the features and a `Plain`, which
has its own copy of every weight and statistic.
"""

import copy
import itertools
import random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import sparseconv as sc
import sparseconv.compat.minkowski as ME
import sparseconv.compat.sparseconvnet as scn
import sparseconv.compat.spconv as spconv
from sparseconv import nn
from sparseconv.compat.minkowski.modules.resnet_block import BasicBlock

WIDTH, SIDE = 3, 6


class Node(NamedTuple):
    module: torch.nn.Module
    define: Any


class Plain:
    def __init__(self, model, coords):
        tensors = [*model.parameters(), *model.buffers()]
        self.copies = {id(each): copy.deepcopy(each) for each in tensors}
        self.coords = coords

    def __call__(self, tensor):
        return None if tensor is None else self.copies[id(tensor)]

    def convolve(self, features, weight, bias):
        """`weight` is [out, in, size, size]."""
        size, output = weight.shape[2], 0 if bias is None else bias.flatten()
        for i, j in itertools.product(range(size), repeat=2):
            wanted = self.coords + torch.tensor([0, i - size // 2, j - size // 2])
            reads = (wanted[:, None] == self.coords).all(2).to(features.dtype)
            output = output + reads @ features @ weight[:, :, i, j].T
        return output

    def normalize(self, features, layer, momentum):
        tensors = [self(getattr(layer, n, None)) for n in ("weight", "bias")]
        running = [self(layer.running_mean), self(layer.running_var)]
        if layer.training or running[0] is None:
            variance, mean = torch.var_mean(features, 0, correction=0)
            if layer.training and running[0] is not None and len(features) > 1:
                running[0].lerp_(mean.detach(), momentum)
                running[1].lerp_(features.detach().var(0), momentum)
                if hasattr(layer, "num_batches_tracked"):
                    self(layer.num_batches_tracked).add_(1)
        else:
            mean, variance = (each.clone() for each in running)
        output = (features - mean) / (variance + layer.eps).sqrt()
        return output if tensors[0] is None else output * tensors[0] + tensors[1]


def in_turn(nodes):
    def define(features, plain):
        for node in nodes:
            features = node.define(features, plain)
        return features

    return define


class Trees:
    """Makes random nodes. A subclass supplies one library's layers.

    Args:
        in_place: also use layers that overwrite their input, which autograd may refuse.
    """

    has_blocks = has_tables = False

    def __init__(self, seed, in_place):
        self.random, self.in_place, self.made = random.Random(seed), in_place, {}
        self.pick, self.chance = self.random.choice, lambda p: self.random.random() < p

    def tree(self, depth=2):
        nodes = []
        for _ in range(self.random.randint(1, 3)):
            usual = ["convolution", "norm", "activation"]
            kinds = [kind for kind in usual if self.chance(0.7)]
            if self.chance(0.2):
                self.random.shuffle(kinds)
            if self.chance(0.2):
                kinds.insert(self.random.randint(0, len(kinds)), "unchanged")
            nodes += [self.leaf(kind) for kind in kinds]
            if depth and self.chance(0.25):
                nodes.append(self.tree(depth - 1))
            if depth and self.has_blocks and self.chance(0.4):
                nodes.append(self.disguised(self.block(depth)))
            if depth and self.has_tables and self.chance(0.5):
                nodes += self.residual(depth)
        return self.chain(nodes)

    def chain(self, nodes):
        return self.disguised(Node(self.sequential(*(n.module for n in nodes)), in_turn(nodes)))

    def branch(self, depth):
        """Often one of the usual shapes, which are the ones that merge."""
        kinds = self.pick([[], ["convolution"], ["norm"], ["convolution", "norm"], None, None])
        return self.tree(depth - 1) if kinds is None else self.chain([*map(self.leaf, kinds)])

    def residual(self, depth):
        first, second = self.branch(depth), self.branch(depth)
        table, total, is_in_place = self.tables(first.module, second.module)

        def add(pair, plain):
            return pair[0].add_(pair[1]) if is_in_place else pair[0] + pair[1]

        nodes = [Node(table, lambda f, p: [first.define(f, p), second.define(f, p)])]
        nodes.append(self.disguised(Node(total, add)))
        return nodes + [self.leaf("activation")] * self.chance(0.7)

    def block(self, depth):
        kinds = "convolution", "norm", "activation", "convolution", "norm"
        parts, shortcut = [self.leaf(kind) for kind in kinds], self.branch(depth)
        block = self.empty_block(shortcut.module)
        for name, part in zip(("conv1", "norm1", "relu", "conv2", "norm2"), parts, strict=True):
            setattr(block, name, part.module)

        def define(features, plain):
            body = in_turn(parts)(features, plain)
            return parts[2].define(body + shortcut.define(features, plain), plain)

        return Node(block, define)

    def leaf(self, kind):
        """A new layer, or one that is already in the tree."""
        made = self.made.setdefault(kind, [])
        if not (made and self.chance(0.2)):
            made.append(self.disguised(getattr(self, kind)()))
            return made[-1]
        return self.pick(made)

    def disguised(self, node):
        """The node as it is, or else changed in a way that its class does not show."""
        module, way = node.module, self.random.randrange(30)

        def doubled(value):
            return 2 * value if isinstance(value, torch.Tensor) else self.scaled(value, 2)

        if way == 0:
            module.register_forward_hook(lambda *_: None)
            return node
        if way == 1:
            module.register_forward_hook(lambda _, __, output: doubled(output))
        elif way == 2:
            base = type(module)
            members = {"forward": lambda layer, x: doubled(base.forward(layer, x))}
            module.__class__ = type("Subclass", (base,), members)
        elif way == 3:
            module.forward = Doubling(module, doubled)
        else:
            return node
        return Node(module, lambda f, plain: 2 * node.define(f, plain))

    def torch_norm(self, kinds):
        options = {"affine": self.chance(0.8), "track_running_stats": self.chance(0.9)}
        layer = self.pick(kinds)(WIDTH, 0.1, 0.3, **options)
        inner = getattr(layer, "bn", layer)
        return Node(layer, lambda f, plain: plain.normalize(f, inner, 0.3))

    def torch_activation(self, relus, leaky_relus, gelus):
        in_place, slope = self.in_place and self.chance(0.5), self.pick([0.2, -0.5, 1.5])
        return self.pick(
            [Node(self.pick(relus)(in_place), lambda f, _: F.relu(f, in_place))] * 3
            + [Node(self.pick(leaky_relus)(slope), lambda f, _: F.leaky_relu(f, slope))]
            + [Node(self.pick(gelus)(), lambda f, _: F.gelu(f))]
        )


class Doubling:
    """A `forward` for one module. Unlike a closure, it follows that module into a copy."""

    def __init__(self, module, doubled):
        self.module, self.doubled = module, doubled

    def __call__(self, x):
        return self.doubled(type(self.module).forward(self.module, x))


class Native(Trees):
    has_blocks = has_tables = True
    sequential, tensor = nn.Sequential, sc.SparseTensor
    scaled = staticmethod(lambda x, factor: x.with_features(factor * x.features))

    def convolution(self):
        conv = nn.SubmanifoldConv2d(WIDTH, WIDTH, self.pick([1, 3]), bias=self.chance(0.5))
        return Node(conv, lambda f, p: p.convolve(f, p(conv.weight), p(conv.bias)))

    def norm(self):
        return self.torch_norm([nn.BatchNorm, torch.nn.BatchNorm1d, nn.SyncBatchNorm])

    def activation(self):
        kinds = ([getattr(m, n) for m in (nn, torch.nn)] for n in ("ReLU", "LeakyReLU", "GELU"))
        return self.torch_activation(*kinds)

    def unchanged(self):
        return Node(self.pick([nn.Identity(), torch.nn.Identity(), nn.Dropout(0)]), lambda f, _: f)

    def tables(self, first, second):
        in_place = self.in_place and self.chance(0.5)
        return nn.ConcatTable(first, second), nn.CAddTable(in_place), in_place

    def empty_block(self, shortcut):
        block = nn.ResidualBlock(WIDTH, WIDTH, dimensions=2)
        block.shortcut = shortcut
        return block


class Spconv(Trees):
    has_tables, sequential = True, spconv.SparseSequential
    tensor = staticmethod(lambda f, coords: spconv.SparseConvTensor(f, coords, [SIDE] * 2, 2))
    scaled = staticmethod(lambda x, factor: x.replace_feature(factor * x.features))

    def convolution(self):
        conv = spconv.SubMConv2d(WIDTH, WIDTH, self.pick([1, 3]), bias=self.chance(0.5))
        axes = (3, 0, 1, 2) if conv.conv1x1 else (0, 3, 1, 2)  # One tap is read as [in, out].
        return Node(conv, lambda f, p: p.convolve(f, p(conv.weight).permute(axes), p(conv.bias)))

    def norm(self):
        return self.torch_norm([torch.nn.BatchNorm1d, spconv.SparseBatchNorm])

    def activation(self):
        relus = [torch.nn.ReLU, spconv.SparseReLU]
        return self.torch_activation(relus, [torch.nn.LeakyReLU], [torch.nn.GELU])

    def unchanged(self):
        return Node(self.pick([spconv.Identity(), spconv.SparseIdentity()]), lambda f, _: f)

    def tables(self, first, second):
        return spconv.ConcatTable().add(first).add(second), spconv.AddTable(), False


class Minkowski(Trees):
    has_blocks, sequential, tensor = True, torch.nn.Sequential, ME.SparseTensor
    scaled = staticmethod(lambda x, factor: x * factor)

    def convolution(self):
        size = self.pick([1, 3])
        conv = ME.MinkowskiConvolution(WIDTH, WIDTH, size, bias=self.chance(0.5), dimension=2)

        def define(features, plain):
            weight = plain(conv.kernel).view(size, size, WIDTH, WIDTH).permute(3, 2, 1, 0)
            return plain.convolve(features, weight, plain(conv.bias))

        return Node(conv, define)

    def norm(self):
        node = self.torch_norm([ME.MinkowskiBatchNorm, ME.MinkowskiSyncBatchNorm])
        return Node(node.module, self.disguised(Node(node.module.bn, node.define)).define)

    def activation(self):
        kinds = [ME.MinkowskiReLU], [ME.MinkowskiLeakyReLU], [ME.MinkowskiGELU]
        node = self.torch_activation(*kinds)
        return Node(node.module, self.disguised(Node(node.module.module, node.define)).define)

    def unchanged(self):
        return Node(self.pick([torch.nn.Identity(), ME.MinkowskiDropout(0)]), lambda f, _: f)

    def empty_block(self, shortcut):
        return BasicBlock(WIDTH, WIDTH, downsample=shortcut, dimension=2)


class SparseConvNet(Trees):
    has_tables, sequential = True, scn.Sequential
    tensor = staticmethod(lambda f, coords: scn.InputLayer(2, SIDE, 0)([coords.roll(-1, 1), f]))

    @staticmethod
    def scaled(x, factor):
        return scn.SparseConvNetTensor(factor * x.features, x.metadata, x.spatial_size)

    def convolution(self):
        size, has_bias = self.pick([1, 3]), self.chance(0.5)
        conv = scn.SubmanifoldConvolution(2, WIDTH, WIDTH, size, has_bias)
        conv = scn.NetworkInNetwork(WIDTH, WIDTH, has_bias) if size == 1 else conv

        def define(features, plain):
            weight = plain(conv.weight).view(size, size, WIDTH, WIDTH).permute(3, 2, 0, 1)
            return plain.convolve(features, weight, plain(getattr(conv, "bias", None)))

        return Node(conv, define)

    def norm(self):
        slope = self.pick([1, 1, 0, 0.3])
        layer = scn.BatchNormalization(WIDTH, 0.1, 0.7, self.chance(0.8), slope)
        return Node(layer, lambda f, plain: F.leaky_relu(plain.normalize(f, layer, 0.3), slope))

    def activation(self):
        relu = Node(scn.ReLU(), lambda f, _: f.relu())
        leaky = Node(scn.LeakyReLU(0.2), lambda f, _: F.leaky_relu(f, 0.2))
        return self.pick([relu, relu, leaky, Node(scn.Tanh(), lambda f, _: f.tanh())])

    def unchanged(self):
        return Node(scn.Identity(), lambda f, _: f)

    def tables(self, first, second):
        return scn.ConcatTable().add(first).add(second), scn.AddTable(), False


LIBRARIES = [Native, Spconv, Minkowski, SparseConvNet]


def disturbed(model):
    """In float64, with norms and biases that are far from doing nothing."""
    for name, values in model.double().state_dict().items():
        if values.is_floating_point() and values.ndim == 1:
            values.uniform_(0.5 if name.endswith("running_var") else -1, 1.5)
    return model
