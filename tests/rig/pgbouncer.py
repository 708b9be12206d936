"""A real PgBouncer on loopback, in transaction mode."""

import os
import shutil
import socket
import subprocess
import time

from tests.rig.postgres import unprivileged_folder
from tests.rig.servers import unused_port

PGBOUNCER = shutil.which(
    "pgbouncer", path=f"{os.environ.get('PATH', os.defpath)}{os.pathsep}/usr/sbin"
)

_CONFIG = """
[databases]
* = host=127.0.0.1 port={server_port}

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users.txt
pool_mode = transaction
"""


class PgBouncer:
    """Starts at once in front of a `Postgres`, and keeps its port until `remove`.

    Keywords are its settings. It refuses to run as root, so it has a directory of its own.
    """

    def __init__(self, postgres, **settings):
        if PGBOUNCER is None:
            raise RuntimeError("no pgbouncer: install it")
        self.folder, self._as_owner = unprivileged_folder("pgbouncer")
        self.port = unused_port()
        self.url = postgres.url.replace(f":{postgres.port}/", f":{self.port}/")
        config = _CONFIG.format(server_port=postgres.port, port=self.port)
        config += "".join(f"{name} = {value}\n" for name, value in settings.items())
        (self.folder / "pgbouncer.ini").write_text(config)
        (self.folder / "users.txt").write_text('"rig" ""\n')
        self._log = self.folder / "pgbouncer.log"
        self.start()

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [PGBOUNCER, "pgbouncer.ini"], stdout=log, stderr=log, **self._as_owner
            )
        give_up_at = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < give_up_at:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.01)
        self.kill()
        raise RuntimeError(f"PgBouncer did not start:\n{self.log()[-2000:]}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def remove(self):
        self.kill()
        shutil.rmtree(self.folder)

    def log(self):
        return self._log.read_text(errors="replace")
