"""What a large cluster costs: filling one server, reading from it, and recovering from faults.

Each step runs on what the last one left.
"""

import itertools
import socket
import time
from contextlib import ExitStack
from functools import partial

from jobs import BULK_COUNT, RACKS, Json, bulk_jobs, job, large_job
from rig import Cluster, Figure, Figures, Run, fetch, median_ms, memory_mib, seconds, wait

serial = itertools.count()


def fill(cluster: Cluster, nodes: int, allocs: int) -> Figures:
    cluster.start_servers(1)
    # These nodes are a process of their own, so that they can all be lost at once.
    cluster.simulate(nodes // RACKS, connections=1, name="rack")
    cluster.simulate(nodes - nodes // RACKS)
    yield Figure("Nodes", nodes)
    yield Figure("Allocations", allocs)
    yield Figure("The leader's memory with the nodes alone", memory_mib(cluster.leader_pid), "MiB")
    yield Figure("Placing the allocations", cluster.place(bulk_jobs(allocs), BULK_COUNT), "s")
    yield Figure("The leader's memory with them", memory_mib(cluster.leader_pid), "MiB")


def reads(cluster: Cluster) -> Figures:
    node = cluster.api("/job/bulk-0/allocations")[0]["NodeID"]
    yield Figure("The first `why`", median_ms(partial(cluster.cli, "why", "bulk-1"), 1), "ms")
    for label, read in {
        "A later `why`": partial(cluster.cli, "why", "bulk-0"),
        "A plan for a job of ten": partial(cluster.api, "/job/new/plan", large_job("new", 10)),
        "`node status` of one node": partial(cluster.cli, "node", "status", node),
        "`node status` of all": partial(cluster.cli, "node", "status"),
        "A page of 100 allocations": partial(cluster.api, "/allocations?per_page=100"),
        "A page of 100 nodes": partial(cluster.api, "/nodes?per_page=100"),
    }.items():
        yield Figure(label, median_ms(read, 3), "ms")


def run_small_job(cluster: Cluster) -> None:
    name = f"small-{next(serial)}"
    cluster.api("/jobs", large_job(name, 1))
    wait(name, lambda: cluster.count_allocs(name), 0)


def latency(cluster: Cluster, queries: int, blocked: int) -> Figures:
    small_job_ms = partial(median_ms, partial(run_small_job, cluster), 41)
    yield Figure("A job of one allocation, until it runs", small_job_ms(), "ms")

    nodes = [alloc["NodeID"] for alloc in cluster.api("/job/bulk-0/allocations")]
    with ExitStack() as connections:
        for number in range(queries):
            subject = f"job/bulk-{number % 10}/summary" if number % 2 else f"node/{nodes[number // 2]}/allocations"
            connection = connections.enter_context(socket.create_connection((cluster.leader, 4646)))
            connection.sendall(f"GET /v1/{subject}?index={1 << 40} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        yield Figure(f"The same, with {queries:,} blocking queries open", small_job_ms(), "ms")

    def unplaceable(number: int) -> Json:
        return job(f"blocked-{number}", Constraints=[{"LTarget": "${meta.rack}", "RTarget": f"none-{number % 100}"}])

    cluster.submit([unplaceable(number) for number in range(blocked)])
    wait("the last job to block", lambda: len(cluster.api(f"/job/blocked-{blocked - 1}/evaluations")) > 1)
    yield Figure(f"The same, with {blocked:,} jobs blocked", small_job_ms(), "ms")


def save_snapshot(cluster: Cluster) -> Figures:
    began = time.monotonic()
    snapshot = fetch(cluster.leader, "/v1/operator/snapshot")
    yield Figure("Saving a snapshot", time.monotonic() - began, "s")
    yield Figure("Its size", (cluster.dir / "snapshot").write_bytes(snapshot) / 2**20, "MiB")


def restart(cluster: Cluster) -> Figures:
    cluster.kill(cluster.leader)
    began = time.monotonic()
    cluster.launch(cluster.leader)
    wait("a write", lambda: cluster.api("/jobs", job("everywhere", "system")))
    yield Figure("From `kill -9` of the server to the next write", time.monotonic() - began, "s")
    taken = seconds(lambda: wait("every node", lambda: cluster.count_allocs("everywhere") == cluster.nodes, 0.02))
    yield Figure("Then until every node is back and runs a new system job", taken, "s")
    yield Figure("Nodes marked down meanwhile", cluster.count_nodes("down"), limit=0)


def lose_rack(cluster: Cluster) -> Figures:
    def summaries() -> list[Json]:
        return [job["JobSummary"]["Summary"]["g"] for job in cluster.api("/jobs?prefix=bulk-")]

    def is_replaced() -> bool:
        return all(summary["Running"] == BULK_COUNT for summary in summaries())

    cluster.kill("rack")
    # The clock starts when the nodes' heartbeats have run out.
    wait("a lost node", lambda: cluster.count_allocs("everywhere") < cluster.nodes, 0.01)
    taken = seconds(lambda: wait("the replacements", is_replaced, 0.02))
    yield Figure(f"Allocations lost with one node in {RACKS}", sum(summary["Lost"] for summary in summaries()))
    yield Figure("Replacing them, once the nodes are down", taken, "s")


def add_server(cluster: Cluster) -> Figures:
    began = time.monotonic()
    cluster.add_server("127.0.9.2", [cluster.leader], 0)
    cluster.await_voters(2)
    yield Figure("Until a new server has caught up and votes", time.monotonic() - began, "s")


def restore_snapshot(cluster: Cluster) -> Figures:
    term = cluster.term()
    taken = seconds(partial(cluster.cli, "operator", "snapshot", "restore", "-yes", "snapshot"))
    yield Figure("Restoring the snapshot onto both servers", taken, "s")
    yield Figure("Elections meanwhile", cluster.term() - term, limit=0)


def scale(run: Run, nodes: int, allocs_per_node: int) -> Figures:
    nodes = run.size(nodes, quick=1000)
    with run.cluster() as cluster:
        yield from fill(cluster, nodes, nodes * allocs_per_node)
        yield from reads(cluster)
        yield from latency(cluster, queries=run.size(1000, quick=20), blocked=run.size(10_000, quick=100))
        for step in (save_snapshot, restart, lose_rack, add_server, restore_snapshot):
            yield from step(cluster)
