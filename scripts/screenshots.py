#!/usr/bin/env python3
"""Makes the README's screenshot, of a development agent with simulated nodes. It needs chromium and chromedriver.

Usage: scripts/screenshots.py [--binary target/release/drover] [--all FOLDER]

With --all, every page is also saved there: light, dark and at a phone's width.
"""

import argparse
import base64
import json
import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
Json = Any

SETTINGS = """
name = "workbench"
log_level = "error"
ports {{
  http = {http}
  rpc  = {rpc}
}}
consul {{ enabled = false }}
client {{
  network_interface = "lo"
  cpu_total_compute = 8000
  memory_total_mb   = 16384
  meta {{ rack = "r1" }}
  options {{ "driver.allowlist" = "raw_exec" }}
}}
"""

CONTAINER = """job "{name}" {{
  type = "{kind}"
{rules}
  group "{name}" {{
    count = {count}

    network {{
      port "http" {{}}
    }}

    service {{
      name     = "{name}"
      provider = "nomad"
      port     = "http"
    }}

    task "server" {{
      driver = "docker"

      config {{
        image = "{name}:{tag}"
      }}

      resources {{
        cpu    = {cpu}
        memory = {memory}
      }}
    }}
  }}
}}
"""

SCRIPT = """job "{name}" {{
  {head}

  constraint {{
    attribute = "${{node.unique.name}}"
    value     = "workbench"
  }}

  task "main" {{
    driver = "raw_exec"

    config {{
      command = "/bin/sh"
      args    = ["-c", {script}]
    }}
  }}
}}
"""

QUICK = '\n  update {\n    min_healthy_time = "100ms"\n    max_parallel     = 10\n  }\n'
CANARY = QUICK.replace("  }", "    canary           = 1\n  }")
IN_ONE_RACK = '\n  constraint {\n    attribute = "${meta.rack}"\n    value     = "r0"\n  }\n'


def container(name: str, count: int, cpu: int, memory: int, rules: str = QUICK, tag: str = "1.4") -> str:
    kind = "service" if count else "system"
    return CONTAINER.format(name=name, kind=kind, rules=rules, count=count or 1, cpu=cpu, memory=memory, tag=tag)


def script(name: str, head: str, text: str) -> str:
    return SCRIPT.format(name=name, head=head, script=json.dumps(text))


JOBS = [
    container("postgres", 2, 2500, 8192),
    container("search", 3, 1500, 4096),
    container("storefront", 6, 1200, 1536),
    container("checkout", 4, 800, 1024, CANARY),
    container("log-shipper", 0, 200, 256, ""),
    container("warehouse", 1, 2000, 15360, IN_ONE_RACK),
    script("mailer", QUICK.strip(), 'while sleep 0.2; do n=$((n+1)); echo "$(date +%T) sent message $n"; done'),
    script("invoices", 'type = "batch"\n  parameterized {\n    meta_optional = ["month"]\n  }', "true"),
]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def until(probe: Callable[[], Json]) -> Json:
    for _ in range(600):
        with suppress(OSError, subprocess.CalledProcessError):
            if answer := probe():
                return answer
        time.sleep(0.1)
    raise TimeoutError


def background(stack: ExitStack, command: list[str], env: dict[str, str]) -> None:
    process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
    stack.callback(process.wait)
    stack.callback(process.terminate)


