"""The scheduler and the state in one thread, with no disk and no network: `cargo bench -p drover-scheduler`."""

import re
import subprocess
from pathlib import Path

from rig import Figure, Figures, Run

PROJECT = Path(__file__).resolve().parents[2]


def parse(output: str) -> Figures:
    """A row has the microseconds of the scheduler and of the state for each item, or a time in milliseconds."""
    for label, first, second in re.findall(r"^(\S.*?) {2,}([\d.]+) +([\d.]+|ms)$", output, re.MULTILINE):
        label = label[0].upper() + label[1:]
        if second == "ms":
            yield Figure(label, float(first), "ms")
        else:
            yield Figure(label, float(first) + float(second), "µs each")


def scheduler(_run: Run) -> Figures:
    """It builds this tree, whichever binary the other cases measure, and fails if the benchmark's own limit does."""
    command = ["cargo", "bench", "--locked", "--package=drover-scheduler", "--bench=placement"]
    return parse(subprocess.check_output(command, cwd=PROJECT, text=True))
