"""Derived gradients against torch's float64 autograd, with the rows' results saved and not."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, reject
from hypothesis import strategies as st
from support import examples, random
from tvm import te, tirx, topi

import tvm_softmax as ts
from tvm_softmax.api.derivatives import derivative, run
from tvm_softmax.graph.expressions import NotRowWiseError
from tvm_softmax.graph.gradients import RULES
from tvm_softmax.graph.layouts import dense
from tvm_softmax.runtime.calls import call

ALIKE = "tanh", "exp", "log", "sqrt", "abs", "maximum", "where", "sigmoid"
TE = SimpleNamespace(
    **{name: getattr(topi, name) for name in ALIKE},
    sum=lambda a: topi.sum(a, 1, keepdims=True),
    max=lambda a: topi.max(a, 1, keepdims=True),
    min=lambda a: topi.min(a, 1, keepdims=True),
    softmax=lambda a: ts.ops.softmax(a, 1),
    log_softmax=lambda a: ts.ops.log_softmax(a, 1),
    norm=lambda a: ts.ops.layer_norm(a, 1, eps=0.1),
    pick=lambda a, at: te.compute(at.shape, lambda i, _, k: a[i, at[i, 0, k], k]),
    total=lambda a: topi.sum(a, 0, keepdims=True),
)
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in ALIKE},
    sum=lambda a: a.sum(1, True),
    max=lambda a: a.amax(1, True),
    min=lambda a: a.amin(1, True),
    softmax=lambda a: a.softmax(1),
    log_softmax=lambda a: a.log_softmax(1),
    norm=lambda a: F.layer_norm(a.movedim(1, -1), a.shape[1:2], eps=0.1).movedim(-1, 1),
    pick=lambda a, at: a.gather(1, at),
    total=lambda a: a.sum(0, True),
)


def mean(m, a):
    return m.sum(a) / int(a.shape[1])


def root_where_positive(m, a):
    """torch's own gradient is NaN unless the other branch is given a harmless value."""
    return m.where(a > 0.5, m.sqrt(a if m is TE else a.clamp(min=0.25)), a * 0.5)


# `a` has a value for each element, and `b` may broadcast.
STEPS = {
    "affine": lambda m, a, b: a * b + b,
    "gate": lambda m, a, b: a * m.sigmoid(a + b),
    "ratio": lambda m, a, b: m.tanh(a) / (1 + b * b),
    "larger": lambda m, a, b: m.maximum(a, b),
    "where": lambda m, a, b: root_where_positive(m, a),
    "below the peak": lambda m, a, b: a - m.max(a) * b,
    "above the least": lambda m, a, b: a * 0.5 - m.min(a),
    "centred": lambda m, a, b: a - mean(m, a),
    "standard": lambda m, a, b: (a - mean(m, a)) / m.sqrt(mean(m, (a - mean(m, a)) ** 2) + 1),
    "spread": lambda m, a, b: a + mean(m, m.abs(a + b)),
    "norm": lambda m, a, b: m.norm(a),
    "softmax": lambda m, a, b: m.softmax(a) * 4,
    "log_softmax": lambda m, a, b: m.log_softmax(a),
    "by hand": lambda m, a, b: m.exp(a - m.max(a)) / m.sum(m.exp(a - m.max(a))),
    "masked": lambda m, a, b: m.softmax(m.where(a >= mean(m, a) - 0.01, a, -math.inf)),
}
RESULTS = {
    "element": lambda m, a, labels: a,
    "mean": lambda m, a, labels: mean(m, a * a),
    "max": lambda m, a, labels: m.max(a),
    "label": lambda m, a, labels: m.pick(a, labels),
    "entropy": lambda m, a, labels: m.sum(m.softmax(a) * m.log_softmax(a)),
    "across rows": lambda m, a, labels: m.total(a) / (m.total(a * a) + 1),
    "of all rows": lambda m, a, labels: m.total(mean(m, a * a)),
}


