"""Plan -> TensorIR. Needs TVM 0.27; `function.prim_func` is the way in."""

from ..ops.compat import require_current

require_current("Compiling a tvm_softmax kernel outside Relay")
