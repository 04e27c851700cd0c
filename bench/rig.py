"""What every case uses: real agents of drover or Nomad, with state on disk, driven through the HTTP API."""

import http.client
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import nomad_nodes
from jobs import NODE_CPU_MHZ, NODE_MEMORY_MIB, RACKS, Json

T = TypeVar("T")

CLUSTER_KEY = "dGhlIGNsdXN0ZXIga2V5IG9mIGEgYmVuY2htYXJrISE="
TIMEOUT_SECONDS = 150
# For the work that a case times, which can take Nomad minutes.
WORK_TIMEOUT_SECONDS = 600
SUBMITTERS = 8


class Figure(NamedTuple):
    """One measurement. A value above `limit` fails the command."""

    label: str
    value: float
    unit: str = ""
    limit: float | None = None


Figures = Iterator[Figure]


def fetch(ip: str, path: str, body: Json = None, method: str | None = None) -> bytes:
    """Sends one request over a new connection: a PUT if it has a body, and otherwise a GET."""
    connection = http.client.HTTPConnection(ip, 4646, timeout=WORK_TIMEOUT_SECONDS)
    if body is None:
        connection.request(method or "GET", path)
    else:
        connection.request(method or "PUT", path, json.dumps(body))
    response = connection.getresponse()
    if response.status != 200:
        raise ConnectionError(f"{path}: {response.status} {response.read().decode()}")
    return response.read()


def api(ip: str, path: str, body: Json = None) -> Json:
    return json.loads(fetch(ip, "/v1" + path, body))


def wait(what: str, probe: Callable[[], T], interval: float = 0.005, timeout: float = TIMEOUT_SECONDS) -> T:
    """Polls until `probe` returns something true. A refused or failed request counts as "not yet"."""
    deadline = time.monotonic() + timeout
    failure = None
    while time.monotonic() < deadline:
        try:
            if result := probe():
                return result
        except OSError as error:
            failure = error
        time.sleep(interval)
    raise RuntimeError(f"timed out waiting for {what}") from failure


def concurrently(work: Callable[[T], object], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(SUBMITTERS) as pool:
        list(pool.map(work, items))


def seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def median_ms(work: Callable[[], object], samples: int) -> float:
    return 1000 * statistics.median(seconds(work) for _ in range(samples))


def memory_mib(pid: int) -> float:
    """The proportional set size, in which a page that several processes share counts once."""
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0]) / 1024


def cpu_seconds(pid: int) -> float:
    """Reads the process's CPU clock, which, unlike /proc, is exact and includes threads that have exited."""
    # clock_getcpuclockid(3), for which Python has no binding.
    return time.clock_gettime((~pid << 3) | 2)


def hcl(settings: dict[str, Json]) -> str:
    """A dictionary is a block, and its key is written as it is, labels included."""
    return "".join(
        f"{key} {{\n{hcl(value)}}}\n" if isinstance(value, dict) else f"{key} = {json.dumps(value)}\n"
        for key, value in settings.items()
    )


@dataclass(frozen=True)
class Run:
    """One run of one case, on one program."""

    binary: str
    is_nomad: bool
    quick: bool
    dir: Path

    def size(self, usual: int, quick: int) -> int:
        return quick if self.quick else usual

    @contextmanager
    def cluster(self) -> Iterator["Cluster"]:
        """A cluster with no agent yet. Its processes are killed on the way out."""
        cluster = Cluster(self, Path(tempfile.mkdtemp(dir=self.dir)))
        try:
            yield cluster
        finally:
            for name in cluster.processes:
                cluster.kill(name)


