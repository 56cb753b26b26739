import numpy as np
import pytest
from support import random, shifted
from tvm import te, tirx

import tvm_softmax as ts
from tvm_softmax.cuda import toolkit
from tvm_softmax.support import cache

axpy = ts.elementwise(lambda a, x, y: a * x + y)


@pytest.mark.parametrize(
    "shapes",
    [[(7,), (7,)], [(5, 8), (8,)], [(5, 1), (1, 7)], [(2, 1, 4), (3, 1)], [(), (3,)], [(), ()]],
)
def test_broadcasting(shapes):
    x, y = (random(shape, seed=seed) for seed, shape in enumerate(shapes))
    np.testing.assert_allclose(axpy(2.0, x, y), np.asarray(2 * x + y), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("a", "dtypes", "expected"),
    [
        (2.0, ("float16", "float16"), "float16"),
        (2, ("float16", "float32"), "float32"),
        (2.0, ("float16", "bfloat16"), "float32"),
        (2.0, ("float32", "float64"), "float64"),
        (np.float64(2), ("float16", "float16"), "float64"),
    ],
)
def test_promotion(a, dtypes, expected):
    x, y = (random(33, dtype) for dtype in dtypes)
    result = axpy(a, x, y)
    assert result.dtype.name == expected
    np.testing.assert_allclose(result, 2 * x.astype(float) + y.astype(float), rtol=1e-3, atol=1e-6)


def test_the_result_is_rounded_once():
    x = np.full(5, 60_000, "float16")
    np.testing.assert_array_equal(ts.elementwise(lambda x: x * x / x)(x), x)


def test_float64_keeps_its_constants_and_precision():
    x = random(100, "float64")
    result = ts.elementwise(lambda x: te.exp(x * 0.1) + 1 / 3)(x)
    np.testing.assert_allclose(result, np.exp(x * 0.1) + 1 / 3, rtol=1e-14)


def test_no_fast_math():
    x = np.array([1e-40, 1e-5, 1000.0, 123456.0], "float32")
    np.testing.assert_allclose(ts.elementwise(te.sin)(x), np.sin(x.astype(float)), rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x,
        lambda x: (x + 1e10) - 1e10,
        lambda x: x != x,
        lambda x: x < x + 1,
    ],
)
def test_no_algebra_that_floats_do_not_obey(function):
    x = np.array([1, 1e20, np.inf, np.nan], "float32")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(ts.elementwise(function)(x), function(x))
    assert toolkit.cubin(ts.build(ts.elementwise(function), (4,)).source, "sm_90")


def test_one_compile_serves_every_length_and_scalar():
    axpy(1.0, random(8), random(8))
    made = cache.made.copy()
    for length in (1, 2, 7, 4096, 100_003):
        x, y = random(length), random(length, seed=1)
        np.testing.assert_allclose(axpy(length, x, y), length * x + y, rtol=1e-5, atol=1e-6)
    assert cache.made == made


def test_closures_never_share_a_kernel():
    x = np.ones(4, "float64")
    factors = [2.0, 3.0, 3.0000000000000004, -1e-20]
    times = [ts.elementwise(lambda x, factor=factor: x * factor) for factor in factors]
    assert [function(x)[0] for function in times] == factors
    assert ts.elementwise(lambda a, b: a - b)(x, 3.0)[0] == -2
    assert ts.elementwise(lambda b, a: a - b)(x, 3.0)[0] == 2


@pytest.mark.parametrize("offset", [0, 1])
def test_out_may_be_an_input(offset):
    x, y = shifted(random(1001), offset), random(1001, seed=1)
    expected = 3 * x + y
    assert axpy(3.0, x, y, out=x) is x
    np.testing.assert_allclose(x, expected, rtol=1e-5, atol=1e-6)
    assert "__restrict__" not in ts.build(axpy, ("n",)).source


def test_conditions_and_constant_results():
    x = random(50)
    leaky = ts.elementwise(lambda x: te.if_then_else(x > 0, x, 0.5 * x))
    np.testing.assert_array_equal(leaky(x), np.where(x > 0, x, 0.5 * x))
    np.testing.assert_array_equal(ts.elementwise(lambda x: x > 0)(x), x > 0)
    np.testing.assert_array_equal(ts.elementwise(lambda x: 7)(x), np.full(50, 7))


@pytest.mark.parametrize(
    "function",
    [
        lambda a: 1.0 if a == 0 else a,
        lambda a: a if a != a else 0.0,
        lambda a: a if a > 0 else -a,
        lambda a: max(a, 0.0),
        lambda a: a * (a in (1, 2)),
        lambda a: (a > 0) and (a < 1),
        lambda a: 1.0 if a else 0.0,
        lambda a: 1.0 if a.astype("int32") == 1 else 0.0,
    ],
)
def test_a_python_branch_is_never_traced(function):
    with pytest.raises(TypeError, match=r"te\.if_then_else"):
        ts.elementwise(function)(np.zeros(3, "float32"))
    with pytest.raises(TypeError, match=r"te\.if_then_else"):
        ts.ops.elementwise(function, te.placeholder((3,)))
    a = te.var("a")
    assert not bool(a == 0), "outside a trace, TE must behave as it did"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a: a + 0.1, lambda a: a + 0.1),
        (lambda a: a * 1e300 / 1e299, lambda a: a * 10),
        (lambda a: te.if_then_else(a > 0, 0.2, 0.1), lambda a: np.where(a > 0, 0.2, 0.1)),
        (lambda a: a * te.exp(0.1), lambda a: a * np.exp(0.1)),
        (lambda a: tirx.atan2(a, 0.1), lambda a: np.arctan2(a, 0.1)),
    ],
)
def test_float64_constants_stay_whole(function, expected):
    x = random(50, "float64")
    np.testing.assert_allclose(ts.elementwise(function)(x), expected(x), rtol=1e-14)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "function", [lambda a, b: a % b, lambda a, b: a // b, lambda a, b: 7 % a + a // 2.0]
)
def test_remainders_and_floor_quotients_are_numpys(function, dtype):
    a = np.array([5.5, -5.5, 5.5, -5.5, 4, 1, 1, -1, np.nan], dtype)
    b = np.array([2, 2, -2, -2, 2, 0.1, 0, np.inf, 1], dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(ts.elementwise(function)(a, b), function(a, b))


def test_a_chain_of_250_operations_that_each_use_the_last_twice():
    def chain(a):
        for _ in range(125):
            a = a * 0.5 + a
        return a

    assert ts.elementwise(chain)(np.ones(2))[0] == pytest.approx(1.5**125)


def test_a_cast_to_16_bits_rounds_even_at_the_end():
    x = random(50)
    np.testing.assert_array_equal(
        ts.elementwise(lambda a: a.astype("float16"))(x), x.astype("float16")
    )
