"""`tvm-softmax compile`."""

from __future__ import annotations

import argparse

from ..cuda import toolkit
from ..support.files import check_output
from .model_options import add_model_options, module_from
from .options import add_arch_option, add_records_option, device_from


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("-o", "--output", required=True, metavar="MODEL.so")
    add_arch_option(parser)
    add_records_option(parser)


def run(arguments: argparse.Namespace) -> None:
    path, arch = check_output(arguments.output, [arguments.model]), device_from(arguments).arch
    if path.suffix not in (".so", ".tar"):
        raise ValueError(f"the output must end in .so or .tar for TVM to load it: {path.name}")
    toolkit.require(arch)

    from ..codegen.lowering import cuda_target
    from ..relax import pipeline
    from ..relax.export import export

    target = cuda_target(arch)
    passes = pipeline(target, records=arguments.records)
    module, files = module_from(arguments)
    if export(module, target, passes, check_output(path, files)):
        print(f"Wrote {path}. It holds machine code for {arch}, and needs no CUDA compiler.")
    else:
        print(
            f"Wrote {path}. It holds CUDA source, checked to compile for {arch}, which TVM "
            "compiles at load. Compile where there is a GPU to get machine code."
        )
