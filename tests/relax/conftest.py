import sys
from pathlib import Path

from tvm_softmax.ops.compat import HAS_S_TIR

sys.path.append(str(Path(__file__).parents[2] / "tools"))
collect_ignore_glob = [] if HAS_S_TIR else ["*.py"]
