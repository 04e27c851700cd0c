#!/usr/bin/env python3
"""Runs dispatched jobs to their end on one node that has room for only some of them. It takes drover or Nomad.

    benches/dispatch.py target/release/drover nomad

The time is from the first dispatch until the parent's summary counts every run as dead. Each run must have left its
number in a file exactly once. It needs root: the agents get a network and a process table of their own, so that they
can reach nothing and leave nothing behind.
"""

import argparse
import base64
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import Json, ask, wait

IP = "127.0.0.1"
KEY = base64.b64encode(os.urandom(32)).decode()
ISOLATED = "DROVER_BENCH_ISOLATED"
TASK_MEBIBYTES = 64


def isolate() -> None:
    if ISOLATED not in os.environ:
        # The shell stays as process 1, to reap orphans.
        shell = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "init", sys.executable, *sys.argv]
        unshare = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
        with tempfile.TemporaryDirectory() as scratch:
            code = subprocess.call([*unshare, *shell], env={**os.environ, ISOLATED: scratch})
        sys.exit(code)


def settings(folder: Path, room: int) -> str:
    """Both programs read these. They keep Nomad from looking for updates, for Consul, and for a cloud around it."""
    return f"""
        data_dir             = {json.dumps(str(folder / "data"))}
        bind_addr            = "{IP}"
        log_level            = "ERROR"
        disable_update_check = true
        advertise {{
          http = "{IP}"
          rpc  = "{IP}"
          serf = "{IP}"
        }}
        acl {{ enabled = false }}
        consul {{
          auto_advertise   = false
          server_auto_join = false
          client_auto_join = false
        }}
        server {{
          enabled          = true
          bootstrap_expect = 1
          encrypt          = "{KEY}"
        }}
        client {{
          enabled                 = true
          network_interface       = "lo"
          cpu_total_compute       = 100000
          memory_total_mb         = {room * TASK_MEBIBYTES}
          gc_max_allocs           = 1000
          gc_disk_usage_threshold = 99
          options = {{
            "driver.allowlist"     = "raw_exec"
            "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean"
          }}
        }}
        plugin "raw_exec" {{
          config {{ enabled = true }}
        }}
    """


def parent(marks: Path) -> Json:
    task = {
        "Name": "t",
        "Driver": "raw_exec",
        "Config": {"command": "/bin/sh", "args": ["-c", 'echo "$NOMAD_META_n" >> "$0"', str(marks)]},
        "Resources": {"CPU": 10, "MemoryMB": TASK_MEBIBYTES},
        "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1},
    }
    group = {"Name": "g", "EphemeralDisk": {"SizeMB": 10}, "Tasks": [task]}
    return {"Job": {"ID": "work", "Type": "batch", "ParameterizedJob": {"MetaRequired": ["n"]}, "TaskGroups": [group]}}


def has_node() -> bool:
    return any(node["Status"] == "ready" and node["Drivers"].get("raw_exec") for node in ask(IP, "/nodes"))


def await_ends(jobs: int) -> None:
    """It gives up only when no run has ended for a long time."""

    def dead() -> int:
        return int(ask(IP, "/job/work/summary")["Children"]["Dead"])

    while (seen := dead()) < jobs:
        wait("the next run to end", lambda: dead() > seen, 0.02)
        time.sleep(0.02)


def measure(binary: str, jobs: int, room: int) -> float:
    folder = Path(tempfile.mkdtemp(dir=os.environ[ISOLATED]))
    (folder / "agent.hcl").write_text(settings(folder, room))
    quiet = {"PATH": os.environ["PATH"], "HOME": str(folder), "CHECKPOINT_DISABLE": "1"}
    command = [binary, "agent", f"-config={folder / 'agent.hcl'}"]
    agent = subprocess.Popen(command, env=quiet, stdout=subprocess.DEVNULL)
    try:
        wait("the node", lambda: agent.poll() is not None or has_node(), 0.05)
        ask(IP, "/jobs", parent(folder / "marks"))
        began = time.monotonic()
        with ThreadPoolExecutor(8) as callers:
            list(callers.map(lambda n: ask(IP, "/job/work/dispatch", {"Meta": {"n": str(n)}}), range(jobs)))
        await_ends(jobs)
        seconds = time.monotonic() - began
    finally:
        agent.kill()
        agent.wait()
    if sorted(map(int, (folder / "marks").read_text().split())) != list(range(jobs)):
        sys.exit(f"{binary} did not run each job exactly once")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binaries", nargs="+")
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--room", type=int, default=50, help="how many of them the node holds at once")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    isolate()
    medians: list[float] = []
    for name in options.binaries:
        binary = shutil.which(name) or sys.exit(f"there is no program {name}")
        times = [measure(binary, options.jobs, options.room) for _ in range(options.runs)]
        medians.append(statistics.median(times))
        ratio = f", {medians[-1] / medians[0]:.1f} times the first" if len(medians) > 1 else ""
        print(f"{name}: {medians[-1]:.2f} s (from {min(times):.2f} to {max(times):.2f}){ratio}", flush=True)


if __name__ == "__main__":
    main()
