#!/usr/bin/env python3
"""What an agent costs over time: idle, under steady work, and under more than it can do.

Usage: benches/soak.py target/release/drover [idle] [steady] [overload] [--minutes 30]
"""

import argparse
import collections
import http.client
import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import Cluster, ask, fresh, job, mebibytes, sized

IDLE_SECONDS = 60
JOBS_PER_SECOND = 20
SAMPLES = 10
OVERLOAD_SECONDS = 40
OVERLOAD_CLIENTS = 300


def processor_seconds(pid: int) -> float:
    return (
        sum(int((thread / "schedstat").read_text().split()[0]) for thread in Path(f"/proc/{pid}/task").iterdir()) / 1e9
    )


def disk_mebibytes(folder: Path) -> float:
    """Folders come and go while they are counted."""
    total = 0
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            try:
                total += os.lstat(Path(parent, name)).st_blocks * 512
            except FileNotFoundError:
                continue
    return total / 2**20


def idle(cluster: Cluster, _minutes: float) -> None:
    """A server that is a node too, with nothing to run."""
    cluster.start_alone()
    pid = cluster.processes[cluster.leader].pid
    # Threads that were made for the start end within ten seconds, and take their figures with them.
    time.sleep(15)
    before = processor_seconds(pid)
    time.sleep(IDLE_SECONDS)
    print(f"idle: {100 * (processor_seconds(pid) - before) / IDLE_SECONDS:.3f}% of a core")


def steady(cluster: Cluster, minutes: float) -> None:
    """Real batch jobs, each with a name of its own, are submitted, finish and are collected a minute later."""
    kept = {f"{kind}_gc_threshold": "1m" for kind in ("job", "eval", "batch_eval")}
    cluster.start_alone(server=kept | {"job_gc_interval": "15s"})
    pid, total = cluster.processes[cluster.leader].pid, int(minutes * 60 * JOBS_PER_SECOND)
    print(f"{'minute':>8}{'submitted':>11}{'jobs kept':>11}{'MiB':>8}{'disk MiB':>10}{'open files':>12}")
    began = time.monotonic()
    for number in range(1, total + 1):
        time.sleep(max(0, began + number / JOBS_PER_SECOND - time.monotonic()))
        ask(cluster.leader, "/jobs", job(f"run-{number}", "batch", script="echo done"))
        if number % (total // SAMPLES) == 0:
            print(
                f"{(time.monotonic() - began) / 60:8.1f}{number:11}{len(ask(cluster.leader, '/jobs')):11}"
                f"{mebibytes(pid):8.1f}{disk_mebibytes(cluster.folder):10.1f}{len(os.listdir(f'/proc/{pid}/fd')):12}",
                flush=True,
            )


def overload(cluster: Cluster, _minutes: float) -> None:
    """Hundreds of clients list every allocation, or submit jobs, as fast as three servers will answer."""
    cluster.start(3, limits={"http_max_conns_per_client": 0})
    cluster.simulate("nodes", cluster.nodes)
    cluster.await_nodes(cluster.nodes, 0.5)
    cluster.run([sized(f"bulk-{number}", 1000) for number in range(cluster.nodes // 100)], 1000)
    first_term, end = cluster.term(), time.monotonic() + OVERLOAD_SECONDS

    def client(number: int) -> list[str]:
        connection, answers = http.client.HTTPConnection(cluster.leader, 4646), list[str]()
        kind = "write" if number % 10 == 0 else "list"
        while time.monotonic() < end:
            if kind == "write":
                connection.request("PUT", "/v1/jobs", json.dumps(job(f"extra-{number}-{len(answers)}")))
            else:
                connection.request("GET", "/v1/allocations")
            answer = connection.getresponse()
            while answer.read(1 << 20):
                pass
            answers.append(f"{kind} {answer.status}")
        return answers

    with ThreadPoolExecutor(OVERLOAD_CLIENTS) as clients:
        answers = collections.Counter(it for each in clients.map(client, range(OVERLOAD_CLIENTS)) for it in each)
    status = Path(f"/proc/{cluster.processes[cluster.leader].pid}/status").read_text()
    print("overload:", ", ".join(f"{count} of {answer}" for answer, count in sorted(answers.items())))
    print(f"  the leader's memory at its most: {int(status.split('VmHWM:')[1].split()[0]) / 1024:.0f} MiB")
    print(f"  nodes down: {sum(node['Status'] != 'ready' for node in ask(cluster.leader, '/nodes'))}")
    print(f"  elections: {cluster.term() - first_term}")


CASES: dict[str, Callable[[Cluster, float], None]] = {case.__name__: case for case in (idle, steady, overload)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--minutes", type=float, default=30)
    args = parser.parse_intermixed_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    for name in args.cases or CASES:
        with fresh(args.binary, 5000) as cluster:
            CASES[name](cluster, args.minutes)


if __name__ == "__main__":
    main()
