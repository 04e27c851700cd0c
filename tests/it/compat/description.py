"""Checks the OpenAPI description of the agent in NOMAD_ADDR, and holds real requests and answers against it."""

import json
import os
import time
import urllib.request
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from openapi_spec_validator import validate


def send(method: str, path: str, body: Any = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    headers = {"X-Nomad-Token": os.environ["NOMAD_TOKEN"], "Content-Type": "application/json"}
    request = urllib.request.Request(os.environ["NOMAD_ADDR"] + path, data, headers, method=method)
    with urllib.request.urlopen(request, timeout=60) as answer:
        return json.loads(answer.read() or "null")


DOCUMENT = send("GET", "/v1/openapi.json")
SUBJECTS = {"tag": "first", "pool": "default", "path": "a/b", "unit": "idle.service"}
# What `{name}` stands for depends on what comes before it.
NAMES = {"service": "web", "namespace": "default", "policy": "readers", "name": "staff"}


def schema_of(part: Any) -> Any:
    return part.get("content", {}).get("application/json", {}).get("schema")


def call(method: str, pattern: str, body: Any = None) -> Any:
    operation = DOCUMENT["paths"][pattern][method.lower()]
    job = "parent" if pattern.endswith(("/dispatch", "/launches")) else "web"
    path = pattern.format(job=job, name=NAMES.get(pattern.split("/")[-2]), **SUBJECTS)
    answer = send(method, path + ("?version=0" if path.endswith("/submission") else ""), body)
    for part, value in [(operation.get("requestBody", {}), body), (operation["responses"]["2XX"], answer)]:
        if schema := schema_of(part):
            errors = Draft202012Validator({**schema, "components": DOCUMENT["components"]}).iter_errors(value)
            assert not (found := [f"{error.json_path}: {error.message}" for error in errors]), (pattern, found)
    return answer


validate(DOCUMENT)

text = Path("web.nomad").read_text()
job = call("PUT", "/v1/jobs/parse", {"JobHCL": text})
call("PUT", "/v1/validate/job", {"Job": job})
call("PUT", "/v1/job/{job}/plan", {"Job": job, "Diff": True})
SUBJECTS["eval"] = call("PUT", "/v1/jobs", {"Job": job, "Submission": {"Source": text}})["EvalID"]
groups = [{"Name": "g", "Scaling": {"Max": 2}, "Tasks": job["TaskGroups"][0]["Tasks"]}]
call("PUT", "/v1/jobs", {"Job": {"ID": "scaled", "Datacenters": ["moon"], "TaskGroups": groups}})
SUBJECTS["policy"] = send("GET", "/v1/scaling/policies")[0]["ID"]
groups = [{"Name": "g", "Tasks": job["TaskGroups"][0]["Tasks"]}]
call("PUT", "/v1/jobs", {"Job": {"ID": "parent", "Type": "batch", "ParameterizedJob": {}, "TaskGroups": groups}})
call("PUT", "/v1/job/{job}/dispatch", {"IdempotencyToken": "once"})
call("PUT", "/v1/job/{job}/versions/{tag}/tag", {"Version": 0})
call("PUT", "/v1/search", {"Prefix": "w", "Context": "all"})
call("PUT", "/v1/var/{path}", {"Items": {"colour": "red"}})
call("PUT", "/v1/acl/policy/{name}", {"Rules": 'node { policy = "read" }'})
SUBJECTS["role"] = call("PUT", "/v1/acl/role", {"Name": "staff", "Policies": [{"Name": "readers"}]})["ID"]
SUBJECTS["token"] = call("PUT", "/v1/acl/token", {"Type": "client", "Roles": [{"Name": "staff"}]})["AccessorID"]
deadline = time.monotonic() + 60
while not (instances := send("GET", "/v1/service/web")):
    assert time.monotonic() < deadline, "the service did not start"
    time.sleep(0.05)
SUBJECTS |= {"alloc": instances[0]["AllocID"], "node": instances[0]["NodeID"]}
SUBJECTS["deployment"] = send("GET", "/v1/job/web/deployment")["ID"]
while len(nodes := send("GET", "/v1/nodes")) < 2:
    assert time.monotonic() < deadline, "the second node did not join"
    time.sleep(0.05)
volume = call("PUT", "/v1/volume/host/create", {"Volume": {"Name": "data", "NodeID": nodes[0]["ID"]}})
SUBJECTS["id"] = volume["Volume"]["ID"]
call("PUT", "/v1/volume/host/{id}/move", {"NodeID": nodes[1]["ID"]})

unit = {"desiredState": "inactive", "options": [{"section": "Service", "name": "ExecStart", "value": "/bin/true"}]}
call("PUT", "/fleet/v1/units/{unit}", unit)

for pattern, methods in DOCUMENT["paths"].items():
    for method, operation in methods.items():
        parts = [operation.get("requestBody", {}), operation["responses"].get("2XX", {})]
        schemas = [media.get("schema") for part in parts for media in part.get("content", {}).values()]
        assert all(schemas), f"{method} {pattern} has a body without a schema"

# A stream does not end, and these two need an issuer in the settings and a unit that runs.
SKIPPED = ["/.well-known/openid-configuration", "/fleet/v1/state/{unit}"]
reads = {pattern: methods["get"] for pattern, methods in DOCUMENT["paths"].items() if "get" in methods}
answers = {pattern: operation["responses"].get("2XX", {}) for pattern, operation in reads.items()}
described = [
    pattern
    for pattern, answer in answers.items()
    if schema_of(answer) and "x-server-frames" not in answer and pattern not in SKIPPED
]
assert len(described) > 80, described
for pattern in described:
    call("GET", pattern)
call("PUT", "/v1/node/{node}/drain", {"DrainSpec": {"Deadline": 3600 * 10**9}})
call("GET", "/v1/node/{node}/drain")
call("DELETE", "/v1/job/{job}")

try:
    call("PUT", "/v1/validate/job", {"Job": {**job, "Priority": "high"}})
except AssertionError:
    pass
else:
    raise SystemExit("the job's schema takes a text for a number")
