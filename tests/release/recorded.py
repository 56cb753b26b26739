"""The calls and models that the release's records in stored/ were written for."""

from onnx import parser

# Each call as (function, shape, type, options), with a shape for each operand.
CALLS = {
    "masked": ("softmax", (2, 3, 8, 64), "float16", {"scale": 0.5, "mask": (2, 1, 1, 64)}),
    "biased": ("log_softmax", (2, 7, 96), "float32", {"axis": 1, "bias": (7, 1), "mask": (96,)}),
    "widened": ("softmax", (6, 200), "float16", {"out_dtype": "float32"}),
    "logsumexp": ("logsumexp", (6, 200), "float32", {}),
    "gradient": ("softmax_backward", (6, 200), "float32", {}),
    "log-gradient": ("log_softmax_backward", (6, 200), "float32", {}),
    "mean": ("reduce_mean", (4, 6, 50), "float32", {"axis": (0, 2)}),
    "map": ("sigmoid_backward", (6, 200), "float32", {}),
}
_HEAD = '<ir_version: 8, opset_import: ["" : 13]> graph '
MODELS = {
    "softmax": "(float[1,5,8,16] x) => (float[1,5,8,16] y) { y = Softmax<axis=1>(x) }",
    "attention": """(float[2,8,48] x, float[2,1,48] bias, bool[8,48] keep) => (float[2,8,48] y)
        <float scale = {0.125}> {
        scaled = Mul(x, scale)  biased = Add(scaled, bias)  kept = Where(keep, biased, scaled)
        y = Softmax(kept) }""",
    "epilogue": """(float[4,100] x, float[100] w) => (float16[4,100] y) {
        logs = LogSoftmax(x)  weighted = Mul(logs, w)  y = Cast<to=10>(weighted) }""",
    "mean": "(float16[2,6,64] x) => (float16[2,1,64] y) { y = ReduceMean<axes=[1]>(x) }",
    "squares": "(float[3,300] x) => (float[1,1] y) { s = Mul(x, x)  y = ReduceSum(s) }",
}


def model(name):
    return parser.parse_model(_HEAD + MODELS[name])
