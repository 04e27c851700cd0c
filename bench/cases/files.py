"""How the CPU time of reading a file, and of a plan's diff, grows with ten times the input."""

import json
import resource
import statistics
import subprocess
from collections.abc import Callable

from jobs import Json, job, with_task
from rig import Cluster, Figure, Figures, Run, cpu_seconds

GROWTH_MAX = 20
TASK = 'driver = "raw_exec"\nconfig { command = "a" }\n'


def lines(count: int, line: str) -> str:
    """`@` stands for the number of the line."""
    return "".join(line.replace("@", str(number)) + "\n" for number in range(count))


def hcl_job(task: str) -> str:
    return f'job "a" {{\ntask "t" {{\n{TASK}{task}}}\n}}\n'


def many_tasks(count: int) -> str:
    return 'job "a" {\n' + lines(count, f'task "t@" {{\n{TASK}env {{\n{lines(10, "A@ = 1")}}}\n}}') + "}\n"


def many_groups(count: int, meta: str = "") -> Json:
    spec = job("a", count=0, script="x" * 4000)["Job"]
    groups = [spec["TaskGroups"][0] | {"Name": f"g{number}"} for number in range(count)]
    return {"Job": spec | {"TaskGroups": groups, "Meta": {"a": meta}}}


def many_templates(count: int, text: str) -> Json:
    templates = [{"DestPath": f"local/{number}", "EmbeddedTmpl": text} for number in range(count)]
    spec = with_task(job("a", count=0), Templates=templates)
    group = spec["Job"]["TaskGroups"][0]
    group["Tasks"] = [group["Tasks"][0] | {"Name": f"t{number}"} for number in range(8)]
    return spec


# What the file has many of, the command that reads it, the smaller size, and the file of a given size.
FILES: list[tuple[str, str, int, Callable[[int], str]]] = [
    ("tasks", "job validate", 100, many_tasks),
    ("groups in JSON", "job validate", 100, lambda n: json.dumps(many_groups(n))),
    ("heredoc lines", "job validate", 10_000, lambda n: hcl_job("env { A = <<T\n" + lines(n, "${A:-@}") + "T\n}\n")),
    ("locals", "job validate", 5_000, lambda n: "locals {\n" + lines(n, "a@ = upper(@)") + "}\n" + hcl_job("")),
    ("misspelt keys", "job validate", 5_000, lambda n: hcl_job(lines(n, "wrong@ = 1"))),
    ("tasks", "fmt -write=false", 100, many_tasks),
    # The wrong key makes the agent exit once it has read the file.
    ("blocks", "agent -config", 5_000, lambda n: "wrong = 1\n" + lines(n, "client { meta { a@ = 1 } }")),
    ("unit lines", "fleet verify", 1_000, lambda n: "[Service]\n" + lines(n, "ExecStartPre=/a @") + "ExecStart=/a"),
]
# What the job has many of, the smaller size, and the job of a given size with a text that the plan changes.
EDITS: list[tuple[str, int, Callable[[int, str], Json]]] = [
    ("groups", 100, many_groups),
    ("edited templates in each of 8 tasks", 50, many_templates),
]


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def read_seconds(run: Run, command: str, text: str) -> float:
    path = run.dir / ("a.service" if command == "fleet verify" else "a.hcl")
    path.write_text(text)

    def sample() -> float:
        before = children_cpu_seconds()
        result = subprocess.run([run.binary, *command.split(), path], capture_output=True, text=True, check=False)
        if result.returncode and "wrong" not in result.stderr:
            raise RuntimeError(f"{command} did not read the whole file: {result.stderr[:500]}")
        return children_cpu_seconds() - before

    return statistics.median(sample() for _ in range(3))


def plan_seconds(cluster: Cluster, old: Json, new: Json) -> float:
    def sample() -> float:
        before = cpu_seconds(cluster.leader_pid)
        cluster.api("/job/a/plan", new | {"Diff": True})
        return cpu_seconds(cluster.leader_pid) - before

    cluster.api("/jobs", old)
    return statistics.median(sample() for _ in range(3))


def files(run: Run) -> Figures:
    def sizes(usual: int) -> tuple[int, int]:
        size = run.size(usual, quick=usual // 50)
        return size, 10 * size

    for subject, command, size, text in FILES:
        few, many = sizes(size)
        growth = read_seconds(run, command, text(many)) / read_seconds(run, command, text(few))
        yield Figure(f"`{command}`, from {few:,} to {many:,} {subject}", growth, "times", limit=GROWTH_MAX)
    with run.cluster() as cluster:
        cluster.start_servers(1)
        for subject, size, spec in EDITS:
            few, many = sizes(size)
            small, large = (plan_seconds(cluster, spec(count, "old"), spec(count, "new")) for count in (few, many))
            yield Figure(f"A plan, from {few:,} to {many:,} {subject}", large / small, "times", limit=GROWTH_MAX)
