#!/usr/bin/env python3
"""Finds the code that every agent runs as it starts, and prints a linker script that puts it side by side.

Usage: benches/order_code.py target/release/drover > start.ld

It needs valgrind and nm, and ports 4646 and 4647 of 127.0.9.1. Run it again when idle memory has crept up, as it does
when functions are renamed or the compiler changes. A script that is out of date costs memory, and nothing else.
"""

import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from rig import KEY, ask, wait

IP = "127.0.9.1"
SETTINGS = f"""
bind_addr = "{IP}"
acl {{ enabled = false }}
server {{ enabled = true, bootstrap_expect = 1, encrypt = "{KEY}" }}
client {{ enabled = true, network_interface = "lo" }}
plugin "raw_exec" {{ config {{ enabled = true }} }}
"""
# Long enough for a heartbeat.
IDLE_SECONDS = 5
# One pattern stands for a whole module if that brings in fewer idle bytes than this for each pattern that it saves.
BYTES_PER_PATTERN = 2000


class Function(NamedTuple):
    steps: list[str]
    size: int
    is_run: bool


def functions_run(binary: str) -> set[str]:
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "agent.hcl")
        settings.write_text(f'data_dir = "{folder}/data"\n{SETTINGS}')
        tracing = ["--tool=callgrind", "--demangle=no", "--compress-strings=no", "--quiet"]
        tracer = ["valgrind", *tracing, f"--callgrind-out-file={folder}/calls.%p"]
        with subprocess.Popen([*tracer, binary, "agent", f"-config={settings}"]) as agent:
            try:
                wait("the node", lambda: ask(IP, "/nodes") and ask(IP, "/status/leader"), 0.5)
                time.sleep(IDLE_SECONDS)
            finally:
                agent.terminate()
        traces = (trace.read_text() for trace in Path(folder).glob("calls.*"))
        return {name for trace in traces for name in re.findall(r"^fn=([^'\s]+)", trace, re.MULTILINE)}


def steps(symbol: str) -> list[str]:
    """The parts of a mangled name, without the hashes and serial numbers that differ from build to build."""
    lasting = re.sub(r"(?<=17h)[0-9a-f]{16}E.*|\.\d+$", "", re.sub(r"Cs[0-9A-Za-z]+_", "Cs*_", symbol))
    return [*re.findall(r"^\D+|\d+\D*", lasting), ""]


def functions(binary: str, run: set[str]) -> list[Function]:
    listing = subprocess.check_output(["nm", "--print-size", binary], text=True)
    found = re.findall(r"^\w+ (\w+) [tT] (_(?:ZN|R)\S+)$", listing, re.MULTILINE)
    return [Function(steps(symbol), int(size, 16), symbol in run) for size, symbol in found]


def cover(group: list[Function], depth: int) -> tuple[int, list[str]]:
    """The cheapest prefixes that match all of `group` that is run, and their cost. It shares `depth` steps."""
    if not any(function.is_run for function in group):
        return 0, []
    whole = BYTES_PER_PATTERN + sum(function.size for function in group), ["".join(group[0].steps[:depth])]
    if depth == len(group[0].steps):
        return whole
    parts = defaultdict(list)
    for function in group:
        parts[function.steps[depth]].append(function)
    covers = [cover(part, depth + 1) for part in parts.values()]
    split = sum(cost for cost, _ in covers), [prefix for _, prefixes in covers for prefix in prefixes]
    return min(whole, split, key=lambda choice: choice[0])


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    _, prefixes = cover(functions(sys.argv[1], functions_run(sys.argv[1])), 0)
    print("/* Written by benches/order_code.py. */\nSECTIONS { .text.start : { *(")
    print("\n".join(f".text*.{prefix}*" for prefix in sorted(prefixes)))
    print(") } } INSERT BEFORE .text;")


if __name__ == "__main__":
    main()
