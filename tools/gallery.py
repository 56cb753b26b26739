"""Draws the picture of each family in schedules/, from the call that the page shows for it."""

import re
from pathlib import Path

import tvm_softmax as ts
from tvm_softmax.support.files import write_text

FOLDER = Path(__file__).parents[1] / "schedules"


def pictures():
    def build(*arguments, **options):
        return ts.build(*arguments, **options, target="sm_90", records=False)

    made, page = {}, (FOLDER / "README.md").read_text()
    for call, family in re.findall(r"^`ts\.(build\(.*\))`\n\n!\[.*\]\((.*)\.svg\)", page, re.M):
        kernel = eval(call, {"build": build})
        assert kernel.plan.family == family, f"{call} now has the plan {kernel.plan}"
        made[family], _ = kernel._picture()
    return made


if __name__ == "__main__":
    for family, picture in pictures().items():
        write_text(FOLDER / f"{family}.svg", picture)
