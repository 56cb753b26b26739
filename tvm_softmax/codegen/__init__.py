"""Plan -> TensorIR, of either TVM generation. `function.py` is the way in."""