class Demo:
    """A small cluster with something of everything in it."""

    def __init__(self, stack: ExitStack, binary: str, dir: Path) -> None:
        http, rpc = free_port(), free_port()
        self.binary, self.url = binary, f"http://127.0.0.1:{http}"
        self.env = {"HOME": str(dir), "PATH": os.environ["PATH"], "DROVER_ADDR": self.url}
        (dir / "agent.hcl").write_text(SETTINGS.format(http=http, rpc=rpc))
        background(stack, [binary, "agent", "-dev", f"-config={dir / 'agent.hcl'}"], self.env)
        joining = {"DROVER_CLIENT_INTRO_TOKEN": until(lambda: self.run("node", "intro", "create")).strip()}
        sizes = ["-nodes=7", "-racks=2", "-cpu=8000", "-memory=16384"]
        background(stack, [binary, "simulate", f"-servers=127.0.0.1:{rpc}", *sizes], joining)
        until(lambda: len(self.listed("node", "status")) == 8)
        self.run("operator", "scheduler", "set-config", "-scheduler-algorithm=spread")
        for text in JOBS:
            self.run("job", "run", "-detach", "-", stdin=text)
        until(
            lambda: all(
                deployment["Status"] != "running"
                for deployment in self.listed("deployment", "list")
                if deployment["JobID"] == "checkout"
            )
        )
        self.run("job", "run", "-detach", "-", stdin=container("checkout", 4, 800, 1280, CANARY, "1.5"))
        for _ in range(6):
            self.run("job", "dispatch", "-detach", "invoices")
        self.run("var", "put", "nomad/jobs/mailer", "relay=mail.example")

    def run(self, *words: str, stdin: str = "") -> str:
        command = [self.binary, *words]
        return subprocess.run(command, env=self.env, input=stdin, capture_output=True, text=True, check=True).stdout

    def listed(self, *words: str) -> Json:
        return json.loads(self.run(*words, "-json"))

    def pages(self) -> list[str]:
        alloc = until(lambda: self.listed("job", "allocs", "mailer"))[0]
        paths = [
            "",
            "/jobs",
            "/jobs/checkout",
            "/jobs/checkout/versions",
            "/jobs/checkout/definition",
            "/jobs/invoices",
        ]
        paths += ["/jobs/warehouse", "/jobs/warehouse/why", "/jobs/search/why", "/run", "/search?q=s"]
        paths += [f"/allocations/{alloc['ID']}{tab}" for tab in ("", "/logs", "/fs", "/exec")]
        paths += ["/clients", f"/clients/{alloc['NodeID']}", "/services", "/services/search", "/variables"]
        return [*paths, "/variables/var/nomad/jobs/mailer", "/servers", "/tokens", "/sign-in"]


class Browser:
    def __init__(self, stack: ExitStack, dir: Path) -> None:
        port = free_port()
        self.session = f"http://127.0.0.1:{port}/session"
        background(stack, ["chromedriver", f"--port={port}"], {"HOME": str(dir), "PATH": os.environ["PATH"]})
        offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*"]
        options = {"goog:chromeOptions": {"args": ["--headless", "--no-sandbox", "--hide-scrollbars", *offline]}}
        self.session += "/" + until(lambda: self.request("", {"capabilities": {"alwaysMatch": options}}))["sessionId"]
        stack.callback(self.request, "", {}, "DELETE")

    def request(self, path: str, body: Json, method: str = "POST") -> Json:
        request = urllib.request.Request(self.session + path, json.dumps(body).encode(), method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)["value"]

    def devtools(self, command: str, **parameters: Json) -> Json:
        return self.request("/goog/cdp/execute", {"cmd": command, "params": parameters})

    def run(self, script: str) -> Json:
        return self.request("/execute/sync", {"script": script, "args": []})

    def open(self, url: str) -> None:
        self.request("/url", {"url": url})
        # Widgets fetch what they show.
        time.sleep(1)

    def save(self, path: Path, theme: str, width: int, scale: float = 1) -> None:
        """The whole of the page."""
        self.devtools("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": theme}])
        screen = {"width": width, "deviceScaleFactor": scale, "mobile": False}
        self.devtools("Emulation.setDeviceMetricsOverride", height=700, **screen)
        height = self.run("return document.documentElement.scrollHeight")
        self.devtools("Emulation.setDeviceMetricsOverride", height=height, **screen)
        path.write_bytes(base64.b64decode(self.devtools("Page.captureScreenshot")["data"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", default=str(ROOT / "target/release/drover"))
    parser.add_argument("--all", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    with ExitStack() as stack:
        dir = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        demo, browser = Demo(stack, args.binary, dir), Browser(stack, dir)
        browser.open(demo.run("ui", "-show-url").strip())
        until(lambda: browser.run("return document.querySelector('#map')"))
        browser.open(f"{demo.url}/ui?by=meta.rack")
        browser.save(ROOT / "docs/overview.png", "light", 1320, scale=1.5)
        for path in demo.pages() if args.all else []:
            browser.open(f"{demo.url}/ui{path}")
            name = "-".join(re.findall(r"\w+", re.sub(r"[0-9a-f-]{36}", "one", path))) or "overview"
            args.all.mkdir(parents=True, exist_ok=True)
            for look, theme, width in (("light", "light", 1320), ("dark", "dark", 1320), ("phone", "light", 390)):
                browser.save(args.all / f"{name}.{look}.png", theme, width)


if __name__ == "__main__":
    main()
