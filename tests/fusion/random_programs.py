"""Writes seeded random programs in each library's dialect."""

import random
import re
import textwrap
from functools import partial

from program_parts import ACTIVATIONS, DIALECTS, NORM
from program_source import DENSE, SPARSE, VARIABLES, Call, Program, Statement

# A program has only some of these traits, so that one does not always mask another.
TRAITS = """in_place edits hidden_edits reads regions functions sharing subclasses hooks containers
batch_statistics"""


class Writer:
    def __init__(self, library, seed, precision="float64"):
        self.dialect = DIALECTS[library]
        self.random, self.layers = random.Random(f"{library} {seed}"), {}
        self.pick, self.chance = self.random.choice, lambda p: self.random.random() < p
        self.traits = {each for each in TRAITS.split() if self.chance(0.4)}
        if precision == "autocast":  # NumPy has no bfloat16.
            self.traits.discard("hidden_edits")
        self.finish = partial(Program, library, seed, self.layers, precision=precision)

    def program(self):
        statements = self.statements(2, self.random.randint(2, 4))
        results = ["a", "a", "a, b", "a, b, c, f, g", "{'a': [a], 'f': f}", "rows(a).sum(1), g"]
        calls = tuple(self.call(is_first=not i) for i in range(4))
        return self.finish(statements, self.pick(results), calls)

    def usual_program(self):
        """Residual blocks as published models write them, all of whose norms can be fused."""
        self.traits, lines = {"in_place"}, []
        for _ in range(2):
            lines += [self.convolve("b", "a"), self.normalize("b"), self.activate("b")]
            lines += [self.convolve("b", "b"), self.normalize("b"), self.add("b", "a")]
            lines += [self.activate("b"), "a = b"]
        modes = {"no_grad": "model.eval()", "backward": "model.train()"}
        calls = tuple(
            Call((change,), mode, 20, False, True, False) for mode, change in modes.items()
        )
        return self.finish(tuple(map(Statement, lines)), "a", calls)

    def has(self, trait, probability=1.0):
        return trait in self.traits and self.chance(probability)

    def rows(self, variable):
        return variable if variable in DENSE else f"{variable}.{self.dialect.features}"

    def any_rows(self):
        return self.rows(self.pick("aab" + SPARSE + DENSE))

    def spelled(self, layer, key):
        """A layer's source, with its options drawn."""
        if self.has("subclasses", 0.3) and re.match(r"[\w.]+\.\w+\(", layer):
            layer = f"{self.pick(['subclass', 'doubling'])}({layer.replace('(', ')(', 1)}"
        options = {"BIAS": self.chance(0.5), "AFFINE": self.chance(0.9)}
        options["TRACK"] = not self.has("batch_statistics", 0.3)
        options |= {"IN_PLACE": self.has("in_place", 0.6), "SLOPE": self.pick([0.2, -0.5, 1.5])}
        options["KEY"] = repr(key)
        return re.sub("|".join(options), lambda found: str(options[found[0]]), layer)

    def layer(self, kind, choices, key=None):
        """A new layer or, without a `key`, perhaps an earlier one of that kind."""
        if key is None and self.named(kind) and self.has("sharing", 0.7):
            return f"self.{self.pick(self.named(kind)[-2:])}"
        name = f"{kind}{len(self.layers)}"
        self.layers[name] = f"self.{name} = {self.spelled(self.pick(choices), key or name)}"
        if self.has("hooks", 0.15):
            self.layers[name] += "\n" + self.hook("self", name)
        return f"self.{name}"

    def named(self, *kinds):
        return [name for name in self.layers if name.rstrip("0123456789") in kinds]

    def hook(self, owner, name):
        kind, hook = self.pick(["hook", "pre_hook"]), self.pick(["note", "negate"])
        return f"{owner}.{name}.register_forward_{kind}({owner}.{hook})"

    def convolve(self, y, x):
        return f"{y} = {self.layer('conv', self.dialect.convolutions)}({x})"

    def on_rows(self, y, expression):
        """Replaces the features of `y` by an expression, in which {} stands for them."""
        return f"{y} = like({y}, {expression.format(self.rows(y))})"

    def normalize(self, y):
        if self.chance(0.5):
            wrapped = f"on_features(torch.nn.BatchNorm1d)({NORM})"
            return f"{y} = {self.layer('norm', [*self.dialect.norms, wrapped])}({y})"
        kinds = "torch.nn.BatchNorm1d", "torch.nn.BatchNorm1d", "sc.nn.BatchNorm"
        return self.on_rows(y, self.layer("bn", [f"{kind}({NORM})" for kind in kinds]) + "({})")

    def activate(self, y):
        if self.chance(0.3):
            return f"{y} = {self.layer('act', self.dialect.activations)}({y})"
        if self.chance(0.3):
            modules = [f"torch.nn.{each}" for each in (*ACTIVATIONS, "GELU()", "GELU('tanh')")]
            return self.on_rows(y, self.layer("relu", modules) + "({})")
        if self.has("in_place", 0.5):
            functions = (
                "{}.relu_()",
                "torch.relu_({})",
                "F.relu({}, True)",
                "F.leaky_relu_({}, 0.1)",
            )
            return self.pick([*functions, "F.silu({}, inplace=True)"]).format(self.rows(y))
        functions = ["{}.relu()", "F.relu({})", "torch.relu(input={})", "F.leaky_relu({})"]
        functions += ["F.leaky_relu({}, negative_slope=-0.3)", "F.silu({})", "F.gelu({})"]
        return self.on_rows(y, self.pick([*functions, "F.gelu({}, approximate='tanh')"]))

    def add(self, y, other):
        own, others = self.rows(y), self.rows(other)
        if self.has("in_place", 0.5):
            augmented = f"f = {own}\nf += {others}\n{y} = like({y}, f)"
            whole = f"{y} += {other}" if "+" in self.dialect.add else augmented
            return self.pick([f"{own}.add_({others})", augmented, whole])
        if self.chance(0.4):
            return f"{y} = {self.dialect.add.format(*self.random.sample([y, other], 2))}"
        sums = f"{own} + {others}", f"{others} + {own}", f"torch.add({own}, {others})"
        return self.on_rows(y, self.pick(sums))

    def near_miss(self, y):
        """Something that is nearly a step that can be fused, or sits between two."""
        other = self.any_rows()
        expressions = [f"torch.add({{}}, {other}, alpha=0.5)", f"{{}} + {other}[:1]", "{} + 1"]
        expressions += [f"{{}} + {other}[:, :1]", f"{{}} - {other}", "{0} + {0}", "{}.contiguous()"]
        expressions += [f"{{}} + {other}.detach().T.contiguous().T", f"sum([{{}}, {other}])"]
        expressions += ["{} * self.scale", "{} + self.memory", "{}.to(x.dtype)", "{}.detach()"]
        expressions += ["F.dropout({}, 0.3, self.training)", "Cube.apply({})", "{}.clamp(min=0)"]
        expressions += [
            f"torch.cat([{{}}, {other}])[::2]",
            f"torch.cat([{{}}, {other}], -1)[:, 2:C + 2]",
        ]
        if self.chance(0.25):
            layers = ["torch.nn.Linear(C, C, BIAS)", "torch.nn.Dropout(0.3, IN_PLACE)"]
            return self.on_rows(y, self.layer("rowwise", [*layers, "torch.nn.Identity()"]) + "({})")
        return self.on_rows(y, self.pick(expressions))

    def chain(self, y):
        """A convolution or the like, and then most of what can be fused with it."""
        x, dialect = self.pick([y, "a", self.pick(SPARSE)]), self.dialect
        if self.chance(0.15):
            joined = dialect.cat.format(x, self.pick(SPARSE))
            lines = [f"{y} = {self.layer('wide', [dialect.wide])}({joined})"]
        elif self.chance(0.12):
            lines = [f"{y} = {self.layer('linear', [dialect.linear])}({x})"]
        elif self.has("containers", 0.4):
            parts = dialect.convolutions, dialect.norms, dialect.activations
            parts = ", ".join(self.pick(each) for each in parts if self.chance(0.7))
            choices = [f"{dialect.sequential}({parts})", *dialect.blocks]
            lines = [f"{y} = {self.layer('block', choices)}({x})"]
        else:
            lines = [self.convolve(y, x)] if self.chance(0.9) else []
        steps = [self.normalize] * self.chance(0.8)
        steps += [lambda y: self.add(y, self.pick(SPARSE))] * self.pick([0, 0, 1, 1, 1, 2])
        steps += [self.activate] * self.pick([0, 1, 1, 1, 2])
        if self.chance(0.25):
            steps.insert(self.random.randint(0, len(steps)), self.near_miss)
        if self.chance(0.15):
            self.random.shuffle(steps)
        lines += [step(y) for step in steps]
        if lines and self.has("hidden_edits", 0.5):  # torch sees nothing of this edit.
            lines.insert(self.random.randint(1, len(lines)), "array *= 1.5")
            lines.insert(0, f"array = {self.rows(x)}.detach().numpy()")
        return [Statement(line) for line in lines]

    def state(self, owner):
        """A parameter or a buffer of one of the latest layers, for a loop that edits it."""
        name = self.pick(self.named("conv", "norm", "bn", "wide", "linear", "block")[-4:] or [""])
        layer = f"{owner}.{name}" if name else owner
        return self.pick([f"{layer}.parameters()", f"list({layer}.buffers())[:2]"])

    def interruption(self):
        """What a `forward` may do between two layers."""
        rows, dense, choices = self.any_rows(), self.pick(DENSE), []
        choices += [f"{dense} = {rows}", f"{self.pick(SPARSE)} = {self.pick(SPARSE)}"]
        if self.has("reads"):
            read = [
                "{}",
                "{}",
                "{}.norm().item()",
                "{}.tolist()",
                "{}.shape",
                "len({})",
                "{}.dtype",
            ]
            read += [
                "{}.requires_grad",
                "{}.is_leaf",
                "{}.detach().double().numpy().copy()",
                "{}.clone()",
            ]
            choices += [f"self.log.append({self.pick(read).format(rows)})"] * 3
            choices += [f"self.log.append({self.pick(SPARSE)})"]
            choices += [f"self.memory = {rows}.detach().norm(dim=0).tanh()"]
            choices += [f"self.log += [t.clone() for t in {self.state('self')}]"]
            choices += [f"if {rows}.requires_grad: {rows}.register_hook(lambda grad: 2 * grad)"]
        if self.has("edits"):
            edits = ["{}.mul_(0.5)", "{}[:, 0] = 1", "{}[::2].neg_()", "view = {}[:, 1:]"]
            edits += ["view.add_(1)", "view.add_(1)", "view.relu_()", "{}.detach().mul_(0.5)"]
            choices += [self.pick(edits).format(rows)] * 3
            choices += [f"for t in {self.state('self')}: t.detach().mul_(1.5)"]
            choices += [self.setting("self")]
        if self.has("hidden_edits"):
            edits = ["{}.data.mul_(0.5)", "{}.detach().numpy()[:] *= 2", "{0}.data = {0}.data + 1"]
            choices += [self.pick(edits).format(rows), f"array = {rows}.detach().numpy()"]
            choices += [f"for t in {self.state('self')}: {self.pick(edits).format('t')}"]
            choices += [f"for t in {self.state('self')}: array = t.detach().numpy()"]
            choices += ["array *= 1.5"] * 2
        return Statement(self.pick(choices))

    def setting(self, owner):
        """A statement that changes an attribute of the model or of a layer."""
        choices = [f"{owner}.flag = not {owner}.flag", f"{owner}.scale *= -1.5"]
        for name in self.named("norm", "bn")[-3:]:
            layer = f"{owner}.{name}"
            choices += [f"{layer}.train(not {layer}.training)", f"{layer}.eps = 0.4"]
            choices += [f"{layer}.momentum = {self.pick([0.9, None]) if 'bn' in name else 0.9}"]
        choices += [f"{owner}.{name}.negative_slope = 0.7" for name in self.named("relu")[-1:]]
        return self.pick(choices)

    def region(self, body):
        conditions = "self.flag", f"{self.any_rows()}.lt(-0.01).any()", "len(f) % 2"
        heads = [f"if {each}:" for each in conditions] + ["for _ in range(2):"]
        heads += [
            "with torch.no_grad():",
            "with torch.enable_grad():",
            "with torch.autocast('cpu'):",
        ]
        return Statement(self.pick(heads), body)

    def function(self, body):
        """Statements with variables of their own, on a coarser level or in a checkpoint."""
        name, y = f"part{self.random.randrange(10**6)}", self.pick("aab")
        variables = textwrap.indent(VARIABLES, 4 * " ")
        if self.chance(0.5):
            head = f"def {name}(x, f):\n    x = like(x, f)\n{variables}"
            call = f"checkpoint(partial({name}, {y}), {{}}, use_reentrant={self.chance(0.5)})"
            return Statement(head, body, f"    return rows(a)\n{self.on_rows(y, call)}")
        down, up = (
            self.layer("level", [each], name) for each in self.pick(self.dialect.resamplers)
        )
        call = self.dialect.up.format(up, f"{name}({down}({y}))", y)
        return Statement(f"def {name}(x):\n{variables}", body, f"    return a\n{y} = {call}")

    def statements(self, depth, count):
        result = []
        for _ in range(count):
            if depth and self.has("functions", 0.35):
                result.append(self.function(self.statements(depth - 1, 1)))
                result += [Statement(self.normalize("a"))] * self.chance(0.5)
            chains = [self.chain(y) for y in self.pick(["a", "a", "b", "ab", "ab", "bca"])]
            start = len(result)
            while chains := [each for each in chains if each]:
                result.append(self.pick(chains).pop(0))
                while self.chance(0.2):
                    result.append(self.interruption())
            if len(result) > start and self.has("regions", 0.5):
                start = self.random.randrange(start, len(result))
                end = self.random.randint(start + 1, len(result))
                result[start:end] = [self.region(tuple(result[start:end]))]
        return tuple(result) or (Statement("pass"),)

    def change(self):
        """What a user may do between two calls."""
        name, state = self.pick([*self.layers] or ["eval()"]), self.state("model")
        choices = ["model.train(not model.training)", self.setting("model"), self.setting("model")]
        edits = "t.detach().mul_(1.5)", "t.data.mul_(1.5)", "t.detach().numpy()[:] *= 1.5"
        choices += [f"for t in {state}: {each}" for each in (*edits, "t.data = t.data * 1.5")]
        new = "{key: value * 2 for key, value in layer.state_dict().items()}"
        choices += [f"layer = model.{name}; layer.load_state_dict({new}, assign=BIAS)"]
        choices += [f"model.{name}.requires_grad_(False)", "model.half().to(dtype)"]
        choices += [self.hook("model", name)] if self.layers else []
        choices += [f"model.{each} = torch.nn.Tanh()" for each in self.named("relu", "bn")[:1]]
        return self.pick(choices).replace("BIAS", str(self.chance(0.5)))

    def call(self, is_first):
        changes = [f"model.train({self.chance(0.4)})"] if is_first else []
        changes += [self.change() for _ in range(self.pick([0, 1, 1, 2]))]
        modes = ["backward"] * 3 + ["no_grad"] * 3 + ["second order"]
        # There, `enable_grad` and assigning to `.data` give tensors that autograd may refuse.
        mode = self.pick(
            modes + ["inference_mode"] * (not self.traits & {"regions", "hidden_edits"})
        )
        # torch's norm saves nothing of no rows, so unlike ours it lets its statistics be edited.
        sites = self.pick([0] * (not self.has("edits")) + [1, 2, *range(15, 30)])
        flags = self.chance(0.2), self.chance(0.7), self.chance(0.3)
        return Call(tuple(changes), mode, sites, *flags)
