#!/usr/bin/env python3
"""What the whole path costs: real agents with state on disk, driven through the HTTP API.

Usage: benches/cluster.py target/release/drover [CASE...]

Each run has a fresh cluster, on ports 4646 and 4647 of 127.0.9.1 and the next two addresses. The median is printed.
"""

import argparse
import http.client
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

KEY = "dGhlIGNsdXN0ZXIga2V5IG9mIGEgYmVuY2htYXJr"
PATIENCE_SECONDS = 300

Figures = dict[str, float]
Json = Any


def ask(ip: str, path: str, body: Json = None) -> Json:
    connection = http.client.HTTPConnection(ip, 4646, timeout=PATIENCE_SECONDS)
    connection.request("GET" if body is None else "PUT", "/v1" + path, None if body is None else json.dumps(body))
    answer = connection.getresponse()
    if answer.status != 200:
        raise ConnectionError(f"{path}: {answer.status} {answer.read().decode()}")
    return json.load(answer)


def wait(what: str, holds: Callable[[], object], pause: float = 0.005) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError):
            if holds():
                return
        time.sleep(pause)
    sys.exit(f"gave up waiting for {what}")


def job(name: str, kind: str = "service", count: int = 1, script: str = "exec sleep 600", **group: Json) -> Json:
    config = {"command": "/bin/sh", "args": ["-c", script]}
    task = {"Name": "t", "Driver": "raw_exec", "Config": config, "Resources": {"CPU": 10, "MemoryMB": 32}}
    groups = [{"Name": "g", "Count": count, "EphemeralDisk": {"SizeMB": 101}, "Tasks": [task], **group}]
    return {"Job": {"ID": name, "Type": kind, "TaskGroups": groups}}


def mebibytes(pid: int) -> float:
    """Its proportional set size."""
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0]) / 1024


class Cluster:
    def __init__(self, binary: str, folder: Path, nodes: int) -> None:
        self.binary, self.folder, self.nodes = binary, folder, nodes
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.leader = ""

    def start(self, servers: int, **settings: Json) -> None:
        ips = [f"127.0.9.{number + 1}" for number in range(servers)]
        server = {"enabled": True, "bootstrap_expect": servers, "encrypt": KEY, "retry_join": ips}
        common = {"log_level": "error", "acl": {"enabled": False}, "consul": {"enabled": False}, "server": server}
        for ip in ips:
            file = self.folder / f"{ip}.json"
            own = {"name": ip, "bind_addr": ip, "data_dir": str(self.folder / ip)}
            file.write_text(json.dumps(common | own | settings))
            self.processes[ip] = subprocess.Popen([self.binary, "agent", f"-config={file}"])
        first = self.processes[ips[0]]
        wait("a leader", lambda: first.poll() is not None or ask(ips[0], "/status/leader"))
        self.leader = ask(ips[0], "/status/leader").split(":")[0]

    def await_nodes(self, count: int, pause: float) -> None:
        wait("the nodes", lambda: len(ask(self.leader, "/nodes")) == count, pause)

    def await_running(self, counts: dict[str, int]) -> None:
        def running(entry: Json) -> int:
            return int(entry["JobSummary"]["Summary"]["g"]["Running"])

        last = list(counts)[-1]
        wait(last, lambda: ask(self.leader, f"/job/{last}/summary")["Summary"]["g"]["Running"] == counts[last])
        wait("every job", lambda: all(running(it) == counts.get(it["ID"], 0) for it in ask(self.leader, "/jobs")))

    def place(self, jobs: list[Json], copies: int, servers: int = 1) -> Figures:
        """From the first submission until simulated nodes have reported every copy running."""
        self.start(servers)
        token = ask(self.leader, "/acl/identity/client-introduction-token", {})["JWT"]
        command = [self.binary, "simulate", f"-servers={self.leader}", f"-nodes={self.nodes}", "-racks=50"]
        self.processes["nodes"] = subprocess.Popen(command, env={"DROVER_CLIENT_INTRO_TOKEN": token})
        self.await_nodes(self.nodes, 0.5)
        began = time.monotonic()
        with ThreadPoolExecutor(8) as submitters:
            list(submitters.map(lambda each: ask(self.leader, "/jobs", each), jobs))
        self.await_running({each["Job"]["ID"]: copies for each in jobs})
        return {"seconds": time.monotonic() - began, "leader's MiB": mebibytes(self.processes[self.leader].pid)}


@contextmanager
def fresh(binary: str, nodes: int) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(binary, Path(folder), nodes)
        try:
            yield cluster
        finally:
            for process in cluster.processes.values():
                process.kill()
                process.wait()


def bulk(cluster: Cluster, servers: int = 1) -> Figures:
    network = [{"DynamicPorts": [{"Label": "http"}]}]
    jobs = [job(f"bulk-{number}", count=1000, Networks=network) for number in range(cluster.nodes // 100)]
    return cluster.place(jobs, 1000, servers)


def replicated(cluster: Cluster) -> Figures:
    return bulk(cluster, servers=3)


def spread(cluster: Cluster) -> Figures:
    racks = [{"Attribute": "${meta.rack}", "Weight": 100}]
    return cluster.place([job(f"spread-{number}", count=500, Spreads=racks) for number in range(4)], 500)


def small(cluster: Cluster) -> Figures:
    return cluster.place([job(f"small-{number}") for number in range(1000)], 1)


def system(cluster: Cluster) -> Figures:
    return cluster.place([job("everywhere", "system")], cluster.nodes)


def start(cluster: Cluster) -> Figures:
    began = time.monotonic()
    client = {"enabled": True, "network_interface": "lo", "options": {"driver.allowlist": "raw_exec"}}
    cluster.start(1, client=client, plugin={"raw_exec": {"config": {"enabled": True}}})
    cluster.await_nodes(1, 0.005)
    figures = {"seconds to a ready node": time.monotonic() - began}
    figures["idle MiB"] = mebibytes(cluster.processes[cluster.leader].pid)

    def delay(name: str) -> float:
        stamp, sent = cluster.folder / name, time.time()
        ask(cluster.leader, "/jobs", job(name, "batch", script=f"date +%s.%N > {stamp}"))
        wait("the job's end", lambda: ask(cluster.leader, f"/job/{name}")["Status"] == "dead", 0.1)
        return float(stamp.read_text()) - sent

    figures["ms from submit to running"] = 1000 * statistics.median(delay(f"run-{number}") for number in range(15))
    return figures


def failover(cluster: Cluster) -> Figures:
    cluster.start(3)
    ask(cluster.leader, "/jobs", job("before", count=0))
    cluster.processes[cluster.leader].kill()
    began, survivor = time.monotonic(), next(ip for ip in cluster.processes if ip != cluster.leader)
    wait("a write", lambda: ask(survivor, "/jobs", job("after", count=0)))
    return {"seconds to the next write": time.monotonic() - began}


CASES: dict[str, Callable[[Cluster], Figures]] = {
    case.__name__: case for case in (bulk, replicated, spread, small, system, start, failover)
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