def by_torch(function, arrays, seed=2):
    """The results' gradients, drawn at random, and the floating arrays' that follow from them."""
    tensors = [torch.tensor(a.astype(float) if a.dtype.kind == "f" else a) for a in arrays]
    leaves = [each.requires_grad_() for each in tensors if each.is_floating_point()]
    results = function(*tensors)
    results = results if isinstance(results, tuple) else (results,)
    dys = [random(each.shape, arrays[0].dtype, seed + n, 1) for n, each in enumerate(results)]
    heads = [torch.tensor(dy.astype(float)) for dy in dys]
    found = torch.autograd.grad(results, leaves, heads, allow_unused=True, materialize_grads=True)
    return dys, [each.detach().numpy() for each in found]


def layouts_of(arrays):
    return {f"input{n}": dense(a.shape, a.dtype.name) for n, a in enumerate(arrays)}


def with_saved(function, arrays, dys):
    inputs = {f"input{n}": each for n, each in enumerate(arrays)}
    wrt = tuple(name for name, each in inputs.items() if each.dtype.kind == "f")
    forward = derivative(function._definition, wrt)
    saved = {f"saved{n}": each for n, each in enumerate(call(forward, inputs)[len(dys) :])}
    steps = forward.backward(layouts_of(arrays))
    found = run(steps, inputs | saved | {f"dy{n}": dy for n, dy in enumerate(dys)})
    return [found[f"d_{name}"] for name in wrt]


def check(ours, theirs, *arrays, saves=False, tolerance=1e-10):
    dys, expected = by_torch(theirs, arrays)
    found = with_saved(ours, arrays, dys) if saves else ts.gradient(ours)(*arrays, *dys)
    floats = [each for each in arrays if each.dtype.kind == "f"]
    found = [found] if isinstance(found, np.ndarray) else found
    for result, wanted, array in zip(found, expected, floats, strict=True):
        assert (result.shape, result.dtype) == (array.shape, array.dtype)
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(result, wanted, 0, tolerance * abs(wanted).max(initial=1))


steps = st.lists(
    st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 9)), min_size=1, max_size=3
)
results = st.lists(st.sampled_from(sorted(RESULTS)), min_size=1, max_size=2, unique=True)


@examples(60)
@given(steps, results, st.sampled_from([1, 5, 70, 333]), st.sampled_from([1, 6]), st.data())
def test_any_row_graph(steps, results, length, inner, data):
    x = random((4, length, inner), "float64", spread=1)
    x[1], x[2] = 0.75, np.round(x[2])  # A constant row, and ties.
    other = random([data.draw(st.sampled_from([1, n])) for n in x.shape], "float64", 1, 1)
    labels = np.random.default_rng(0).integers(0, length, (4, 1, inner))

    def graph(m, x, other, labels):
        values = [other, x]
        for name, second in steps:
            values.append(STEPS[name](m, values[-1], values[second % len(values)]))
        return tuple(RESULTS[name](m, values[-1], labels) for name in results)

    ours = ts.rowwise(lambda x, other, labels: graph(TE, x, other, labels))
    try:
        ours._definition.describe(layouts_of([x, other, labels]))
    except NotRowWiseError:  # With no reduction, nothing says what a label's row is.
        reject()
    check(ours, lambda *t: graph(TORCH, *t), x, other, labels, saves=data.draw(st.booleans()))


def _own(name):
    torchs = {"pow": torch.pow, "exp10": lambda x: 10**x, "fabs": torch.abs}
    torchs["nextafter"] = lambda x, y: x + (torch.nextafter(x, y) - x).detach()
    ours = {"pow": te.power, "fabs": te.abs}.get(name) or getattr(tirx, name)
    return ours, torchs.get(name) or getattr(torch, name)


UNARY = "exp exp2 exp10 log log2 log10 log1p sqrt rsqrt erf sigmoid fabs floor"
UNARY += " sin cos tan sinh cosh tanh asin acos atan asinh atanh"
BINARY = "pow hypot atan2 copysign fmod nextafter"


def test_the_rule_of_each_function():
    def every(side, x, y):
        values = [_own(name)[side](x) for name in UNARY.split()]
        values += [_own(name)[side](x, y) for name in BINARY.split()]
        values += [_own("acosh")[side](x + 1), (tirx.min, torch.minimum)[side](x, y)]
        return sum(value * (n + 1) for n, value in enumerate(values))

    x, y = np.linspace(0.1, 0.9, 9), np.linspace(-0.71, 2, 9)
    check(ts.elementwise(lambda x, y: every(0, x, y)), lambda x, y: every(1, x, y), x, y)
    assert {*f"{UNARY} {BINARY}".split()} - RULES.keys() == {"floor"}


