"""What health checks cost a node, and how soon a failed probe takes its instance out of discovery."""

import asyncio
import statistics
import threading
import time

from jobs import Json, job
from rig import Cluster, Figure, Figures, Run, cpu_seconds, wait

CHECKS_PER_ALLOC = 20
CORE_PERCENT_MAX = 10


class Target:
    """An HTTP server that passes every probe, but for those of `/watched` while `is_failing` is set."""

    def __init__(self) -> None:
        self.is_failing = False
        self.failed_at: list[float] = []
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self.answer, "127.0.0.1", 0, backlog=4096))
        self.port = int(server.sockets[0].getsockname()[1])
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        request = await reader.read(4096)
        fails = self.is_failing and request.startswith(b"GET /watched ")
        if fails:
            self.failed_at.append(time.monotonic())
        writer.write(b"HTTP/1.0 %d -\r\nContent-Length: 0\r\n\r\n" % (500 if fails else 200))
        writer.close()


def checked_job(name: str, count: int, services: int, target: Target, interval_seconds: int) -> Json:
    check = {"Type": "http", "Path": f"/{name}", "Interval": interval_seconds * 10**9, "Timeout": 5 * 10**9}
    service = {"Name": name, "Provider": "nomad", "PortLabel": str(target.port), "Checks": [check]}
    # A deployment would write to the log while the checks' own writes are counted.
    return job(name, count=count, Services=[service] * services, Update={"MaxParallel": 0})


def await_instances(cluster: Cluster, name: str, count: int, interval: float) -> None:
    wait(f"{count} instances of {name}", lambda: len(cluster.api(f"/service/{name}")) == count, interval)


def last_log_index(cluster: Cluster) -> int:
    return int(cluster.api("/agent/self")["stats"]["raft"]["last_log_index"])


def removal_seconds(cluster: Cluster, target: Target) -> float:
    await_instances(cluster, "watched", 1, interval=0.05)
    target.failed_at = []
    target.is_failing = True
    wait("a failed probe", lambda: target.failed_at, 0.001)
    await_instances(cluster, "watched", 0, interval=0.001)
    target.is_failing = False
    return time.monotonic() - target.failed_at[0]


def checks(run: Run) -> Figures:
    allocs = run.size(100, quick=2)
    interval = run.size(10, quick=1)
    target = Target()
    with run.cluster() as cluster:
        cluster.start_single()
        cluster.api("/jobs", checked_job("load", allocs, CHECKS_PER_ALLOC, target, interval))
        await_instances(cluster, "load", allocs * CHECKS_PER_ALLOC, interval=0.5)

        index = last_log_index(cluster)
        cpu = cpu_seconds(cluster.leader_pid)
        time.sleep(interval)
        percent = 100 * (cpu_seconds(cluster.leader_pid) - cpu) / interval
        label = f"{allocs * CHECKS_PER_ALLOC:,} HTTP checks every {interval} s on one node"
        yield Figure(label, percent, "% of a core", limit=CORE_PERCENT_MAX)
        yield Figure("Raft log entries that they cause", last_log_index(cluster) - index)

        cluster.api("/jobs", checked_job("watched", 1, 1, target, 1))
        removal = statistics.median(removal_seconds(cluster, target) for _ in range(run.size(5, quick=1)))
        yield Figure("From a failed probe to leaving discovery", 1000 * removal, "ms")
        cluster.stop("load")
        cluster.stop("watched")
