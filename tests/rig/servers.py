"""Real NATS servers on loopback, alone or as a cluster."""

import os
import random
import re
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

NATS_SERVER = os.environ.get("NATS_SERVER") or shutil.which(
    "nats-server", path=f"{os.environ.get('PATH', os.defpath)}{os.pathsep}/usr/sbin"
)

# Below the ephemeral range, so that no outgoing connection takes a port while its server is down.
_PORTS = iter(random.SystemRandom().sample(range(10_000, 32_000), 22_000))


def unused_port():
    for port in _PORTS:
        with socket.socket() as listener, suppress(OSError):
            listener.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no port is free")


class Server:
    """Starts at once, and keeps its port and its store across restarts.

    `config` is extra top-level configuration, and `jetstream` goes inside that block.
    `jetstream=None` turns JetStream off. `binary` is used in place of `NATS_SERVER`.
    """

    def __init__(self, folder, *arguments, config="", jetstream="", name=None, binary=None):
        folder = Path(folder).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        binary = binary or NATS_SERVER
        if binary is None:
            raise RuntimeError("no nats-server: install it, or set NATS_SERVER to its path")
        self.name = name
        self.port = unused_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.store = folder / "store"
        banner = subprocess.check_output([binary, "--version"], text=True)
        self.version = tuple(map(int, re.search(r"(\d+)\.(\d+)\.(\d+)", banner).groups()))
        lines = [f"listen: 127.0.0.1:{self.port}", config]
        if name is not None:
            lines.append(f'server_name: "{name}"')
        if jetstream is not None:
            lines += ["jetstream {", f'store_dir: "{self.store}"', jetstream, "}"]
        self.config_file = folder / "server.conf"
        self.config_file.write_text("\n".join(lines) + "\n")
        self._log = folder / "server.log"
        self._command = [binary, "--config", self.config_file, *arguments]
        self.start()

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        give_up_at = time.monotonic() + 60
        try:
            while self.process.poll() is None and time.monotonic() < give_up_at:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                        return
                time.sleep(0.01)
            raise RuntimeError(f"nats-server did not start:\n{self.log()[-2000:]}")
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        self.thaw()  # a frozen process does not act on SIGTERM
        try:
            self.process.wait(30)
        finally:
            self.kill()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def log(self):
        return self._log.read_text(errors="replace")


def three_nodes(folder, *arguments, config="", **options):
    """Servers named n0, n1 and n2. They may not have formed their cluster yet."""
    ports = [unused_port() for _ in range(3)]
    servers = []
    with ExitStack() as on_failure:
        for number, port in enumerate(ports):
            routes = ", ".join(f'"nats://127.0.0.1:{other}"' for other in ports if other != port)
            # Without no_advertise, a client would learn the ports behind its proxies.
            cluster = (
                f"cluster {{\nname: rig\nlisten: 127.0.0.1:{port}\n"
                f"routes: [{routes}]\nno_advertise: true\n}}\n{config}"
            )
            name = f"n{number}"
            server = Server(Path(folder, name), *arguments, config=cluster, name=name, **options)
            on_failure.callback(server.kill)
            servers.append(server)
        on_failure.pop_all()
    return servers
