"""A bad argument gets an error that names it, and nothing is written."""

import numpy as np
import pytest

import tvm_softmax as ts

X = np.ones((4, 6), "float32")
BUFFER = np.ones(30, "float32")
SQUARE = np.ones((4, 4), "float32")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ts.softmax(X, 2), ValueError, "axis 2 is out of range"),
        (lambda: ts.softmax(X, -3), ValueError, "axis -3"),
        (lambda: ts.softmax(X, 1.0), TypeError, "axis"),
        (lambda: ts.softmax(X, True), TypeError, "axis"),
        (lambda: ts.softmax(X, None), TypeError, "axis"),
        (lambda: ts.softmax(X, ()), ValueError, "axis"),
        (lambda: ts.softmax(X.reshape(2, 2, 6), (0, 2)), ValueError, "adjacent"),
        (lambda: ts.reduce_sum(X, (1, -1)), ValueError, "twice"),
        (lambda: ts.softmax(np.ones((), "float32")), ValueError, "rank 0"),
        (lambda: ts.softmax(X.astype("int32")), TypeError, "x must be floating-point"),
        (lambda: ts.softmax(X.astype("complex64")), TypeError, "complex64"),
        (lambda: ts.softmax(X.astype(object)), TypeError, "object"),
        (lambda: ts.softmax([1.0, 2.0]), TypeError, "x must be an array"),
        (lambda: ts.sigmoid(1.0), TypeError, "x must be an array"),
        (lambda: ts.softmax(np.ma.masked_less(X, 0)), TypeError, "masked array"),
        (lambda: ts.softmax(X, mask=np.True_), TypeError, "mask must be a boolean array"),
        (lambda: ts.softmax(X, mask=X), TypeError, "mask must be a boolean"),
        (lambda: ts.softmax(X, mask=np.ones(5, bool)), ValueError, "mask has shape"),
        (lambda: ts.softmax(X, bias=np.ones((2, 4, 6))), ValueError, "bias has shape"),
        (lambda: ts.softmax(X, scale="2"), TypeError, "scale"),
        (lambda: ts.softmax(X, out_dtype="int8"), TypeError, "out_dtype"),
        (lambda: ts.softmax(X, out=X.T.copy()), ValueError, "out has shape"),
        (lambda: ts.softmax(X, out=X.astype(int)), TypeError, "out must be"),
        (lambda: ts.softmax(X, out=[]), TypeError, "out must be"),
        (lambda: ts.softmax(X, out=X, out_dtype="half"), TypeError, "out_dtype"),
        (lambda: ts.softmax(X, out=np.broadcast_to(X[0], X.shape)), ValueError, "writable"),
        (
            lambda: ts.softmax(X, out=np.ndarray((4, 6), "f4", BUFFER, 0, (0, 4))),
            ValueError,
            "share",
        ),
        (lambda: ts.softmax(BUFFER[:-1], out=BUFFER[1:]), ValueError, "overlaps x"),
        (lambda: ts.softmax(SQUARE, out=SQUARE.T), ValueError, "overlaps x"),
        (lambda: ts.softmax(X * 2, bias=X[0], out=X), ValueError, "overlaps bias"),
        (lambda: ts.softmax_backward(X, SQUARE), ValueError, "dy has shape"),
        (lambda: ts.elementwise(3), TypeError, "fn"),
        (lambda: ts.elementwise(lambda x: (x, x))(X), TypeError, "fn must return"),
        (lambda: ts.build("softmin", (4,)), ValueError, "softmin"),
        (lambda: ts.build("softmax", (4, -1)), ValueError, "negative"),
        (lambda: ts.build("softmax", (4, 2.5)), TypeError, "shape"),
        (lambda: ts.build("softmax", (1 << 30, 1 << 30)), ValueError, "2\\^40"),
        (lambda: ts.build("softmax", (4,), keepdims=True), TypeError, "keepdims"),
        (lambda: ts.build("softmax", (4,), target="llvm"), ValueError, "target"),
        (lambda: ts.build("softmax", (4,), target="sm_61"), ValueError, "too old"),
    ],
)
def test_bad_argument(call, error, words):
    ts.softmax(X, 1)  # A cached valid call must not let its lookalikes through.
    with pytest.raises(error, match=words):
        call()
    assert all((array == 1).all() for array in (X, BUFFER, SQUARE))
