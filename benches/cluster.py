#!/usr/bin/env python3
"""What the whole path costs: real agents with state on disk, driven through the HTTP API.

Usage: benches/cluster.py target/release/drover [CASE...]

Each run has a fresh cluster, on ports 4646 and 4647 of 127.0.9.1 and the next two addresses. The median is printed.
"""

import argparse
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from rig import Cluster, Json, ask, fresh, job, mebibytes, sized, wait

Figures = dict[str, float]


def place(cluster: Cluster, jobs: list[Json], copies: int, servers: int = 1) -> Figures:
    cluster.start(servers)
    cluster.simulate("nodes", cluster.nodes)
    cluster.await_nodes(cluster.nodes, 0.5)
    return {"seconds": cluster.run(jobs, copies), "leader's MiB": cluster.leader_mebibytes()}


def bulk(cluster: Cluster, servers: int = 1) -> Figures:
    return place(cluster, [sized(f"bulk-{number}", 1000) for number in range(cluster.nodes // 100)], 1000, servers)


def replicated(cluster: Cluster) -> Figures:
    return bulk(cluster, servers=3)


def spread(cluster: Cluster) -> Figures:
    racks = [{"Attribute": "${meta.rack}", "Weight": 100}]
    return place(cluster, [job(f"spread-{number}", count=500, Spreads=racks) for number in range(4)], 500)


def small(cluster: Cluster) -> Figures:
    return place(cluster, [job(f"small-{number}") for number in range(1000)], 1)


def system(cluster: Cluster) -> Figures:
    return place(cluster, [job("everywhere", "system")], cluster.nodes)


def start(cluster: Cluster) -> Figures:
    began = time.monotonic()
    cluster.start_alone()
    figures = {"seconds to a ready node": time.monotonic() - began}
    figures["idle MiB"] = cluster.leader_mebibytes()

    def delay(name: str) -> float:
        stamp, sent = cluster.folder / name, time.time()
        ask(cluster.leader, "/jobs", job(name, "batch", script=f"date +%s.%N > {stamp}"))
        wait("the job's end", lambda: ask(cluster.leader, f"/job/{name}")["Status"] == "dead", 0.1)
        return float(stamp.read_text()) - sent

    figures["ms from submit to running"] = 1000 * statistics.median(delay(f"run-{number}") for number in range(15))
    return figures


def dense(cluster: Cluster) -> Figures:
    """A hundred real tasks on one node, and all that is kept in memory for them: the agent, its keeper and the reaper."""
    cluster.start_alone()
    figures = {"seconds": cluster.run([job("dense", count=100)], 100), "MiB besides the tasks": 0}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if str(cluster.folder) in (process / "cmdline").read_text():
                figures["MiB besides the tasks"] += mebibytes(int(process.name))
    ask(cluster.leader, "/jobs", job("dense", count=0))
    wait("the tasks' end", lambda: ask(cluster.leader, "/job/dense/summary")["Summary"]["g"]["Running"] == 0)
    return figures


def failover(cluster: Cluster) -> Figures:
    cluster.start(3)
    ask(cluster.leader, "/jobs", job("before", count=0))
    cluster.processes[cluster.leader].kill()
    began, survivor = time.monotonic(), next(ip for ip in cluster.processes if ip != cluster.leader)
    wait("a write", lambda: ask(survivor, "/jobs", job("after", count=0)))
    return {"seconds to the next write": time.monotonic() - began}


def floor(cluster: Cluster) -> Figures:
    """What any orchestrator must pay here, and what the submitters of `small` take by themselves."""

    def append() -> float:
        with (cluster.folder / "log").open("ab", buffering=0) as log:
            began = time.monotonic()
            log.write(bytes(4096))
            os.fdatasync(log.fileno())
            return time.monotonic() - began

    def spawn() -> float:
        began = time.time()
        return float(subprocess.check_output(["/bin/sh", "-c", "date +%s.%N"])) - began

    figures = {
        "ms for an fsync": 1000 * statistics.median(append() for _ in range(101)),
        "ms to start the task": 1000 * statistics.median(spawn() for _ in range(101)),
    }
    cluster.start(1)
    began = time.monotonic()
    with ThreadPoolExecutor(8) as askers:
        list(askers.map(lambda _: ask(cluster.leader, "/status/leader"), range(1000)))
    return figures | {"seconds for 1,000 requests": time.monotonic() - began}


CASES: dict[str, Callable[[Cluster], Figures]] = {
    case.__name__: case for case in (bulk, replicated, spread, small, system, start, dense, failover, floor)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_intermixed_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    for name in args.cases or CASES:
        runs = []
        for _ in range(args.runs):
            with fresh(args.binary, args.nodes) as cluster:
                runs.append(CASES[name](cluster))
        for figure in runs[0]:
            print(f"{name:12}{figure:28}{statistics.median(run[figure] for run in runs):10.3f}", flush=True)


if __name__ == "__main__":
    main()
