"""Real Dask processes on loopback, for tests and benchmarks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.conftest import ROOT
from tests.workers.helpers import wait_for

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Dask:
    """A scheduler and its workers, started as the manual says."""

    def __init__(self, folder, tls=None):
        self.folder, self.processes, self.options = Path(folder), {}, []
        if tls:
            self.options = ["--protocol", "tls", "--tls-ca-file", tls.ca]
            self.options += ["--tls-cert", tls.cert, "--tls-key", tls.key]
        self.contact = self.folder / "scheduler.json"
        self.contact.unlink(missing_ok=True)
        self._start("scheduler", ["scheduler", "--port", "0"], {})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill(name)

    @property
    def address(self):
        wait_for(lambda: self.contact.exists() and self.contact.read_text().endswith("}"))
        return json.loads(self.contact.read_text())["address"]

    def add(self, name, **environment):
        options = ["--name", name, "--no-nanny", "--nthreads", "1", "--memory-limit", "0"]
        self._start(name, ["worker", *options, "--local-directory", self.folder], environment)

    def wait_for_workers(self):
        logs = [self.folder / f"{name}.log" for name in self.processes if name != "scheduler"]
        wait_for(lambda: all("Registered to" in log.read_text() for log in logs), seconds=90)

    def engines(self, name):
        family = psutil.Process(self.processes[name].pid).children()
        return [process for process in family if "workers.child" in str(process.cmdline())]

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def _start(self, name, arguments, environment):
        command = [sys.executable, "-P", "-m", "dask", *arguments, *LOOPBACK, *self.options]
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [*command, "--scheduler-file", self.contact],
                env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
                stdout=log,
                stderr=log,
            )
