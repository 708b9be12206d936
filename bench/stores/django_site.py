"""Django's settings, for a backend and a store that the environment names."""

import os
from urllib.parse import urlsplit

_url = urlsplit(os.environ["BENCH_URL"])
if _url.scheme == "sqlite":
    _options = {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode = WAL"}
    _database = {"NAME": _url.path[1:], "OPTIONS": _options}
else:
    _database = {"NAME": _url.path[1:], "USER": _url.username}
    _database |= {"HOST": _url.hostname, "PORT": _url.port}
_database["ENGINE"] = f"django.db.backends.{_url.scheme.replace('sqlite', 'sqlite3')}"
_database["CONN_MAX_AGE"] = int(os.environ["BENCH_CONN_MAX_AGE"])
_app = os.environ["BENCH_BACKEND"].removesuffix(".Backend").partition(".backend.")[0]

SECRET_KEY, DATABASES, INSTALLED_APPS = "bench", {"default": _database}, [_app]
TASKS = {"default": {"BACKEND": os.environ["BENCH_BACKEND"]}}
