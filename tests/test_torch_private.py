"""What we assume of torch's private interface, and that no other file reaches for private names."""

import ast
import io
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from sparseconv import torch_private as private
from sparseconv.torch_private import deferring


def asked_within(run, question):
    """The answers to `question(x)` inside a function that `run(function, x)` calls."""
    answers = []
    run(lambda x: answers.append(question(x)) or x.sum(), torch.ones(2))
    return set(answers)


def under(context):
    def run(function, x):
        with context():
            function(x)

    return run


@pytest.mark.parametrize(
    "context",
    [
        torch.enable_grad,
        torch.no_grad,
        torch.inference_mode,
        torch.profiler.profile,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_an_ordinary_call(context):
    others = torch.nn.Parameter(torch.ones(1)), None, 1, 0.5, True, "a", [1], (1,)
    assert asked_within(under(context), lambda x: private.is_ordinary_call(x + 1, *others)) == {
        True
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "run",
    [
        under(lambda: FlopCounterMode(display=False)),
        under(torch.overrides.BaseTorchFunctionMode),
        lambda f, x: make_fx(f)(x),
        lambda f, x: make_fx(f, pre_dispatch=True)(x),
        pytest.param(
            lambda f, x: torch.jit.trace(f, x, check_trace=False),
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace"
            ),
        ),
        lambda f, x: torch.func.grad(f)(x),
        lambda f, x: torch.func.vmap(f)(x),
        lambda f, x: torch.func.functionalize(f)(x),
        lambda f, x: torch.compile(f, backend="eager")(x),
    ],
)
def test_no_call_is_ordinary_under_a_mode_a_tracer_or_a_transform(run):
    outside = torch.ones(1)
    assert asked_within(run, lambda _: private.is_ordinary_call(outside)) == {False}


def test_no_call_is_ordinary_with_an_unusual_tensor():
    x = torch.ones(2)
    subclass = x.as_subclass(type("Subclass", (torch.Tensor,), {}))
    zero, negated = torch._efficientzerotensor(2), torch._neg_view(x)
    for unusual in (x.to("meta"), x.to_sparse(), subclass, zero, negated, object()):
        assert not private.is_ordinary_call(x, unusual)


@pytest.mark.parametrize(
    ("question", "run"),
    [
        (private.in_forward_mode, under(forward_ad.dual_level)),
        (private.in_forward_mode, lambda f, x: torch.func.jvp(f, (x,), (x,))),
        (private.in_func_transform, lambda f, x: torch.func.grad(f)(x)),
        (private.is_any_autocast_on, under(lambda: torch.autocast("cpu"))),
        (private.is_profiling, under(torch.profiler.profile)),
        (private.has_saved_tensor_hooks, under(torch.autograd.graph.save_on_cpu)),
    ],
)
def test_a_state_is_seen_only_while_it_lasts(question, run):
    assert asked_within(run, lambda _: question()) == {True}
    assert question() is False


def test_an_edit_is_counted_through_a_view():
    x = torch.ones(2)
    before = private.edit_count(x)
    x.detach()[0] = 2
    assert private.edit_count(x) > before


class Witness:
    """Notes what it is told of its tensor while it is being loaded."""

    def __init__(self):
        self.values = torch.arange(1000)

    def __setstate__(self, state):
        self.was_filled = torch.equal(state["values"], torch.arange(1000))
        self.was_suspected = private.may_be_unfilled(state["values"])


@pytest.mark.parametrize("zipped", [True, False])
def test_a_tensor_that_is_not_suspected_is_filled(zipped):
    torch.save(Witness(), buffer := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    assert loaded.was_suspected != zipped and (loaded.was_filled or not zipped)
    assert pickle.loads(pickle.dumps(Witness())).was_filled


def test_a_check_tells_the_compiler_a_size_that_depends_on_the_data():
    def function(x):
        places = x.nonzero()
        private.check_when_run(places.shape[0] == 2)
        return places + 1 if places.shape[0] == 2 else places

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert compiled(torch.ones(2)).tolist() == [[1], [2]]
    with pytest.raises(RuntimeError):
        function(torch.eye(2)[0])


def test_the_raw_stream(request):
    if request.config.getoption("--device"):
        assert private.current_cuda_stream(0) == torch.cuda.current_stream(0).cuda_stream
    else:  # A build for the CPU lacks the function, but still declares it.
        declared = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
        assert "def _cuda_getCurrentRawStream(device: _int) -> _int" in declared


HOOKS = "forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"


@pytest.mark.parametrize("hook", HOOKS)
def test_every_hook_is_seen(hook):
    layer, everywhere = torch.nn.ReLU(), torch.nn.modules.module
    for owner, name in ((layer, f"register_{hook}"), (everywhere, f"register_module_{hook}")):
        assert not private.is_call_watched(layer)
        with getattr(owner, name)(lambda *_: None):
            assert private.is_call_watched(layer)


def test_torch_has_no_other_kind_of_hook_on_a_call():
    names = torch.nn.Module._call_impl.__code__.co_names
    kinds = {"_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"}
    assert {name for name in names if name.endswith("_hooks") and name[:5] != "_get_"} == {
        *kinds,
        *(f"_global{kind}" for kind in kinds),
    }


def test_compiled_modules():
    layer = torch.nn.ReLU()
    assert private.uncompiled(torch.compile(layer)) is private.uncompiled(layer) is layer
    layer.compile()
    assert private.is_call_watched(layer)


def test_a_registered_attribute_is_what_getattr_gives():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2), torch.nn.PReLU())
    prune.identity(model[0], "bias"), parametrizations.orthogonal(model[1])
    model.absent = None
    for module in (model, *model):
        for name in {"absent", "weight", "bias", "running_mean", "eps"} & set(dir(module)):
            assert_close(private.registered(module, name)[0], getattr(module, name))
    assert private.registered(model, "0", "absent") == (model[0], None)


