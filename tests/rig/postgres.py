"""A real PostgreSQL server on loopback."""

import glob
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.rig.servers import unused_port

# POSTGRES_BIN names the directory of another version.
_INITDB = shutil.which("initdb", path=os.environ.get("POSTGRES_BIN")) or max(
    glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None
)
POSTGRES_BIN = _INITDB and Path(_INITDB).resolve().parent


def unprivileged_folder(name):
    """A new directory for a server, and the options of `Popen` that run it there, not as root."""
    folder = Path(tempfile.mkdtemp(prefix=f"asyncpool-{name}-"))
    if os.geteuid() != 0:
        return folder, {"cwd": folder}
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    owner = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    return folder, {"cwd": folder, **owner}


class Postgres:
    """Starts at once, and keeps its port and its data until `remove`.

    Keywords are server settings. It refuses to run as root, so it has a directory of its own.
    """

    def __init__(self, standby_of=None, **settings):
        if POSTGRES_BIN is None:
            raise RuntimeError("no PostgreSQL: install it, or set POSTGRES_BIN to its programs")
        self.folder, self._as_owner = unprivileged_folder("postgres")
        self.port = unused_port()
        self.url = f"postgresql://rig@127.0.0.1:{self.port}/postgres"
        self.data = self.folder / "data"
        making = ["--no-sync", "--auth=trust", "--username=rig", "--encoding=UTF8", "--locale=C"]
        if standby_of is None:
            self._run("initdb", *making, self.data).check_returncode()
        else:
            copying = ["--no-sync", "--checkpoint=fast", "-R", "--dbname", standby_of.url]
            self._run("pg_basebackup", *copying, "-D", self.data).check_returncode()
        self.version = (self.data / "PG_VERSION").read_text().strip()
        place = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        self._command = [POSTGRES_BIN / "postgres", "-D", self.data]
        self._command += [f"--{name}={value}" for name, value in (place | settings).items()]
        self._log = self.folder / "server.log"
        self.start()

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, **self._as_owner)
        give_up_at = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < give_up_at:
            if self._run("pg_isready", "--dbname", self.url).returncode == 0:
                return
            time.sleep(0.02)
        self.kill()
        raise RuntimeError(f"PostgreSQL did not start:\n{self.log()[-2000:]}")

    def sql(self, statement):
        done = self._run("psql", "--no-psqlrc", "-At", "--dbname", self.url, "-c", statement)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def kill(self):
        family = self._signal(signal.SIGKILL)
        self.process.wait()
        for process in family:  # the next start is refused while any has the shared memory
            with suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.005)

    def stop(self):
        self.process.send_signal(signal.SIGINT)  # a fast shutdown
        self.thaw()
        try:
            self.process.wait(30)
        finally:
            self.kill()

    def freeze(self):
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def remove(self):
        self.process.send_signal(signal.SIGQUIT)  # which, unlike a kill, frees its shared memory
        self.thaw()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.kill()
        shutil.rmtree(self.folder)

    def log(self):
        return self._log.read_text(errors="replace")

    def _signal(self, number):
        if self.process.poll() is not None:
            return []
        self.process.send_signal(signal.SIGSTOP)  # so that it starts no further child
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(self.process.pid).children()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.send_signal(number)
            self.process.send_signal(number)
            return children
        return []

    def _run(self, program, *arguments):
        command = [POSTGRES_BIN / program, *arguments]
        return subprocess.run(command, capture_output=True, text=True, **self._as_owner)
