"""Real agents on loopback addresses, with state on disk, for the benchmarks to drive through the HTTP API."""

import http.client
import json
import resource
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
PATIENCE_SECONDS = 120

Json = Any


def fetch(ip: str, path: str, body: Json = None) -> bytes:
    connection = http.client.HTTPConnection(ip, 4646, timeout=PATIENCE_SECONDS)
    connection.request("GET" if body is None else "PUT", "/v1" + path, None if body is None else json.dumps(body))
    answer = connection.getresponse()
    if answer.status != 200:
        raise ConnectionError(f"{path}: {answer.status} {answer.read().decode()}")
    return answer.read()


def ask(ip: str, path: str, body: Json = None) -> Json:
    return json.loads(fetch(ip, path, body))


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


def sized(name: str, count: int) -> Json:
    """Each copy takes a dynamic port, and a thirty-second of a simulated node."""
    made = job(name, count=count, Networks=[{"DynamicPorts": [{"Label": "http"}]}])
    made["Job"]["TaskGroups"][0]["Tasks"][0]["Resources"] = {"CPU": 500, "MemoryMB": 1024}
    return made


def mebibytes(pid: int) -> float:
    """Its proportional set size."""
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0]) / 1024


class Cluster:
    def __init__(self, binary: str, folder: Path, nodes: int) -> None:
        self.binary, self.folder, self.nodes = binary, folder, nodes
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.leader = ""

    def launch(self, ip: str) -> None:
        self.processes[ip] = subprocess.Popen([self.binary, "agent", f"-config={self.folder / ip}.json"])

    def add_server(self, ip: str, peers: list[str], expect: int, server: Json = None, **settings: Json) -> None:
        server = {"enabled": True, "bootstrap_expect": expect, "encrypt": KEY, "retry_join": peers} | (server or {})
        common = {"log_level": "error", "acl": {"enabled": False}, "consul": {"enabled": False}, "server": server}
        own = {"name": ip, "bind_addr": ip, "data_dir": str(self.folder / ip)}
        (self.folder / f"{ip}.json").write_text(json.dumps(common | own | settings))
        self.launch(ip)

    def start(self, servers: int, **settings: Json) -> None:
        ips = [f"127.0.9.{number + 1}" for number in range(servers)]
        for ip in ips:
            self.add_server(ip, ips, servers, **settings)
        first = self.processes[ips[0]]
        wait("a leader", lambda: first.poll() is not None or ask(ips[0], "/status/leader"))
        self.leader = ask(ips[0], "/status/leader").split(":")[0]

    def start_alone(self, **settings: Json) -> None:
        """One server that is a real node too."""
        client = {"enabled": True, "network_interface": "lo", "options": {"driver.allowlist": "raw_exec"}}
        self.start(1, client=client, plugin={"raw_exec": {"config": {"enabled": True}}}, **settings)
        self.await_nodes(1, 0.005)

    def simulate(self, name: str, nodes: int, connections: int = 4) -> None:
        token = ask(self.leader, "/acl/identity/client-introduction-token", {})["JWT"]
        # A node that is full of `sized` copies still has room for a few small ones.
        sizes = [f"-nodes={nodes}", "-racks=50", "-cpu=16100", "-memory=33000", f"-connections={connections}"]
        command = [self.binary, "simulate", f"-servers={self.leader}", *sizes]
        self.processes[name] = subprocess.Popen(command, env={"DROVER_CLIENT_INTRO_TOKEN": token})

    def term(self) -> int:
        return int(ask(self.leader, "/agent/self")["stats"]["raft"]["term"])

    def leader_mebibytes(self) -> float:
        return mebibytes(self.processes[self.leader].pid)

    def await_nodes(self, count: int, pause: float) -> None:
        wait("the nodes", lambda: len(ask(self.leader, "/nodes")) == count, pause)

    def await_running(self, counts: dict[str, int]) -> None:
        def running(entry: Json) -> int:
            return int(entry["JobSummary"]["Summary"]["g"]["Running"])

        last = list(counts)[-1]
        wait(last, lambda: ask(self.leader, f"/job/{last}/summary")["Summary"]["g"]["Running"] == counts[last])
        wait("every job", lambda: all(running(it) == counts.get(it["ID"], 0) for it in ask(self.leader, "/jobs")))

    def submit(self, jobs: list[Json]) -> None:
        with ThreadPoolExecutor(8) as submitters:
            list(submitters.map(lambda each: ask(self.leader, "/jobs", each), jobs))

    def run(self, jobs: list[Json], copies: int) -> float:
        """Seconds from the first submission until the nodes have reported every copy running."""
        began = time.monotonic()
        self.submit(jobs)
        self.await_running({each["Job"]["ID"]: copies for each in jobs})
        return time.monotonic() - began


@contextmanager
def fresh(binary: str, nodes: int) -> Iterator[Cluster]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(binary, Path(folder), nodes)
        try:
            yield cluster
        finally:
            for process in cluster.processes.values():
                process.kill()
                process.wait()
