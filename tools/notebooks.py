"""Runs notebooks from top to bottom with this Python, and saves them with their outputs."""

import argparse
import base64
import io
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

from tvm_softmax.support.files import write_text


def execute(path):
    notebook = nbformat.read(path, as_version=4)
    # A new kernel of this interpreter, whatever kernels the user has registered.
    client = NotebookClient(notebook, timeout=600, kernel_name="python3", record_timing=False)
    client.coalesce_streams = True  # As Jupyter shows them: only a progress bar's last state.
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv[0] = sys.executable
    client.execute(cwd=Path(path).parent, cleanup_kc=True)
    return notebook


def tidied(notebook):
    """With 64 colours, a figure takes a fraction of the bytes."""
    for cell in notebook.cells:  # A finished progress bar leaves only spaces.
        if "outputs" in cell:
            cell.outputs = [each for each in cell.outputs if each.get("text", "kept").strip()]
    for output in (each for cell in notebook.cells for each in cell.get("outputs", ())):
        if figure := output.get("data", {}).get("image/png"):
            image, small = Image.open(io.BytesIO(base64.b64decode(figure))), io.BytesIO()
            image.convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(
                small, "PNG", optimize=True
            )
            output.data["image/png"] = base64.b64encode(small.getvalue()).decode()
    return notebook


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", metavar="NOTEBOOK")
    for path in parser.parse_args().paths:
        write_text(path, nbformat.writes(tidied(execute(path))) + "\n")
