"""What a program would do with python-nomad, against the agent in NOMAD_ADDR."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import nomad
from nomad.api.exceptions import BaseNomadException, URLNotAuthorizedNomadException, URLNotFoundNomadException


def until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(BaseNomadException):
            if holds():
                return
        time.sleep(0.05)
    raise AssertionError(what)


def raises(error: type[Exception], call: Callable[[], object]) -> bool:
    try:
        call()
    except error:
        return True
    return False


client = nomad.Nomad(timeout=60)
assert client.status.leader.get_leader() == client.status.peers.get_peers()[0]
assert client.regions.get_regions() == ["global"]
assert client.agent.get_members()["Members"][0]["Status"] == "alive"
[node] = client.nodes.get_nodes()
assert client.node.get_node(node["ID"])["Name"] == "solo"

job = {"Job": client.jobs.parse(Path("web.nomad").read_text(), canonicalize=True)}
assert client.validate.validate_job(job).json()["Error"] == ""
assert client.job.plan_job("web", job, diff=True)["Annotations"]["DesiredTGUpdates"]["g"]["Place"] == 1
receipt = client.job.register_job("web", job)
assert client.evaluation.get_evaluation(receipt["EvalID"])["JobID"] == "web"
until("it runs", lambda: client.job.get_summary("web")["Summary"]["g"]["Running"] == 1)
assert "web" in client.jobs
assert "absent" not in client.jobs
assert client.job["web"]["Meta"] == {"team": "shop"}
assert client.search.search("w", "jobs")["Matches"]["jobs"] == ["web"]

[alloc] = client.job.get_allocations("web")
assert client.allocation.get_allocation(alloc["ID"])["NodeID"] == node["ID"]
until("it logs", lambda: client.client.stream_logs.stream(alloc["ID"], "t", "stdout", plain=True) == "hello\n")
assert {"alloc", "t"} <= {entry["Name"] for entry in client.client.ls.list_files(alloc["ID"])}
assert client.client.cat.read_file(alloc["ID"], "alloc/logs/t.stdout.0") == "hello\n"
client.client.allocation.restart_allocation(alloc["ID"])
until("it restarts", lambda: client.allocation.get_allocation(alloc["ID"])["TaskStates"]["t"]["Restarts"] == 1)
assert client.job.evaluate_job("web")["EvalID"]
assert [version["Version"] for version in client.job.get_versions("web")["Versions"]] == [0]

client.node.eligible_node(node["ID"], ineligible=True)
assert client.node.get_node(node["ID"])["SchedulingEligibility"] == "ineligible"
client.namespace.create_namespace({"Name": "shop", "Description": "Selling"})
assert [namespace["Name"] for namespace in client.namespaces.get_namespaces()] == ["default", "shop"]
client.variable.create_variable("a/b", {"Items": {"colour": "red"}}, namespace="shop")
assert client.variable.get_variable("a/b", namespace="shop")["Items"] == {"colour": "red"}
client.variable.delete_variable("a/b", namespace="shop")

client.acl.create_policy("readers", {"Name": "readers", "Rules": 'namespace "default" { policy = "read" }'})
token = client.acl.create_token({"Name": "reader", "Type": "client", "Policies": ["readers"]})
reader = nomad.Nomad(token=token["SecretID"], timeout=60)
assert reader.job.get_job("web")["ID"] == "web"
assert raises(URLNotAuthorizedNomadException, lambda: reader.job.deregister_job("web"))

client.job.deregister_job("web", purge=True)
assert raises(URLNotFoundNomadException, lambda: client.job.get_job("web"))
