"""Times for the notebooks: measured now if there is a GPU, and otherwise those stored in docs/."""

from pathlib import Path

from IPython.display import display

from tvm_softmax.bench import plots
from tvm_softmax.bench.cases import WORKLOADS
from tvm_softmax.bench.results import Results
from tvm_softmax.bench.run import measure
from tvm_softmax.runtime import gpu

STORED = Path(__file__).parents[1] / "docs/results/workloads.json"


def show_times(*names):
    if gpu.count():
        results = measure([WORKLOADS[name] for name in names], ["tvm", "torch", "cudnn"])
        results.card += ", measured now"
    else:
        results = Results.load(STORED)
        results.rows = [row for row in results.rows if row.name in names]
        results.card += ", stored results"
    display(results, plots.bars(results))
