"""Fills `page.md` with a run's tables, and says what they were measured on."""

import platform
import re
import sqlite3
import subprocess
from importlib.metadata import version
from os import cpu_count
from pathlib import Path

from tests.rig.postgres import POSTGRES_BIN
from tests.rig.servers import NATS_SERVER

PACKAGES = (
    *("uvloop", "aiohttp", "aiojobs", "asyncio-pool", "aiometer", "aiomultiprocess"),
    *("pgqueuer", "procrastinate", "huey", "taskiq", "saq", "streaq"),
)


def setting():
    def printed(pattern, *command):
        return re.search(pattern, subprocess.check_output(command, text=True))[1]

    number = r"(\d+\.[\d.]+)"
    programs = {
        "CPython": platform.python_version(),
        "SQLite": sqlite3.sqlite_version,
        "PostgreSQL": printed(number, Path(POSTGRES_BIN, "postgres"), "--version"),
        "NATS": printed(number, NATS_SERVER, "--version"),
        "Redis": printed(number, "redis-server", "--version"),
    } | {name: version(name) for name in PACKAGES}
    processor = printed(r"Model name: *(.*)", "lscpu")
    return (
        f"The machine has {cpu_count()} {processor} cores ({platform.machine()}). It ran "
        + ", ".join(f"{name} {each}" for name, each in programs.items())
        + "."
    )


def write(tables, path):
    parts = tables | {"Setting": setting()}
    template = Path(__file__).with_suffix(".md").read_text()
    path.write_text(re.sub(r"\{\{(.*)\}\}", lambda slot: parts.pop(slot[1]), template))
    assert not parts, f"page.md has no place for {list(parts)}"
