"""Real agents and real tasks: starting, running many, and failing over."""

import os
import statistics
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from jobs import job, with_task
from rig import (
    WORK_TIMEOUT_SECONDS,
    Cluster,
    Figure,
    Figures,
    Run,
    api,
    concurrently,
    fetch,
    median_ms,
    memory_mib,
    seconds,
    wait,
)

PRINT_TIME = "date +%s.%N"
# Long enough for an agent to finish what it does in the background after a start or a burst of work.
SETTLE_SECONDS = 2


def output(cluster: Cluster, name: str) -> str:
    """Waits for a batch job to succeed, and returns what it printed."""
    # Polling at once would compete for a core with the start that is being timed.
    time.sleep(0.1)
    wait(f"the end of {name}", lambda: cluster.count_allocs(name, "Complete"), 0.1)
    alloc = cluster.api(f"/job/{name}/allocations")[0]["ID"]
    path = f"/v1/client/fs/logs/{alloc}?task=t&type=stdout&plain=true"
    return wait(f"the output of {name}", lambda: fetch(cluster.leader, path)).decode()


def start_latency_ms(cluster: Cluster, driver: str, samples: int) -> float:
    """The median time from submitting a job until its program reads the clock."""

    def sample(name: str) -> float:
        batch = with_task(job(name, "batch", script=PRINT_TIME), Driver=driver)
        submitted = time.time()
        cluster.api("/jobs", batch)
        return float(output(cluster, name)) - submitted

    return 1000 * statistics.median(sample(f"run-{number}") for number in range(samples))


def overhead_mib() -> float:
    """The memory of every process in the run's PID namespace, apart from the benchmark itself and `sleep` tasks."""
    total = 0.0
    for pid in {int(entry.name) for entry in Path("/proc").glob("[0-9]*")} - {os.getppid(), os.getpid()}:
        # A process may exit while it is being read.
        with suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text() != "sleep\n":
                total += memory_mib(pid)
    return total


def start(run: Run) -> Figures:
    with run.cluster() as cluster:
        yield Figure("From starting an agent to a ready node", 1000 * seconds(cluster.start_single), "ms")
        time.sleep(SETTLE_SECONDS)
        yield Figure("That agent's memory, idle", overhead_mib(), "MiB")
        latency = start_latency_ms(cluster, "raw_exec", run.size(15, quick=3))
        yield Figure("From submitting a `raw_exec` job to its first instruction", latency, "ms")


def isolated(run: Run) -> Figures:
    with run.cluster() as cluster:
        cluster.start_single("exec")
        # Nomad copies the system's directories for each task, which takes gigabytes of disk.
        latency = start_latency_ms(cluster, "exec", 1 if run.is_nomad else run.size(9, quick=3))
        yield Figure("From submitting an `exec` job to its first instruction", latency, "ms")


def dense(run: Run) -> Figures:
    count = run.size(100, quick=5)
    with run.cluster() as cluster:
        cluster.start_single()
        yield Figure(f"Starting {count} tasks on one node", cluster.place([job("dense", count=count)], count), "s")
        time.sleep(SETTLE_SECONDS)
        yield Figure("The memory of all but those tasks", overhead_mib(), "MiB")
        cluster.stop("dense")


def dispatch(run: Run) -> Figures:
    total = run.size(1000, quick=10)
    at_once = run.size(50, quick=4)
    task_mib = 64
    with run.cluster() as cluster:
        cluster.start_single(memory_mib=at_once * task_mib)
        marks = cluster.dir / "marks"
        parent = job("work", "batch", script=f"echo $NOMAD_META_n >> {marks}")
        parent["Job"]["ParameterizedJob"] = {"MetaRequired": ["n"]}
        cluster.api("/jobs", with_task(parent, Resources={"CPU": 10, "MemoryMB": task_mib}))

        def count_ended() -> int:
            return int(cluster.api("/job/work/summary")["Children"]["Dead"])

        began = time.monotonic()
        concurrently(lambda number: cluster.api("/job/work/dispatch", {"Meta": {"n": str(number)}}), range(total))
        wait("every run to end", lambda: count_ended() == total, 0.02, WORK_TIMEOUT_SECONDS)
        taken = time.monotonic() - began
        if sorted(map(int, marks.read_text().split())) != list(range(total)):
            raise RuntimeError("not every job ran exactly once")
        yield Figure(f"{total:,} dispatched jobs to their end, with capacity for {at_once}", taken, "s")


def failover(run: Run) -> Figures:
    with run.cluster() as cluster:
        cluster.start_servers(3)
        cluster.await_voters(3)
        cluster.api("/jobs", job("before", count=0))
        time.sleep(SETTLE_SECONDS)
        survivor = next(ip for ip in cluster.processes if ip != cluster.leader)
        cluster.kill(cluster.leader)
        taken = seconds(lambda: wait("a write", lambda: api(survivor, "/jobs", job("after", count=0))))
        yield Figure("From killing the leader of three to the next write", taken, "s")


def floor(run: Run) -> Figures:
    """What any orchestrator pays on this machine, and what the submitters of the case `small` cost by themselves."""

    def spawn() -> float:
        began = time.time()
        return float(subprocess.check_output(["/bin/sh", "-c", PRINT_TIME])) - began

    with (run.dir / "log").open("ab", buffering=0) as log:

        def append() -> None:
            log.write(bytes(4096))
            os.fdatasync(log.fileno())

        yield Figure("An fsync of 4 KiB", median_ms(append, 101), "ms")
    yield Figure("Starting the task from a script", 1000 * statistics.median(spawn() for _ in range(101)), "ms")
    with run.cluster() as cluster:
        cluster.start_servers(1)
        taken = seconds(lambda: concurrently(lambda _: cluster.api("/status/leader"), range(1000)))
        yield Figure("1,000 requests that do nothing, from the same submitters", taken, "s")
