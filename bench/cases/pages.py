"""What each web page costs on a small cluster and on a large one, with ten allocations for each node."""

import time
from typing import NamedTuple

from jobs import Json, job, large_job, with_task
from rig import Cluster, Figure, Figures, Run, fetch, wait

RATIO_MAX = 10
KILOBYTES_MAX = 500
ALLOCS_PER_JOB = 50


class Cost(NamedTuple):
    ms: float
    bytes: int


def serving(name: str) -> dict[str, Json]:
    return {"Services": [{"Name": name, "Provider": "nomad"}], "Update": {"MaxParallel": 0}}


def fill(cluster: Cluster, nodes: int) -> None:
    """Nine service allocations for each node, a system job, a job that fits nowhere, and a variable."""
    cluster.start_servers(1)
    cluster.simulate(nodes)
    names = [f"web-{number}" for number in range(nodes * 9 // ALLOCS_PER_JOB)]
    cluster.place([large_job(name, ALLOCS_PER_JOB, **serving(name)) for name in names], ALLOCS_PER_JOB)
    cluster.place([job("agent", "system", **serving("agent"))], nodes)
    stuck = large_job("stuck", 3, Constraints=[{"LTarget": "${meta.rack}", "Operand": "!=", "RTarget": "r1"}])
    cluster.api("/jobs", with_task(stuck, Resources={"MemoryMB": 64 << 10}))
    cluster.api("/var/bench", {"Items": {"key": "value"}})


def paths(cluster: Cluster) -> list[str]:
    alloc = cluster.api("/job/web-1/allocations")[0]
    pages = ["", "?by=meta.rack", "?by=meta.rack&in=r1", "/search?q=web-1", "/jobs", "/run", "/jobs/stuck"]
    pages += ["/jobs/stuck/why", "/jobs/agent", "/clients", f"/clients/{alloc['NodeID']}"]
    pages += [f"/jobs/web-1{tab}" for tab in ("", "/why", "/versions", "/definition", "/edit")]
    pages += [f"/allocations/{alloc['ID']}{tab}" for tab in ("", "/logs", "/fs", "/exec")]
    pages += ["/services", "/services/agent", "/servers", "/variables", "/variables/var/bench", "/tokens"]
    return ["/ui" + page for page in pages]


def replace_an_alloc(cluster: Cluster) -> None:
    def running() -> set[str]:
        return {alloc["ID"] for alloc in cluster.api("/job/web-0/allocations") if alloc["ClientStatus"] == "running"}

    stopped = running().pop()
    cluster.api(f"/allocation/{stopped}/stop", {})
    wait("its replacement", lambda: len(running() - {stopped}) == ALLOCS_PER_JOB)


def load(cluster: Cluster, path: str) -> Cost:
    began = time.monotonic()
    page = fetch(cluster.leader, path)
    return Cost(1000 * (time.monotonic() - began), len(page))


def measure(run: Run, nodes: int) -> tuple[Cost, list[Cost]]:
    """The first page after a pause, and then the median of each page."""
    with run.cluster() as cluster:
        fill(cluster, nodes)
        samples: dict[str, list[Cost]] = {path: [] for path in paths(cluster)}
        first = load(cluster, "/ui")
        for _ in range(run.size(21, quick=3)):
            # No page is made twice from one state.
            replace_an_alloc(cluster)
            for path, costs in samples.items():
                costs.append(load(cluster, path))
    return first, [sorted(costs)[len(costs) // 2] for costs in samples.values()]


def pages(run: Run) -> Figures:
    few = 50
    many = run.size(5000, quick=100)
    _, small = measure(run, few)
    first, large = measure(run, many)
    ratio = max(on_many.ms / on_few.ms for on_few, on_many in zip(small, large, strict=True))
    yield Figure(f"The slowest page, on {many:,} nodes", max(cost.ms for cost in large), "ms")
    yield Figure("The largest page", max(cost.bytes for cost in large) / 1000, "kB", limit=KILOBYTES_MAX)
    yield Figure(f"The most that a page is slower than on {few} nodes", ratio, "times", limit=RATIO_MAX)
    yield Figure("The first page after a pause", first.ms, "ms")