def test_an_export_keeps_its_checks_and_leaves_untraced_tensors_real():
    class Checked(torch.nn.Module):
        def forward(self, x):
            with private.untraced():
                (least,) = torch.tensor([3]).tolist()
            private.check_when_run(x.item() >= least)
            return x + 1

    program = torch.export.export(Checked(), (torch.tensor(5),))
    assert private.ASSERTION in [node.target for node in program.graph.nodes]
    with pytest.raises(RuntimeError, match=">= 3"):
        program.module()(torch.tensor(2))


def test_exporting_is_told_from_compiling():
    class Marked(torch.nn.Module):
        def forward(self, x):
            return x + private.is_exporting()

    zero = torch.zeros(1)
    compiled = torch.compile(Marked(), fullgraph=True, backend="eager")
    exported = torch.export.export(Marked(), (zero,)).module()
    assert [float(each(zero)) for each in (Marked(), compiled, exported)] == [0, 0, 1]


def test_autograd_can_be_turned_on_inside_an_operator():
    def slope(x):
        with private.with_autograd():
            leaf = x.detach().requires_grad_()
            return torch.autograd.grad(leaf.view(-1).square().sum(), leaf)[0]

    schema = "(Tensor x) -> Tensor"
    op = torch.library.custom_op("tests::slope", slope, mutates_args=(), schema=schema)
    assert op(torch.tensor([3.0], requires_grad=True)) == 6


def test_a_repeated_child_is_listed_each_time():
    layer = torch.nn.ReLU()
    assert private.children_by_name(torch.nn.Sequential(layer, layer)) == {"0": layer, "1": layer}


def test_an_upgraded_state_reaches_the_children_and_not_the_users_dictionary():
    class Renaming(private.UpgradesState):
        def _upgrade_state(self, state, prefix):
            state[prefix + "layer.weight"] = state.pop(prefix + "old")

    model, state = torch.nn.Sequential(Renaming()), {"0.old": torch.full((1,), 7.0)}
    model[0].layer = torch.nn.PReLU()
    model.load_state_dict(state)
    assert model[0].layer.weight == 7 and list(state) == ["0.old"]


def test_a_transparent_mode_leaves_calls_ordinary():
    class Passing(private.TransparentMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with Passing():
        assert private.is_ordinary_call()
        with torch.overrides.BaseTorchFunctionMode():
            assert not private.is_ordinary_call()


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: FlopCounterMode(display=False),
        lambda: torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
    ],
)
def test_a_threads_state_differs_in_a_context_and_can_be_restored(context):
    outer = deferring.restorable_state(None)
    with context():
        inner = deferring.restorable_state(None)
        assert deferring.thread_state(None) != outer[:-1]
        with outer.restored():
            assert deferring.restorable_state(None) == outer
        assert deferring.restorable_state(None) == inner


def test_swapped_contents_bring_their_place_in_the_graph():
    leaf, other = torch.ones(2, requires_grad=True), torch.zeros(3)
    deferring.swap_contents(other, 3 * leaf)
    assert torch.autograd.grad(other.sum(), leaf)[0].tolist() == [3, 3]


def test_an_empty_wrapper_gives_no_address():
    class Empty(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: None)

    empty = deferring.empty_wrapper(Empty, (2, 3))
    deferring.withhold_address(empty)
    with pytest.raises(RuntimeError, match="data pointer"):
        empty.data_ptr()


def test_a_view_shares_memory_and_a_copy_does_not():
    whole = torch.ones(4)
    assert private.shares_memory(whole, whole[2:])
    assert not private.shares_memory(whole, whole.clone())


@pytest.mark.parametrize("retain", [False, True])
def test_saved_tensors_are_released_early_unless_the_graph_is_retained(retain):
    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(kept := x + 1)
            ctx.kept = weakref.ref(kept)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            private.release_saved_tensors(ctx)
            assert (ctx.kept() is not None) == retain
            return grad

    Saving.apply(torch.ones(1, requires_grad=True)).backward(retain_graph=retain)


def test_batch_norms_and_pytrees():
    for kind in (torch.nn.BatchNorm1d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm):
        assert issubclass(kind, private.BatchNormBase)
    norm = private.BatchNormOfAnyRank(2)
    assert norm(torch.ones(3, 2, 1, 1, 1, 1)).ndim == 6
    with pytest.raises(ValueError, match="2 axes"):
        norm(torch.ones(2))
    assert private.pytree.tree_leaves({"a": [1, (2,)]}) == [1, 2]


def foreign_private_names(source):
    """Private names that a file imports, or uses on another object without defining them."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
    own |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    used = set()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                used.add(node.attr)
            elif isinstance(node.ctx, ast.Store):
                own.add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            used |= {*(node.module or "").split("."), *(alias.name for alias in node.names)}
    public = {"_asdict", "_fields", "_replace", "_native"}  # A named tuple's, and our kernels.
    return {name for name in used - own - public if name[:1] == "_" and name[-2:] != "__"}


def test_an_underscore_means_this_file():
    assert foreign_private_names("from a._b import c; x._d(); self._e = y._e") == {"_b", "_d"}
    home = Path(private.__file__).parent
    others = [path for path in home.parent.rglob("*.py") if path.parent != home]
    found = {path.name: foreign_private_names(path.read_text()) for path in others}
    assert {name: names for name, names in found.items() if names} == {}
