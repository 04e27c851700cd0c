"""The jobs that cases submit, in the API's form, and the size of the simulated nodes that they are placed on."""

from typing import Any

Json = Any

# A node holds 32 allocations of `large_job`, and then still has capacity for a few small ones.
NODE_CPU_MHZ = 16_100
NODE_MEMORY_MIB = 33_000
RACKS = 50
BULK_COUNT = 1000


def job(name: str, kind: str = "service", count: int = 1, script: str = "exec sleep 600", **group: Json) -> Json:
    """Its group `g` has the fields in `group`, and one small `raw_exec` task `t`."""
    task = {
        "Name": "t",
        "Driver": "raw_exec",
        "Config": {"command": "/bin/sh", "args": ["-c", script]},
        "Resources": {"CPU": 10, "MemoryMB": 32},
        "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1},
    }
    groups = [{"Name": "g", "Count": count, "EphemeralDisk": {"SizeMB": 10}, "Tasks": [task], **group}]
    return {"Job": {"ID": name, "Type": kind, "TaskGroups": groups}}


def with_task(job: Json, **fields: Json) -> Json:
    job["Job"]["TaskGroups"][0]["Tasks"][0] |= fields
    return job


def large_job(name: str, count: int, **group: Json) -> Json:
    """Each allocation takes a dynamic port, and a thirty-second of a simulated node."""
    networks = [{"DynamicPorts": [{"Label": "http"}]}]
    return with_task(job(name, count=count, Networks=networks, **group), Resources={"CPU": 500, "MemoryMB": 1024})


def bulk_jobs(allocs: int) -> list[Json]:
    """`bulk-0` and on, each with `BULK_COUNT` allocations."""
    return [large_job(f"bulk-{number}", BULK_COUNT) for number in range(allocs // BULK_COUNT)]
