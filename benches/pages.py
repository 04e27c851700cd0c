#!/usr/bin/env python3
"""What each web page costs on a small cluster and on a large one, with ten allocations for each node.

Usage: benches/pages.py target/release/drover [--small 50] [--large 5000]

An allocation is stopped and replaced before each round of requests, so no page is made twice from one state. The median
is printed. It fails if a page is over 500 kB, or takes more than 10 times as long on the large cluster.
"""

import argparse
import http.client
import statistics
import sys
import time
from functools import partial
from typing import NamedTuple

from rig import Cluster, Json, ask, fresh, job, sized, wait

RATIO_MAX = 10
BYTES_MAX = 500_000
COPIES = 50
FIRST = "(first after idle)"


class Cost(NamedTuple):
    milliseconds: float
    size: int


def with_service(made: Json) -> Json:
    made["Job"]["TaskGroups"][0]["Services"] = [{"Name": made["Job"]["ID"], "Provider": "nomad"}]
    made["Job"]["TaskGroups"][0]["Update"] = {"MaxParallel": 0}
    return made


def fill(cluster: Cluster) -> None:
    """Nine copies of services for each node, a system job, and a job that fits nowhere."""
    cluster.start(1)
    cluster.simulate("nodes", cluster.nodes)
    cluster.await_nodes(cluster.nodes, 0.5)
    counts = {f"web-{number}": COPIES for number in range(cluster.nodes * 9 // COPIES)}
    cluster.submit([with_service(sized(name, count)) for name, count in counts.items()])
    stuck = sized("stuck", 3)
    stuck["Job"]["Constraints"] = [{"LTarget": "${meta.rack}", "Operand": "!=", "RTarget": "r1"}]
    stuck["Job"]["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = 64 << 10
    cluster.submit([stuck, with_service(job("agent", "system"))])
    cluster.await_running(counts | {"agent": cluster.nodes})
    ask(cluster.leader, "/var/bench", {"Items": {"key": "value"}})


def running(cluster: Cluster) -> list[Json]:
    return [it for it in ask(cluster.leader, "/job/web-0/allocations") if it["ClientStatus"] == "running"]


def pages(cluster: Cluster) -> dict[str, str]:
    alloc = ask(cluster.leader, "/job/web-1/allocations")[0]
    paths = ["", "?by=meta.rack", "?by=meta.rack&in=r1", "/search?q=web-1", "/jobs", "/run", "/jobs/stuck"]
    paths += ["/jobs/stuck/why", "/jobs/agent", "/clients", "/clients/NODE", "/services", "/services/agent"]
    paths += [f"/jobs/web-1{tab}" for tab in ("", "/why", "/versions", "/definition", "/edit")]
    paths += [f"/allocations/ALLOC{tab}" for tab in ("", "/logs", "/fs", "/exec")]
    paths += ["/servers", "/variables", "/variables/var/bench", "/tokens"]
    return {f"/ui{it}": "/ui" + it.replace("NODE", alloc["NodeID"]).replace("ALLOC", alloc["ID"]) for it in paths}


def fetch(ip: str, path: str) -> Cost:
    connection = http.client.HTTPConnection(ip, 4646)
    connection.connect()
    began = time.perf_counter()
    connection.request("GET", path)
    answer = connection.getresponse()
    size = len(answer.read())
    if answer.status != 200:
        sys.exit(f"{path}: {answer.status}")
    return Cost(1000 * (time.perf_counter() - began), size)


def measure(binary: str, nodes: int, rounds: int) -> dict[str, Cost]:
    with fresh(binary, nodes) as cluster:
        fill(cluster)
        paths = pages(cluster)
        costs: dict[str, list[Cost]] = {name: [] for name in paths}
        costs[FIRST] = [fetch(cluster.leader, "/ui")]
        for _ in range(rounds):
            stopped = running(cluster)[0]["ID"]
            ask(cluster.leader, f"/allocation/{stopped}/stop", {})
            wait("its replacement", partial(is_replaced, cluster, stopped))
            for name, path in paths.items():
                costs[name].append(fetch(cluster.leader, path))
    return {
        name: Cost(statistics.median(it.milliseconds for it in all_), max(it.size for it in all_))
        for name, all_ in costs.items()
    }


def is_replaced(cluster: Cluster, stopped: str) -> bool:
    return sum(it["ID"] != stopped for it in running(cluster)) == COPIES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--small", type=int, default=50)
    parser.add_argument("--large", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    small, large = (measure(args.binary, nodes, args.rounds) for nodes in (args.small, args.large))
    print(f"{'page':32}{f'ms at {args.small}':>12}{f'ms at {args.large}':>12}{'ratio':>8}{'kB':>8}")
    misses = []
    for name, (milliseconds, size) in large.items():
        ratio = milliseconds / small[name].milliseconds
        print(f"{name:32}{small[name].milliseconds:12.2f}{milliseconds:12.2f}{ratio:8.1f}{size / 1000:8.1f}")
        if size > BYTES_MAX or (ratio > RATIO_MAX and name != FIRST):
            misses.append(name)
    if misses:
        sys.exit(f"too slow or too large: {', '.join(misses)}")


if __name__ == "__main__":
    main()
