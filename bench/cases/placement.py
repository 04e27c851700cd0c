"""From submitting jobs until they are placed, on simulated nodes."""

from jobs import BULK_COUNT, RACKS, Json, bulk_jobs, job, large_job
from rig import SUBMITTERS, Cluster, Figure, Figures, Run, memory_mib


def node_count(run: Run) -> int:
    return run.size(5000, quick=100)


def place(cluster: Cluster, nodes: int, jobs: list[Json], count: int, servers: int = 1, connections: int = 4) -> float:
    cluster.start_servers(servers)
    cluster.simulate(nodes, connections)
    # Nomad's nodes report nothing, so its clock stops when the allocations are committed.
    return cluster.place(jobs, count, "Starting" if cluster.is_nomad else "Running")


def bulk(run: Run) -> Figures:
    nodes = node_count(run)
    with run.cluster() as cluster:
        taken = place(cluster, nodes, bulk_jobs(10 * nodes), BULK_COUNT)
        yield Figure(f"{10 * nodes:,} allocations, in jobs of {BULK_COUNT:,} with a dynamic port", taken, "s")
        yield Figure("The leader's memory with them", memory_mib(cluster.leader_pid), "MiB")


def replicated(run: Run) -> Figures:
    nodes = node_count(run)
    with run.cluster() as cluster:
        taken = place(cluster, nodes, bulk_jobs(10 * nodes), BULK_COUNT, servers=3)
        yield Figure(f"{10 * nodes:,} allocations, on three servers", taken, "s")


def connections(run: Run) -> Figures:
    nodes = node_count(run)
    with run.cluster() as cluster:
        taken = place(cluster, nodes, bulk_jobs(10 * nodes), BULK_COUNT, connections=nodes)
        yield Figure(f"{10 * nodes:,} allocations, with a connection for each node", taken, "s")
        yield Figure("The leader's memory with them", memory_mib(cluster.leader_pid), "MiB")


def spread(run: Run) -> Figures:
    count = run.size(500, quick=50)
    racks = [{"Attribute": "${meta.rack}", "Weight": 100}]
    jobs = [large_job(f"spread-{number}", count, Spreads=racks) for number in range(4)]
    with run.cluster() as cluster:
        taken = place(cluster, node_count(run), jobs, count)
        yield Figure(f"Four jobs of {count}, spread over {RACKS} racks", taken, "s")


def small(run: Run) -> Figures:
    jobs = [job(f"small-{number}") for number in range(run.size(1000, quick=50))]
    with run.cluster() as cluster:
        taken = place(cluster, node_count(run), jobs, 1)
        yield Figure(f"{len(jobs):,} jobs of one allocation, from {SUBMITTERS} submitters", taken, "s")


def system(run: Run) -> Figures:
    nodes = node_count(run)
    with run.cluster() as cluster:
        yield Figure("A system job", place(cluster, nodes, [job("everywhere", "system")], nodes), "s")
