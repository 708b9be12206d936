"""`ASYNCPOOL_COMPILE=1 pip install .` compiles the hot modules with mypyc. It is optional."""

import os
from glob import glob

from setuptools import setup

# The rest stays Python: what users subclass or inspect, and the coroutines that wrap their jobs.
HOT = (
    "attempts dispatcher engine histogram intake job map group meter planning scope shutdown worker"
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
        paths += sorted(glob("asyncpool/scheduling/[a-z]*.py"))
        flags = ["--config-file=", "--follow-imports=silent", "--ignore-missing-imports"]
        setup(ext_modules=mypycify([*flags, *paths], group_name="asyncpool"))
