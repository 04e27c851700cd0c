"""How long a start takes as a container, as a unit, and beside jobs that wait for template inputs."""

import re
import shutil
import statistics
import subprocess
import tarfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from cases.node import output
from jobs import job, with_task
from rig import Cluster, Figure, Figures, Run, seconds, wait

# Busybox's `date` has no fractions of a second.
PRINT_TIME = ["/busybox", "adjtimex"]
STA_NANO = 0x2000
CONSUL_KEYS = 10
CONSUL_PORT = 8500


def docker(*args: str) -> str:
    return subprocess.check_output(["docker", *args], text=True).strip()


@contextmanager
def busybox_image(dir: Path) -> Iterator[str]:
    name = f"drover-bench-{time.time_ns()}:1"
    with tarfile.open(dir / "image.tar", "w", dereference=True) as archive:
        archive.add(str(shutil.which("busybox")), "busybox")
    docker("import", str(dir / "image.tar"), name)
    try:
        yield name
    finally:
        for container in docker("ps", "--all", "--quiet", f"--filter=ancestor={name}").split():
            docker("rm", "--force", container)
        docker("rmi", name)


def parse_adjtimex(text: str) -> float:
    field = {name: int(value) for name, value in re.findall(r"(\w+):\s+(\d+)", text)}
    return field["tv_sec"] + field["tv_usec"] / (1e9 if field["status"] & STA_NANO else 1e6)


def container(run: Run) -> Figures:
    with busybox_image(run.dir) as image, run.cluster() as cluster:
        cluster.start_single("docker")

        def with_docker() -> float:
            began = time.time()
            container = docker("run", "--detach", image, *PRINT_TIME)
            docker("wait", container)
            return parse_adjtimex(docker("logs", container)) - began

        def with_drover(name: str) -> float:
            config = {"image": image, "args": PRINT_TIME}
            file = cluster.write_job(with_task(job(name, "batch"), Driver="docker", Config=config))
            began = time.time()
            cluster.cli("job", "run", "-detach", file)
            return parse_adjtimex(output(cluster, name)) - began

        samples = [(with_drover(f"run-{number}"), with_docker()) for number in range(run.size(9, quick=1))]
        drover, alone = map(statistics.median, zip(*samples, strict=True))
        yield Figure("From `job run` to a container's first instruction", 1000 * drover, "ms")
        yield Figure("The same from `docker run -d`", 1000 * alone, "ms")


def job_run_ms(cluster: Cluster, samples: int) -> float:
    """The median time that `job run` takes, which returns once the task runs."""

    def sample() -> float:
        name = f"run-{time.time_ns()}"
        # With a deployment, the command would wait for `min_healthy_time` too.
        file = cluster.write_job(job(name, Update={"MaxParallel": 0}))
        taken = seconds(partial(cluster.cli, "job", "run", file))
        cluster.stop(name)
        return taken

    return 1000 * statistics.median(sample() for _ in range(samples))


def unit(run: Run) -> Figures:
    samples = run.size(21, quick=3)
    with run.cluster() as cluster:
        cluster.start_single()
        (cluster.dir / "idle@.service").write_text("[Service]\nExecStart=/bin/sleep 600\n")

        def sample(name: str) -> float:
            taken = seconds(partial(cluster.cli, "fleet", "start", name))
            cluster.cli("fleet", "destroy", name)
            return taken

        baseline = job_run_ms(cluster, samples)
        taken = 1000 * statistics.median(sample(f"idle@{number}") for number in range(samples))
        yield Figure("`job run` of one task, until it runs", baseline, "ms")
        yield Figure("`fleet start` of one unit", taken, "ms", limit=2 * baseline)


def count_consul_connections() -> int:
    established = f":{CONSUL_PORT:04X} 01 "
    return Path("/proc/net/tcp").read_text().count(established)


def waiting(run: Run) -> Figures:
    count = run.size(1000, quick=20)
    samples = run.size(21, quick=3)
    with run.cluster() as cluster:
        cluster.spawn("consul", ["consul", "agent", "-dev", "-bind=127.0.0.1", "-hcl=disable_update_check = true"])
        probe = ["consul", "kv", "put", "ready"]
        wait(
            "Consul",
            lambda: subprocess.run(probe, env=cluster.env, capture_output=True, check=False).returncode == 0,
            0.1,
        )
        cluster.start_single(consul={"address": f"127.0.0.1:{CONSUL_PORT}"})
        baseline = job_run_ms(cluster, samples)

        for number in range(count):
            template = {"EmbeddedTmpl": f"{{{{ key `absent/{number % CONSUL_KEYS}` }}}}", "DestPath": "local/f"}
            cluster.api("/jobs", with_task(job(f"waiting-{number}"), Templates=[template]))
        last = f"/job/waiting-{count - 1}/allocations"
        wait("the last job to wait", lambda: "does not exist" in str(cluster.api(last)), 0.1)
        label = f"`job run` beside {count:,} jobs that wait for {CONSUL_KEYS} Consul keys"
        yield Figure(label, job_run_ms(cluster, samples), "ms", limit=2 * baseline)
        yield Figure("Connections to Consul for those jobs", count_consul_connections(), limit=CONSUL_KEYS)
