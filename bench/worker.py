"""Makes one run of one case for run.py, and prints its figures as JSON."""

import json
import resource
import sys
from pathlib import Path

from cases import CASES
from rig import Run


def has_route() -> bool:
    """Whether this process could reach anything but loopback."""
    _header, *ipv4 = Path("/proc/net/route").read_text().splitlines()
    ipv6 = Path("/proc/net/ipv6_route").read_text().splitlines() if Path("/proc/net/ipv6_route").exists() else []
    return bool(ipv4) or any(route.split()[-1] != "lo" for route in ipv6)


def main() -> None:
    order = json.loads(sys.argv[1])
    run = Run(order["binary"], order["is_nomad"], order["quick"], Path(order["dir"]))
    if run.is_nomad and has_route():
        sys.exit("Nomad runs only in a network namespace that leads nowhere: use bench/run.py")
    # Simulated nodes and blocking queries take thousands of connections.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    json.dump(list(CASES[order["case"]].measure(run)), sys.stdout)


if __name__ == "__main__":
    main()
