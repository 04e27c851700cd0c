#!/usr/bin/env python3
"""What a large cluster costs: filling it, asking about it, and coming back from faults.

Usage: benches/scale.py target/release/drover [--nodes 50000] [--each 10] [--connections 4]

One server is filled with `--each` allocations for every simulated node, and each step then runs on what the last left.
"""

import argparse
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count

from rig import Cluster, Json, ask, fetch, fresh, job, mebibytes, sized, wait

RACKS = 50
BLOCKED_JOBS = 10_000
OPEN_QUERIES = 1_000

Figure = tuple[str, float]
serial = count()


def seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def command(cluster: Cluster, *words: str) -> None:
    environment = {"DROVER_ADDR": f"http://{cluster.leader}:4646"}
    subprocess.run([cluster.binary, *words], env=environment, stdout=subprocess.DEVNULL, check=True)


def running(cluster: Cluster, name: str) -> int:
    return int(ask(cluster.leader, f"/job/{name}/summary")["Summary"]["g"]["Running"])


def fill(cluster: Cluster, each: int, connections: int) -> Iterator[Figure]:
    """The first rack's nodes are a process and a connection of their own, so that they are lost at once."""
    cluster.start(1, limits={"http_max_conns_per_client": 0})
    rack = cluster.nodes // RACKS
    cluster.simulate("rack", rack, 1)
    cluster.await_nodes(rack, 0.2)
    cluster.simulate("nodes", cluster.nodes - rack, connections)
    cluster.await_nodes(cluster.nodes, 1)
    yield "MiB with the nodes alone", cluster.leader_mebibytes()
    jobs = [sized(f"bulk-{number}", 1000) for number in range(cluster.nodes * each // 1000)]
    taken = cluster.run(jobs, 1000)
    yield "s to place", taken
    yield "µs for each allocation", taken * 1e3 / len(jobs)
    yield "MiB", cluster.leader_mebibytes()
    yield "KiB for each allocation", cluster.leader_mebibytes() * 1.024 / len(jobs)


def reads(cluster: Cluster) -> Iterator[Figure]:
    def milliseconds(work: Callable[[], object]) -> float:
        return 1000 * statistics.median(seconds(work) for _ in range(3))

    node = ask(cluster.leader, "/job/bulk-0/allocations")[0]["NodeID"]
    yield "ms for the first why", 1000 * seconds(lambda: command(cluster, "why", "bulk-1"))
    yield "ms for why", milliseconds(lambda: command(cluster, "why", "bulk-0"))
    yield "ms for a plan", milliseconds(partial(ask, cluster.leader, "/job/new/plan", sized("new", 10)))
    yield "ms for node status of one", milliseconds(lambda: command(cluster, "node", "status", node))
    yield "ms for node status of all", milliseconds(lambda: command(cluster, "node", "status"))
    for name in ("jobs", "nodes", "allocations", "evaluations"):
        yield f"ms for a page of {name}", milliseconds(partial(ask, cluster.leader, f"/{name}?per_page=100"))


def small_job(cluster: Cluster) -> float:
    """Milliseconds from submitting a job of one until its node has reported it running."""

    def once() -> None:
        name = f"small-{next(serial)}"
        ask(cluster.leader, "/jobs", sized(name, 1))
        wait(name, lambda: running(cluster, name), 0)

    return 1000 * statistics.median(seconds(once) for _ in range(41))


def latency(cluster: Cluster) -> Iterator[Figure]:
    yield "ms for a small job", small_job(cluster)
    nodes = [each["NodeID"] for each in ask(cluster.leader, "/job/bulk-0/allocations")]
    with ExitStack() as queries:
        for number in range(OPEN_QUERIES):
            query = queries.enter_context(socket.create_connection((cluster.leader, 4646)))
            subject = f"job/bulk-{number % 10}/summary" if number % 2 else f"node/{nodes[number // 2]}/allocations"
            path = f"/v1/{subject}?index={1 << 40}&wait=10m"
            query.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        yield f"ms with {OPEN_QUERIES:,} blocking queries", small_job(cluster)

    def blocked(number: int) -> Json:
        return job(f"blocked-{number}", Constraints=[{"LTarget": "${meta.rack}", "RTarget": f"none-{number % 100}"}])

    cluster.submit([blocked(number) for number in range(BLOCKED_JOBS)])
    wait("the last to block", lambda: len(ask(cluster.leader, f"/job/blocked-{BLOCKED_JOBS - 1}/evaluations")) > 1)
    yield f"ms with {BLOCKED_JOBS:,} blocked jobs", small_job(cluster)


def snapshot(cluster: Cluster) -> Iterator[Figure]:
    began = time.monotonic()
    saved = fetch(cluster.leader, "/operator/snapshot")
    yield "s to save a snapshot", time.monotonic() - began
    yield "MiB of snapshot", (cluster.folder / "saved").write_bytes(saved) / 2**20


def restart(cluster: Cluster) -> Iterator[Figure]:
    """Every node has its work again once a new system job runs on all of them."""
    cluster.processes[cluster.leader].kill()
    cluster.processes[cluster.leader].wait()
    began = time.monotonic()
    cluster.launch(cluster.leader)
    wait("a write", lambda: ask(cluster.leader, "/jobs", job("everywhere", "system")))
    written = time.monotonic()
    yield "s from a restart to a write", written - began
    wait("every node", lambda: running(cluster, "everywhere") == cluster.nodes, 0.02)
    yield "s more until every node is back", time.monotonic() - written
    yield "nodes marked down meanwhile", len(down(cluster))
    yield "MiB after the restart", cluster.leader_mebibytes()


def down(cluster: Cluster) -> list[Json]:
    return [node for node in ask(cluster.leader, "/nodes") if node["Status"] == "down"]


def lose_rack(cluster: Cluster) -> Iterator[Figure]:
    """The clock starts when the nodes' heartbeats have run out, 20 seconds by default."""

    def summaries() -> list[Json]:
        return [each["JobSummary"]["Summary"]["g"] for each in ask(cluster.leader, "/jobs?prefix=bulk-")]

    cluster.processes["rack"].kill()
    wait("a lost node", lambda: running(cluster, "everywhere") < cluster.nodes, 0.01)
    taken = seconds(lambda: wait("the replacements", lambda: all(it["Running"] == 1000 for it in summaries()), 0.02))
    yield "allocations lost with a rack", sum(it["Lost"] for it in summaries())
    yield "s to replace them", taken


def catch_up(cluster: Cluster) -> Iterator[Figure]:
    def voters() -> int:
        return sum(server["Voter"] for server in ask(cluster.leader, "/operator/raft/configuration")["Servers"])

    began = time.monotonic()
    cluster.add_server("127.0.9.2", [cluster.leader], 0)
    wait("a second voter", lambda: voters() == 2, 0.02)
    yield "s until a new server votes", time.monotonic() - began
    yield "MiB of the new server", mebibytes(cluster.processes["127.0.9.2"].pid)


def restore(cluster: Cluster) -> Iterator[Figure]:
    """As a user does it, onto both servers."""
    term, words = cluster.term(), ("operator", "snapshot", "restore", "-yes", str(cluster.folder / "saved"))
    yield "s to restore the snapshot", seconds(lambda: command(cluster, *words))
    yield "elections meanwhile", cluster.term() - term


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--nodes", type=int, default=50_000)
    parser.add_argument("--each", type=int, default=10, help="allocations for each node")
    parser.add_argument("--connections", type=int, default=4)
    args = parser.parse_args()
    with fresh(args.binary, args.nodes) as cluster:
        later = (step(cluster) for step in (reads, latency, snapshot, restart, lose_rack, catch_up, restore))
        for step in (fill(cluster, args.each, args.connections), *later):
            for name, value in step:
                print(f"{name:40}{value:12.3f}", flush=True)


if __name__ == "__main__":
    main()
