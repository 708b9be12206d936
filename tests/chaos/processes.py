"""The child processes of a run: workers, producers and one-off clients."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.chaos import load
from tests.chaos.rules import plan
from tests.chaos.waiting import within

CHECKOUT = Path(__file__).parents[2]


class Child:
    """One role, filled by one process at a time. What it should not do goes in `problems`."""

    def __init__(self, name, command, folder, environment, ledger):
        self.name = name
        self.problems = []
        self.output = folder / f"{name}.out"
        self._log = folder / f"{name}.log"
        self._command = command
        self._folder = folder
        self._environment = environment
        self._ledger = ledger
        self._process = None
        self._should_run = False

    @property
    def pid(self):
        return self._process.pid

    @property
    def running(self):
        return self._process is not None and self._process.poll() is None

    def start(self):
        with self.output.open("a") as output, self._log.open("a") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self._folder, env=self._environment, stdout=output, stderr=log
            )
        self._should_run = True

    async def start_until_ready(self):
        earlier = len(self._ledger.read("ready"))
        self.start()

        def ready_or_dead():
            announcements = self._ledger.read("ready")[earlier:]
            return {"pid": self.pid} in announcements or not self.running

        if not await within(60, ready_or_dead):
            self.problems.append(f"{self.name} was not ready in 60 s")

    def send(self, number):
        self._process.send_signal(number)

    def terminate(self, number=signal.SIGTERM):
        self._expect_exit()
        self.send(number)

    def kill(self):
        self._expect_exit()
        if self.running:
            self._process.kill()
            self._process.wait()

    async def finish(self, seconds):
        """Wait for a clean exit, and kill the process if none comes."""
        self._should_run = False
        if not await within(seconds, lambda: not self.running):
            self.problems.append(f"{self.name} did not finish in {seconds:.0f} s")
            self.kill()
        elif self._process.returncode:
            self.problems.append(f"{self.name} ended with {self._last_words()}")

    def _expect_exit(self):
        if self._should_run and not self.running:
            self.problems.append(f"{self.name} exited by itself with {self._last_words()}")
        self._should_run = False

    def _last_words(self):
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"code {self._process.returncode}: {last_line[:200]}"


class Fleet:
    """A context manager that leaves no child alive."""

    def __init__(self, store, folder, ledger, options):
        code = folder / "code"
        # A copy, so that a restarted worker does not pick up an edit made during the run.
        shutil.copytree(CHECKOUT / "asyncpool", code / "asyncpool")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, (code, CHECKOUT))),
            "CHAOS_APP_OPTIONS": json.dumps(store.app_options),
            "CHAOS_RULES": json.dumps([store.rules, options.without]),
        }
        app = "tests.chaos.rules.app:app"
        slots = load.SLOTS + sum(lane.slots for lane in plan.lanes_for(store.rules).values())
        self._children = []

        def child(name, *arguments):
            command = [sys.executable, "-P", "-m", *arguments]
            self._children.append(Child(name, command, folder, environment, ledger))
            return self._children[-1]

        settings = f"--workers={slots}", f"--lease={load.LEASE}", "--grace=2"
        self.workers = [
            child(f"worker{n}", "asyncpool", "worker", app, "--url", store.url, *settings)
            for n in range(load.WORKERS)
        ]
        seed, delay = str(options.seed), str(load.longest_delay(options.seconds))
        self.producers = [
            child(f"producer{n}", "tests.chaos.producer", store.url, f"producer{n}", seed, delay)
            for n in range(load.PRODUCERS)
        ] + [
            child(f"ruled{n}", "tests.chaos.rules.producer", store.url, f"ruled{n}", seed)
            for n in range(plan.PRODUCERS)
        ]
        self.reader = child("reader", "tests.chaos.reader", store.url)
        self.failed_list = child("failed", "asyncpool", "failed", app, "--url", store.url)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for child in self._children:
            child.kill()

    @property
    def problems(self):
        return [problem for child in self._children for problem in child.problems]
