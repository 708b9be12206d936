"""`ASYNCPOOL_COMPILE=1 pip install .` compiles the hot modules with mypyc. It is optional."""

import os
from glob import glob

from setuptools import setup

# The rest stays Python: what users subclass or inspect, and the coroutines that wrap their jobs.
HOT = (
    "_core/attempts _core/dispatcher _core/engine _core/histogram _core/admission _core/job "
    "_core/meter _core/maker _core/shutdown _core/worker _api/stream _api/group _api/scope"
)

if os.environ.get("ASYNCPOOL_COMPILE") != "1":
    setup()
else:
    try:
        from mypyc.build import mypycify
    except ImportError:
        setup(setup_requires=["mypy>=2.5", "anyio", "structlog"])  # pip installs these, then reruns
    else:
        paths = [f"asyncpool/{name}.py" for name in HOT.split()]
        paths += sorted(glob("asyncpool/_scheduling/[a-z]*.py"))
        flags = ["--config-file=", "--follow-imports=silent", "--ignore-missing-imports"]
        setup(ext_modules=mypycify([*flags, *paths], group_name="asyncpool"))
