"""Compiled random programs against unfused copies. SPARSECONV_SEEDS sets how many run."""

import os

import pytest
import torch
from program_checks import build, cloud, failure, reduced
from program_parts import DIALECTS
from program_source import Call, Program, Statement
from random_programs import Writer

import sparseconv as sc

SEEDS = int(os.environ.get("SPARSECONV_SEEDS", 8))

# Programs warn of samples that a stride has lost, and of checkpoints that need no gradient.
pytestmark = pytest.mark.filterwarnings("ignore")
every_library = pytest.mark.parametrize("library", DIALECTS)


def assert_passes(program):
    if failure(program):
        program = reduced(program)
        raise AssertionError(f"compiling changes this program:\n{program}") from failure(program)


@every_library
@pytest.mark.parametrize("seed", range(SEEDS))
def test_compiling_changes_nothing_that_a_caller_can_see(library, seed):
    assert_passes(Writer(library, seed).program())


@every_library
@pytest.mark.parametrize("precision", ["float32", "autocast", "int8"])
@pytest.mark.parametrize("seed", range(SEEDS, SEEDS + max(SEEDS // 8, 1)))
def test_lower_precisions_change_only_the_rounding(library, precision, seed):
    assert_passes(Writer(library, seed, precision).program())


@every_library
@pytest.mark.parametrize("seed", range(max(SEEDS // 4, 1)))
def test_every_norm_of_a_usual_block_is_fused(library, seed):
    program = Writer(library, seed).usual_program()
    assert_passes(program)
    model = build(program).eval()
    compiled = sc.compile(model)
    x = DIALECTS[library].tensor(*cloud(program, 20))
    with torch.no_grad(), torch.profiler.profile() as profile:
        compiled(x)
    assert not [each.name for each in profile.events() if "norm" in each.name]
    norms = [row for row in sc.explain(compiled).rows if row.layer.startswith(("norm", "bn"))]
    assert len(norms) == 4 and all(row.fused for row in norms)


LAYERS = {
    "conv": "self.conv = sc.nn.SubmanifoldConv3d(C, C, 3)",
    "other": "self.other = sc.nn.SubmanifoldConv3d(C, C, 1)",
    "norm": "self.norm = sc.nn.BatchNorm(C)",
    "untracked": "self.untracked = torch.nn.BatchNorm1d(C, track_running_stats=False)",
    "block": "self.block = sc.nn.ResidualBlock(C, C)",
}
RARE = {
    "one norm twice": "a = self.norm(self.conv(x)); b = self.norm(x); a = a + x",
    "NumPy edits an input": "array = f.detach().numpy(); a = self.conv(x); array *= 2",
    "NumPy edits a weight": "array = self.conv.weight.data.numpy(); a = self.conv(x); array *= 2",
    "a checkpointed block": "a = checkpoint(self.block, self.conv(x), use_reentrant=False)",
    "a checkpointed Cube": "a = checkpoint(Cube.apply, rows(self.conv(x)), use_reentrant=False)",
    "a norm with no statistics": "a = self.untracked(rows(self.conv(x)))",
    "a transform": "a = torch.vmap(torch.sin)(rows(self.conv(x)))",
}


@pytest.mark.parametrize("name", RARE)
def test_programs_that_few_seeds_reach(name):
    calls = tuple(
        Call((f"model.train({mode == 'backward'})",), mode, sites, False, True, False)
        for mode in ("no_grad", "backward")
        for sites in (20, 1)
    )
    statements = tuple(map(Statement, RARE[name].split("; ")))
    assert_passes(Program("native", 0, LAYERS, statements, "a, b", calls, "float64"))
