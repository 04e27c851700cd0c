#!/usr/bin/env python3
"""What checks cost a node, and how soon a failed probe takes its instance out of discovery.

Usage: benches/checks.py target/release/drover

One agent, server and client both, runs 2,000 HTTP checks every 10 s against a server in this script. Everything is on
loopback. It exits 1 if the agent needs more than a tenth of a core.
"""

import argparse
import asyncio
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from typing import Any, ClassVar, cast

CHECKS_PER_COPY = 20
INTERVAL_SECONDS = 10
CORES_MAX = 0.1
LATENCY_SAMPLES = 10
PATIENCE_SECONDS = 180


class Target(asyncio.Protocol):
    """Passes every probe, but for those of /watched while `failing` is set."""

    probes: ClassVar[int] = 0
    failing: ClassVar[bool] = False
    failed_at: ClassVar[list[float]] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, request: bytes) -> None:
        Target.probes += 1
        fails = Target.failing and request.startswith(b"GET /watched ")
        if fails:
            Target.failed_at.append(time.monotonic())
        self.transport.write(b"HTTP/1.0 %d -\r\nContent-Length: 0\r\n\r\n" % (500 if fails else 200))
        self.transport.close()


def serve() -> int:
    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(loop.create_server(Target, "127.0.0.1", 0, backlog=4096))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return int(server.sockets[0].getsockname()[1])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def job(name: str, copies: int, services: int, port: int, seconds: int) -> dict[str, Any]:
    check = {"Type": "http", "Path": f"/{name}", "Interval": seconds * 10**9, "Timeout": 5 * 10**9}
    service = {"Name": name, "Provider": "nomad", "PortLabel": str(port), "Checks": [check]}
    task = {
        "Name": "idle",
        "Driver": "raw_exec",
        "Config": {"command": "/bin/sleep", "args": ["3600"]},
        "Resources": {"CPU": 1, "MemoryMB": 10},
    }
    group = {"Name": "g", "Count": copies, "Services": [service] * services, "Tasks": [task]}
    return {"Job": {"ID": name, "TaskGroups": [group]}}


class Agent:
    def __init__(self, binary: str, folder: str) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}/v1"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        settings = {
            "log_level": "warn",
            "ports": {"http": port, "rpc": 0},
            "acl": {"enabled": False},
            "consul": {"enabled": False},
            "client": {"network_interface": "lo", "disk_free_mb": 10**6},
        }
        with open(f"{folder}/agent.json", "w") as file:
            json.dump(settings, file)
        self.process = subprocess.Popen([binary, "agent", "-dev", f"-config={file.name}"], stdout=subprocess.DEVNULL)

    def call(self, path: str, body: Any = None) -> tuple[Any, int]:
        with self.opener.open(self.url + path, body and json.dumps(body).encode()) as answer:
            return json.load(answer), int(answer.headers["X-Nomad-Index"])

    def await_count(self, path: str, count: int) -> None:
        """Returns as soon as a blocking query shows so many items."""
        index, deadline = 0, time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline and self.process.poll() is None:
            try:
                found, index = self.call(f"{path}?index={index}&wait=5s")
                if len(found) == count:
                    return
            except OSError:
                time.sleep(0.1)
        sys.exit(f"{path} never had {count} items")

    def cpu_seconds(self) -> float:
        with open(f"/proc/{self.process.pid}/stat") as file:
            return sum(map(int, file.read().rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")


def measure_cost(agent: Agent, seconds: int) -> float:
    def now() -> tuple[float, ...]:
        return time.monotonic(), agent.cpu_seconds(), Target.probes, agent.call("/allocations?per_page=1")[1]

    before = now()
    time.sleep(seconds)
    elapsed, cpu, probes, writes = (after - first for first, after in zip(before, now()))
    print(f"{probes} probes in {elapsed:.0f} s: {cpu / elapsed:.3f} of a core, {writes} writes to the log")
    return cpu / elapsed


def measure_latency(agent: Agent) -> None:
    samples = []
    for _ in range(LATENCY_SAMPLES):
        agent.await_count("/service/watched", 1)
        Target.failed_at, Target.failing = [], True
        agent.await_count("/service/watched", 0)
        samples.append(1000 * (time.monotonic() - Target.failed_at[0]))
        Target.failing = False
    print(
        f"from a failed probe to leaving discovery: median {statistics.median(samples):.0f} ms, "
        f"worst {max(samples):.0f} ms of {len(samples)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--copies", type=int, default=100, help=f"each has {CHECKS_PER_COPY} checks")
    parser.add_argument("--seconds", type=int, default=3 * INTERVAL_SECONDS, help="how long the cost is measured")
    args, port = parser.parse_args(), serve()
    with tempfile.TemporaryDirectory() as folder:
        agent = Agent(args.binary, folder)
        try:
            agent.await_count("/nodes", 1)
            agent.call("/jobs", job("load", args.copies, CHECKS_PER_COPY, port, INTERVAL_SECONDS))
            agent.await_count("/service/load", args.copies * CHECKS_PER_COPY)
            cores = measure_cost(agent, args.seconds)
            agent.call("/jobs", job("watched", 1, 1, port, 1))
            measure_latency(agent)
        finally:
            agent.process.terminate()
            agent.process.wait()
    sys.exit(cores > CORES_MAX)


if __name__ == "__main__":
    main()
