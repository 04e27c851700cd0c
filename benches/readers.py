#!/usr/bin/env python3
"""How the CPU time of reading a file, and of a plan's diff, grows with ten times the input.

Usage: benches/readers.py BINARY. Exits 1 if anything grows more than twice as fast as its input.
"""

import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from rig import Cluster, Json, ask, fresh, job

GROWTH_MAX = 20
TASK = 'driver = "raw_exec"\nconfig { command = "a" }\n'


def lines(count: int, line: str) -> str:
    return "".join(line.replace("@", str(number)) + "\n" for number in range(count))


def hcl_job(body: str) -> str:
    return f'job "a" {{\ntask "t" {{\n{TASK}{body}}}\n}}\n'


def many_tasks(count: int) -> str:
    return 'job "a" {\n' + lines(count, f'task "t@" {{\n{TASK}env {{\n{lines(10, "A@ = 1")}}}\n}}') + "}\n"


def json_job(count: int) -> Json:
    made = job("a", count=0, script="x" * 4000)
    made["Job"]["TaskGroups"] = [made["Job"]["TaskGroups"][0] | {"Name": f"g{number}"} for number in range(count)]
    return made


def with_templates(count: int, data: str) -> Json:
    made = job("a", count=0)
    templates = [{"DestPath": f"local/{number}", "EmbeddedTmpl": data} for number in range(count)]
    task = made["Job"]["TaskGroups"][0]["Tasks"][0] | {"Templates": templates}
    made["Job"]["TaskGroups"][0]["Tasks"] = [task | {"Name": f"t{number}"} for number in range(8)]
    return made


# What is read, the command, the smaller size, and the file of a size.
FILES: list[tuple[str, str, int, Callable[[int], str]]] = [
    ("HCL, tasks", "job validate", 100, many_tasks),
    ("JSON on one line, groups", "job validate", 100, lambda n: json.dumps(json_job(n))),
    ("Heredoc lines", "job validate", 10_000, lambda n: hcl_job("env { A = <<T\n" + lines(n, "${A:-@}") + "T\n}\n")),
    ("Locals", "job validate", 5_000, lambda n: "locals {\n" + lines(n, "a@ = upper(@)") + "}\n" + hcl_job("")),
    ("Misspelt keys", "job validate", 5_000, lambda n: hcl_job(lines(n, "wrong@ = 1"))),
    ("fmt, tasks", "fmt -write=false", 100, many_tasks),
    ("Settings", "agent -config", 5_000, lambda n: "wrong = 1\n" + lines(n, "client { meta { a@ = 1 } }")),
    ("Unit lines", "fleet verify", 1_000, lambda n: "[Service]\n" + lines(n, "ExecStartPre=/a @") + "ExecStart=/a"),
]
# What differs, the smaller size, and the job of a size with a text in it.
EDITS: list[tuple[str, int, Callable[[int, str], Json]]] = [
    ("Plan, groups", 100, lambda n, text: {"Job": json_job(n)["Job"] | {"Meta": {"a": text}}}),
    ("Plan, every template edited", 50, with_templates),
]


def seconds(binary: str, command: str, path: Path, text: str) -> float:
    """The least CPU time of three runs."""
    path.write_text(text)
    times = []
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        ran = subprocess.run([binary, *command.split(), path], capture_output=True, text=True, check=False)
        if ran.returncode and "wrong" not in ran.stderr:
            sys.exit(f"{command} did not read the whole file: {ran.stderr[:500]}")
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        times.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    return min(times)


def plan_seconds(cluster: Cluster, old: Json, new: Json) -> float:
    def used() -> float:
        threads = Path(f"/proc/{cluster.processes[cluster.leader].pid}/task").iterdir()
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    ask(cluster.leader, "/jobs", old)
    times = []
    for _ in range(3):
        before = used()
        ask(cluster.leader, "/job/a/plan", new | {"Diff": True})
        times.append(used() - before)
    return sorted(times)[1]


def report(name: str, size: int, small: float, large: float) -> bool:
    print(f"{name:28} {size:6}: {small * 1e3:7.1f} ms   {size * 10:7}: {large * 1e3:7.1f} ms   x{large / small:.1f}")
    return large / small <= GROWTH_MAX


def main(binary: str, folder: Path) -> bool:
    passed = []
    for name, command, size, text in FILES:
        path = folder / ("a.service" if command == "fleet verify" else "a.hcl")
        passed.append(report(name, size, *(seconds(binary, command, path, text(n)) for n in (size, size * 10))))
    with fresh(binary, 0) as cluster:
        cluster.start(1)
        for name, size, made in EDITS:
            times = (plan_seconds(cluster, made(n, "old"), made(n, "new")) for n in (size, size * 10))
            passed.append(report(name, size, *times))
    return all(passed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(sys.argv[1], Path(scratch)) else 1)
