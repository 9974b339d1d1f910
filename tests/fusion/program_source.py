"""A program: the source of a model with a hand-written `forward`, and the calls to make of it.

Every statement reads and writes the same few variables, so a program is still valid without any
one of them. `a`, `b` and `c` are sparse tensors on the same sites, and `f` and `g` are features.
"""

import re
import textwrap
from typing import NamedTuple

SPARSE, DENSE = "abc", "fg"
VARIABLES = "a = b = c = x\nf = g = view = rows(x)\narray = torch.ones(1).numpy()"
MODEL = """\
from program_parts import *

C = {width}

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.log, self.flag, self.scale, self.memory = [], True, 0.5, torch.zeros(C)
{layers}

    def note(self, layer, inputs, output=None):
        self.log.append(inputs[0] if output is None else output)

    def negate(self, layer, inputs, output=None):
        y = inputs[0] if output is None else output
        y = like(y, -rows(y))
        return (y, *inputs[1:]) if output is None else y

    def forward(self, x):
        x = x() if callable(x) else x
{body}
"""


class Statement(NamedTuple):
    head: str
    body: tuple = ()  # of statements, which are indented
    tail: str = ""


class Call(NamedTuple):
    changes: tuple[str, ...]  # statements that are run on `model` beforehand
    mode: str  # "backward", "second order", "no_grad" or "inference_mode"
    sites: int
    repeats: bool  # whether a site may occur twice
    input_grad: bool
    built_inside: bool  # whether `forward` makes the sparse tensor


class Program(NamedTuple):
    library: str
    seed: int
    layers: dict[str, str]
    statements: tuple[Statement, ...]
    result: str
    calls: tuple[Call, ...]
    precision: str  # "float64", "float32", "int8", or "autocast" to bfloat16

    @property
    def width(self):
        return 32 if self.precision == "int8" else 4  # Narrow layers are not quantised.

    @property
    def source(self):
        body = f"{VARIABLES}\n{_lines(self.statements)}return {self.result}"
        used = set(re.findall(r"\w+", f"{body} {self.calls}"))
        layers = "\n".join(line for name, line in self.layers.items() if name in used)
        body, layers = (textwrap.indent(each, 8 * " ") for each in (body, layers))
        return MODEL.format(width=self.width, layers=layers, body=body)

    @property
    def hides_edits(self):
        """Whether it edits behind autograd's back, after which no gradient is defined."""
        return bool(re.search(r"\.data\b|array \*=|numpy\(\)\[", _lines(self.statements)))

    def __str__(self):
        calls = "\n".join(f"# {call}" for call in self.calls)
        return f"# {self.library}, seed {self.seed}, {self.precision}\n{self.source}\n{calls}"

    def smaller(self):
        """Each program that lacks one call, one change or one statement of this one's."""
        for calls in _without_one(self.calls):
            yield self._replace(calls=calls)
        for statements in _smaller(self.statements):
            yield self._replace(statements=statements)
        for i, call in enumerate(self.calls):
            for changes in _without_one(call.changes):
                calls = *self.calls[:i], call._replace(changes=changes), *self.calls[i + 1 :]
                yield self._replace(calls=calls)


def _lines(statements):
    return "".join(
        f"{head}\n{textwrap.indent(_lines(body), 4 * ' ')}{tail}{chr(10) * bool(tail)}"
        for head, body, tail in statements
    )


def _without_one(items):
    return [(*items[:i], *items[i + 1 :]) for i in range(len(items))]


def _smaller(statements):
    yield from _without_one(statements)
    for i, each in enumerate(statements):
        for body in filter(None, _smaller(each.body)):
            yield *statements[:i], each._replace(body=body), *statements[i + 1 :]
        if each.body:
            yield *statements[:i], *each.body, *statements[i + 1 :]
