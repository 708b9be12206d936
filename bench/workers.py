"""A worker of durable jobs, as a process of its own."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager


@contextmanager
def worker_process(app, url, workers):
    command = [sys.executable, "-P", "-m", "asyncpool", "worker", app]
    command += ["--url", url, f"--workers={workers}"]
    # Away from the checkout, which the command would put first on its path.
    with tempfile.TemporaryDirectory() as folder:
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
            try:
                yield
            finally:
                process.kill()
