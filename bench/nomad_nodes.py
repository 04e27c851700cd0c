"""Nomad has no node simulator, so this registers nodes with a Nomad server as a client would, over its RPC port.

They never send a heartbeat or report an allocation, which leaves Nomad's server less work than drover's has.
"""

import socket
import struct
import uuid
from concurrent.futures import ThreadPoolExecutor

from jobs import NODE_CPU_MHZ, NODE_MEMORY_MIB, RACKS, Json

# The clouds whose metadata service a Nomad client looks for, unless its settings forbid that.
CLOUDS = ("aws", "azure", "digitalocean", "gce")
# The first byte of a connection chooses its protocol. This one is for plain calls.
PLAIN_RPC = b"\x01"
CONNECTIONS = 8


def pack(value: Json) -> bytes:
    """MessagePack, in its widest forms. It is here so that the benchmarks need nothing but Python."""
    match value:
        case bool():
            return b"\xc3" if value else b"\xc2"
        case int():
            return struct.pack(">BQ", 0xCF, value)
        case str():
            return struct.pack(">BI", 0xDB, len(value.encode())) + value.encode()
        case list():
            return struct.pack(">BI", 0xDD, len(value)) + b"".join(map(pack, value))
        case dict():
            return struct.pack(">BI", 0xDF, len(value)) + b"".join(pack(key) + pack(value[key]) for key in value)
    raise TypeError(f"cannot pack {value!r}")


def node(number: int) -> Json:
    """As large as a node of `drover simulate`."""
    core = {"ID": 0, "Grade": True, "GuessSpeed": NODE_CPU_MHZ}
    loopback = {"Mode": "host", "Device": "lo"}
    return {
        "ID": str(uuid.uuid4()),
        "SecretID": str(uuid.uuid4()),
        "Name": f"node-{number}",
        "Status": "ready",
        "Datacenter": "dc1",
        "NodePool": "default",
        "Meta": {"rack": f"r{number % RACKS}"},
        "Attributes": {"kernel.name": "linux"},
        "Drivers": {"raw_exec": {"Detected": True, "Healthy": True}},
        "NodeResources": {
            "Processors": {"Topology": {"Nodes": [0], "Cores": [core]}},
            "Memory": {"MemoryMB": NODE_MEMORY_MIB},
            "Disk": {"DiskMB": 100_000},
            "Networks": [loopback],
            "NodeNetworks": [loopback | {"Addresses": [{"Alias": "default", "Address": "127.0.0.1"}]}],
        },
    }


def register(server: str, count: int) -> None:
    def send(numbers: range) -> None:
        with socket.create_connection((server, 4647)) as connection:
            connection.sendall(PLAIN_RPC)
            for number in numbers:
                header = {"ServiceMethod": "Node.Register", "Seq": number}
                connection.sendall(pack(header) + pack({"Region": "global", "Node": node(number)}))
                # A reply only paces the requests. The caller checks the outcome, by listing the nodes.
                connection.recv(1 << 16)

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(send, (range(first, count, CONNECTIONS) for first in range(CONNECTIONS))))