class Cluster:
    def __init__(self, run: Run, dir: Path) -> None:
        self.binary = run.binary
        self.is_nomad = run.is_nomad
        self.dir = dir
        # An `exec` task's user must be able to reach its own directory.
        dir.chmod(0o755)
        self.env = {"PATH": os.environ["PATH"], "HOME": str(dir), "CHECKPOINT_DISABLE": "1"}
        # Agents go by their IP address, and other programs by any name.
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.leader = ""
        self.nodes = 0

    def spawn(self, name: str, command: list[str], **env: str) -> None:
        with (self.dir / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(command, env=self.env | env, stdout=log, stderr=log)

    def kill(self, name: str) -> None:
        self.processes[name].kill()
        self.processes[name].wait()

    def launch(self, ip: str) -> None:
        self.spawn(ip, [self.binary, "agent", f"-config={self.dir / ip}.hcl"])

    def add_server(self, ip: str, peers: list[str], expect: int, server: Json = None, **more: Json) -> None:
        """Starts a server. `server` goes into that block of its settings, and `more` beside it."""
        settings: dict[str, Json] = {
            "name": ip,
            "bind_addr": ip,
            "data_dir": str(self.dir / ip),
            "log_level": "error",
            "acl": {"enabled": False},
            "consul": {"enabled": False},
            "limits": {"http_max_conns_per_client": 0},
            "server": {"enabled": True, "bootstrap_expect": expect, "encrypt": CLUSTER_KEY} | (server or {}),
        }
        if peers != [ip]:
            settings["server"]["server_join"] = {"retry_join": peers, "retry_interval": "1s"}
        if self.is_nomad:
            settings["disable_update_check"] = True
            settings["advertise"] = dict.fromkeys(("http", "rpc", "serf"), ip)
            settings["consul"] = dict.fromkeys(("auto_advertise", "server_auto_join", "client_auto_join"), False)
            # The nodes that `simulate` registers with Nomad send no heartbeats.
            settings["server"]["heartbeat_grace"] = "2h"
        (self.dir / f"{ip}.hcl").write_text(hcl(settings | more))
        self.launch(ip)

    def start_servers(self, count: int, **settings: Json) -> None:
        ips = [f"127.0.9.{number + 1}" for number in range(count)]
        for ip in ips:
            self.add_server(ip, ips, count, **settings)

        def leader() -> str:
            if self.processes[ips[0]].poll() is not None:
                raise RuntimeError("the agent has exited")
            return str(api(ips[0], "/status/leader"))

        self.leader = wait("a leader", leader).split(":")[0]

    def start_single(self, driver: str = "raw_exec", memory_mib: int = 16384, **settings: Json) -> None:
        """Starts one agent that is both a server and a real node."""
        options = {'"driver.allowlist"': driver}
        if self.is_nomad:
            options['"fingerprint.denylist"'] = ",".join(f"env_{cloud}" for cloud in nomad_nodes.CLOUDS)
        client = {
            "enabled": True,
            "network_interface": "lo",
            "cpu_total_compute": 100_000,
            "memory_total_mb": memory_mib,
            "gc_disk_usage_threshold": 99,
            "gc_max_allocs": 1000,
            "options": options,
        }
        self.start_servers(1, client=client, **{'plugin "raw_exec"': {"config": {"enabled": True}}}, **settings)
        self.await_nodes(1, interval=0.005)

    def simulate(self, nodes: int, connections: int = 4, name: str = "simulator") -> None:
        """Adds nodes that start no process, and waits until they are ready."""
        # Nomad's nodes need no token, but making one shows that its new leader is ready for them.
        token = wait("a token", lambda: self.api("/acl/identity/client-introduction-token", {}))["JWT"]
        if self.is_nomad:
            nomad_nodes.register(self.leader, nodes)
        else:
            flags = [f"-nodes={nodes}", f"-racks={RACKS}", f"-cpu={NODE_CPU_MHZ}", f"-memory={NODE_MEMORY_MIB}"]
            command = [self.binary, "simulate", f"-servers={self.leader}", f"-connections={connections}", *flags]
            self.spawn(name, command, DROVER_CLIENT_INTRO_TOKEN=token)
        self.await_nodes(nodes, interval=0.5)

    def await_nodes(self, added: int, interval: float) -> None:
        self.nodes += added
        wait("the nodes", lambda: self.count_nodes("ready") == self.nodes, interval)

    def await_voters(self, count: int) -> None:
        def voters() -> int:
            return sum(server["Voter"] for server in self.api("/operator/raft/configuration")["Servers"])

        wait(f"{count} voters", lambda: voters() == count, 0.02)

    def count_nodes(self, status: str) -> int:
        return sum(node["Status"] == status for node in self.api("/nodes"))

    def api(self, path: str, body: Json = None) -> Json:
        return api(self.leader, path, body)

    def cli(self, *args: str) -> None:
        env = self.env | {"NOMAD_ADDR": f"http://{self.leader}:4646"}
        subprocess.run([self.binary, *args], env=env, cwd=self.dir, stdout=subprocess.DEVNULL, check=True)

    def write_job(self, job: Json) -> str:
        """Saves a job for the command line, and returns its file's name."""
        (self.dir / "job.json").write_text(json.dumps(job))
        return "job.json"

    @property
    def leader_pid(self) -> int:
        return self.processes[self.leader].pid

    def term(self) -> int:
        return int(self.api("/agent/self")["stats"]["raft"]["term"])

    def count_allocs(self, job: str, state: str = "Running") -> int:
        return int(self.api(f"/job/{job}/summary")["Summary"]["g"][state])

    def await_allocs(self, counts: dict[str, int], state: str = "Running") -> None:
        """Waits until each job has that many allocations in a state of its summary."""

        def are_complete() -> bool:
            placed = {job["ID"]: job["JobSummary"]["Summary"]["g"][state] for job in self.api("/jobs")}
            return counts.items() <= placed.items()

        # Listing every job is work for the server, so that starts only once the last one is placed.
        last = list(counts)[-1]
        wait(last, lambda: self.count_allocs(last, state) == counts[last], timeout=WORK_TIMEOUT_SECONDS)
        wait("every job", are_complete, timeout=WORK_TIMEOUT_SECONDS)

    def submit(self, jobs: list[Json]) -> None:
        concurrently(lambda job: self.api("/jobs", job), jobs)

    def place(self, jobs: list[Json], count: int, state: str = "Running") -> float:
        """Seconds from the first submission until each job has `count` allocations in `state`."""
        began = time.monotonic()
        self.submit(jobs)
        self.await_allocs({job["Job"]["ID"]: count for job in jobs}, state)
        return time.monotonic() - began

    def stop(self, job: str) -> None:
        """Stops a job with real tasks. Their cgroups would otherwise outlast the run."""
        fetch(self.leader, f"/v1/job/{job}", method="DELETE")
        wait(f"the end of {job}", lambda: self.count_allocs(job) == 0, 0.1)
