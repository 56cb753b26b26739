"""Writes schedules/: for each reference workload, the untuned schedule that it gets on sm_90."""

import textwrap
from pathlib import Path

from tvm_softmax.bench.cases import REFERENCE
from tvm_softmax.codegen.lowering import flat_function
from tvm_softmax.planner.devices import parse_device
from tvm_softmax.runtime.calls import planned
from tvm_softmax.support.files import write_text

FOLDER = Path(__file__).parents[1] / "schedules"
DEVICE = parse_device("sm_90")
INDEX = """# Schedule gallery

The untuned schedule of each reference workload on sm_90. `python tools/gallery.py` writes these
pages. In a trace, `stage[n]` is a stage's nth loop, and uses of one primitive share a line.
[The families](../docs/families.md) explains the stages.

| Workload | Family | Launches |
|---|---|---|
"""


def trace_lines(schedule):
    """The schedule's primitives, with stages' names in place of numbered handles."""
    names, lines = {}, []
    for step in schedule.trace.insts:
        kind = step.kind.name
        if kind in ("GetSBlock", "GetChildBlocks"):
            names |= {block: schedule.get(block).name_hint for block in step.outputs}
        elif kind == "GetLoops":
            names |= {loop: f"{names[step.inputs[0]]}[{n}]" for n, loop in enumerate(step.outputs)}
        else:
            words = [names.get(each) or str(each) for each in (*step.inputs, *step.attrs)]
            lines.append((kind, f"({', '.join(words)})"))
    return lines


def condensed(lines):
    """Unrolls and scopes commute with their neighbours, so each kind is gathered in one place."""
    gathered = []
    for kind, arguments in lines:
        earlier = [line for line in gathered if line[0] == kind]
        if earlier and kind in ("SetScope", "Unroll", "Vectorize"):
            earlier[0].append(arguments)
        else:
            gathered.append([kind, arguments])
    wrap = textwrap.TextWrapper(100, subsequent_indent="    ")
    return "\n".join(wrap.fill(" ".join(line)) for line in gathered)


def page(case, bound):
    program, schedules = bound.program, []
    flat_function(program.workload, program.cases, program.index_dtype, made=schedules)
    text = f"""# {case.name}

| | |
|---|---|
| Call | {str(case).removeprefix(case.name).strip()} |
| Compiled for | {str(program.workload).replace("*", " ")} |
| Plan | {bound.plan} |
| Workspace | {bound.workspace_bytes:,} bytes |
"""
    for launch, schedule in zip(bound.launches, schedules, strict=True):
        text += f"\n## Kernel: {launch}\n\n```text\n{condensed(trace_lines(schedule))}\n```\n"
    return text


def pages():
    made = {"README.md": INDEX}
    for name, case in REFERENCE.items():
        bound = planned(case.workload, DEVICE, records=False)
        made[f"{name}.md"] = page(case, bound)
        launches = "; ".join(map(str, bound.launches))
        made["README.md"] += f"| [{name}]({name}.md) | {bound.plan.family} | {launches} |\n"
    return made


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in pages().items():
        write_text(FOLDER / name, text)
