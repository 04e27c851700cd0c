"""What an agent costs over time: idle, under steady work, and when asked for more than it can do."""

import collections
import http.client
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from jobs import BULK_COUNT, bulk_jobs, job
from rig import Figure, Figures, Run, cpu_seconds, memory_mib

JOBS_PER_SECOND = 20
SOAK_SAMPLES = 3


def disk_mib(dir: Path) -> float:
    blocks = 0
    for parent, dirs, files in os.walk(dir):
        for name in dirs + files:
            # Garbage collection goes on during the walk.
            with suppress(FileNotFoundError):
                blocks += Path(parent, name).lstat().st_blocks
    return blocks * 512 / 2**20


def idle(run: Run) -> Figures:
    duration = run.size(10, quick=1)
    with run.cluster() as cluster:
        cluster.start_single()
        time.sleep(1)
        before = cpu_seconds(cluster.leader_pid)
        time.sleep(duration)
        percent = 100 * (cpu_seconds(cluster.leader_pid) - before) / duration
        yield Figure("The CPU of an agent with nothing to do", percent, "% of a core")


def soak(run: Run) -> Figures:
    """Real batch jobs, each with a name of its own, are submitted, finish, and are collected a minute later."""
    total = JOBS_PER_SECOND * run.size(30 * 60, quick=3)
    thresholds = {f"{kind}_gc_threshold": "1m" for kind in ("job", "eval", "batch_eval")}
    with run.cluster() as cluster:
        cluster.start_single(server=thresholds | {"job_gc_interval": "15s"})
        began = time.monotonic()
        for number in range(1, total + 1):
            time.sleep(max(0, began + number / JOBS_PER_SECOND - time.monotonic()))
            cluster.api("/jobs", job(f"run-{number}", "batch", script="echo done"))
            if number % (total // SOAK_SAMPLES) == 0:
                after = f"after {number:,} batch jobs"
                yield Figure(f"Memory {after}", memory_mib(cluster.leader_pid), "MiB")
                yield Figure(f"Disk {after}", disk_mib(cluster.dir), "MiB")
                yield Figure(f"Open files {after}", len(os.listdir(f"/proc/{cluster.leader_pid}/fd")))


def flood(leader: str, name: str, writes: bool, until: float) -> list[int]:
    """Submits jobs, or lists every allocation, as fast as the leader answers. Returns the status of each answer."""
    connection = http.client.HTTPConnection(leader, 4646)
    statuses: list[int] = []
    while time.monotonic() < until:
        if writes:
            connection.request("PUT", "/v1/jobs", json.dumps(job(f"{name}-{len(statuses)}")))
        else:
            connection.request("GET", "/v1/allocations")
        response = connection.getresponse()
        while response.read(1 << 20):
            pass
        statuses.append(response.status)
    return statuses


def overload(run: Run) -> Figures:
    nodes = run.size(5000, quick=100)
    writers = run.size(30, quick=2)
    readers = 9 * writers
    duration = run.size(10, quick=2)
    with run.cluster() as cluster:
        cluster.start_servers(3)
        cluster.simulate(nodes)
        cluster.place(bulk_jobs(10 * nodes), BULK_COUNT)
        term = cluster.term()
        until = time.monotonic() + duration
        with ThreadPoolExecutor(writers + readers) as pool:
            writing = [pool.submit(flood, cluster.leader, f"extra-{number}", True, until) for number in range(writers)]
            reading = [pool.submit(flood, cluster.leader, "", False, until) for _ in range(readers)]
        writes = collections.Counter(status for client in writing for status in client.result())
        lists = collections.Counter(status for client in reading for status in client.result())
        peak_kib = int(Path(f"/proc/{cluster.leader_pid}/status").read_text().split("VmHWM:")[1].split()[0])

        yield Figure(f"Jobs accepted from {writers} clients in {duration} s", writes[200])
        yield Figure("Jobs refused", writes.total() - writes[200], limit=0)
        yield Figure(f"Lists of every allocation served to {readers} other clients", lists[200])
        yield Figure("Lists refused with a 429", lists[429])
        yield Figure("The leader's peak memory", peak_kib / 1024, "MiB")
        yield Figure("Nodes marked down", nodes - cluster.count_nodes("ready"), limit=0)
        yield Figure("Elections", cluster.term() - term, limit=0)
