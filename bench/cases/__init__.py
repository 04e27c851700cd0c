"""Every case, in the order and under the headings of docs/performance.md."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from cases import checks, files, load, node, pages, placement, scale, scheduler, starts
from rig import Figures, Run


class Nomad(Enum):
    """When a case measures Nomad too."""

    NEVER = auto()
    ALWAYS = auto()
    WITH_FULL = auto()


@dataclass(frozen=True)
class Case:
    name: str
    measure: Callable[[Run], Figures]
    nomad: Nomad = Nomad.NEVER
    # How often each program is measured. Most cases that run once take a median of their own.
    runs: int = 1
    nomad_runs: int = 1
    # Whether it runs only with `--full`, or when it is named.
    is_slow: bool = False
    # Programs without which it is skipped.
    needs: tuple[str, ...] = ()
    # Whether it has network, mount and PID namespaces of its own. Docker's daemon cannot see into those.
    is_isolated: bool = True


@dataclass(frozen=True)
class Table:
    heading: str
    cases: list[Case]
    # Whether its cases are sizes of one measurement, and so are columns and not rows.
    has_columns: bool = False


TABLES = [
    Table(
        "Placement",
        [
            Case("bulk", placement.bulk, Nomad.ALWAYS, runs=3),
            Case("replicated", placement.replicated, Nomad.WITH_FULL, runs=3),
            Case("connections", placement.connections),
            Case("spread", placement.spread, Nomad.ALWAYS, runs=3),
            Case("small", placement.small, Nomad.ALWAYS, runs=3),
            Case("system", placement.system, Nomad.ALWAYS, runs=3),
        ],
    ),
    Table(
        "Real nodes",
        [
            # Now and then a Nomad client takes some 15 seconds longer to register.
            Case("start", node.start, Nomad.ALWAYS, runs=3, nomad_runs=3),
            Case("exec", node.isolated, Nomad.WITH_FULL),
            Case("dense", node.dense, Nomad.ALWAYS, runs=3),
            Case("dispatch", node.dispatch, Nomad.WITH_FULL),
            Case("failover", node.failover, Nomad.ALWAYS, runs=3),
        ],
    ),
    Table("The machine", [Case("floor", node.floor)]),
    Table(
        "At scale",
        [
            Case("scale", partial(scale.scale, nodes=5000, allocs_per_node=10)),
            Case("scale-500k", partial(scale.scale, nodes=50_000, allocs_per_node=10), is_slow=True),
            Case("scale-1m", partial(scale.scale, nodes=50_000, allocs_per_node=20), is_slow=True),
        ],
        has_columns=True,
    ),
    Table(
        "Starts and health checks",
        [
            Case("container", starts.container, needs=("docker", "busybox"), is_isolated=False),
            Case("unit", starts.unit),
            Case("waiting", starts.waiting, needs=("consul",)),
            Case("checks", checks.checks),
        ],
    ),
    Table("Over time", [Case("idle", load.idle), Case("soak", load.soak, is_slow=True)]),
    Table("Overload", [Case("overload", load.overload)]),
    Table("Reading files", [Case("files", files.files)]),
    Table("Web pages", [Case("pages", pages.pages)]),
    Table("The scheduler", [Case("scheduler", scheduler.scheduler, is_slow=True, needs=("cargo",), is_isolated=False)]),
]

CASES = {case.name: case for table in TABLES for case in table.cases}