def _masked(m, x, mask):
    return m.softmax(m.where(mask, x, -math.inf))


def _unit_or_zero(m, x, mask):
    norm = m.sqrt(m.sum(x * x) if m is TE else m.sum(x * x).clamp(min=1e-30))
    return m.where(mask, x / norm, 0.0)


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("name", ["norm", "standard", "softmax", "log_softmax"])
@pytest.mark.in_turn("saves", "name")
def test_rows_with_a_large_mean_in_float32(name, saves):
    x = random((3, 200), spread=1) + np.float32([[0], [1000], [-300]])
    graph = STEPS[name]
    tolerance = 2e-4 if name == "standard" else 2e-6  # As written, it rounds its mean.
    ours = ts.rowwise(lambda x: graph(TE, x, None))
    check(ours, lambda x: graph(TORCH, x, None), x, saves=saves, tolerance=tolerance)


@pytest.mark.parametrize("saves", [False, True])
def test_what_a_mask_hides_has_no_gradient(saves):
    x, mask = random((3, 90), "float64"), random((3, 90), seed=1) > 0
    x[0, ~mask[0]], x[1, ~mask[1]], x[2, :9] = np.nan, np.inf, -np.inf
    ours = ts.rowwise(lambda x, mask: ts.ops.softmax(x, mask=mask))
    check(ours, lambda *t: _masked(TORCH, *t), x, mask, saves=saves)
    x, mask[0] = random((3, 90), "float64") * [[0], [1], [1]], False
    (dx,) = with_saved(ours, [x, mask], [np.ones_like(x)])
    assert not dx[0].any()
    ours = ts.rowwise(lambda *t: _unit_or_zero(TE, *t))
    check(ours, lambda *t: _unit_or_zero(TORCH, *t), x, mask, saves=saves)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_empty_rows_and_no_rows(shape):
    def graph(m, x, w, s):
        return m.sum(x * w) * s + s

    arrays = random(shape), random(shape[1:]), random((shape[0], 1))
    check(
        ts.rowwise(lambda *t: graph(TE, *t)), lambda *t: graph(TORCH, *t), *arrays, tolerance=1e-6
    )


def _gated(x):
    return te.compute((3, 4, 3), lambda i, j, k: x[i, j, k] * te.tanh(x[i, j + 2, 2 * k + 1]))


MOVES = {
    "slices": (_gated, lambda x: x[:, :4, :3] * x[:, 2:, 1::2].tanh()),
    "transposes": (
        lambda x: TE.softmax(topi.reshape(x * topi.transpose(x, (0, 2, 1)), (3, 36))),
        lambda x: (x * x.mT).reshape(3, 36).softmax(1),
    ),
    "joined": (
        lambda x: TE.softmax(topi.concatenate([topi.flip(x, 1), x * x], 1)),
        lambda x: torch.cat([x.flip(1), x * x], 1).softmax(1),
    ),
    "resized": (
        lambda x: ts.ops.softmax(ts.ops.resize(x, (17, 4)), 0),
        lambda x: F.interpolate(x[None], (17, 4), mode="bilinear")[0].softmax(0),
    ),
    "at the argmax": (
        lambda x: TE.pick(x * x, topi.argmax(x, 1, True)),
        lambda x: TORCH.pick(x * x, x.argmax(1, True)),
    ),
    "unused": (lambda x: topi.full(x.shape, "float64", 1.0), lambda x: x * 0),
}


@pytest.mark.parametrize("name", MOVES)
def test_inputs_that_are_not_read_whole_and_in_order(name):
    check(ts.rowwise(MOVES[name][0]), MOVES[name][1], random((3, 6, 6), "float64", spread=1))


def test_a_gradient_of_a_gradient():
    def ours(x, w, dy):
        return ts.ops.gradient([TE.norm(TE.softmax(x) * w)], [x], [dy])[0]

    def theirs(x, w, dy):
        return torch.autograd.grad(TORCH.norm(x.softmax(1) * w), x, dy, create_graph=True)[0]

    x, w, dy = (random((2, 9), "float64", seed, 1) for seed in range(3))
    check(ts.rowwise(ours), theirs, x, w, dy)
