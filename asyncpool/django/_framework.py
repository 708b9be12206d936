"""`django.tasks`, or before Django 6 its backport, which has the same names."""

from importlib import import_module
from typing import Any, Final

import django

_PACKAGE: Final = "django.tasks" if django.VERSION >= (6,) else "django_tasks"

try:
    tasks: Any = import_module(_PACKAGE)
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("before Django 6, tasks need: pip install django-tasks") from error
base: Any = import_module(f"{_PACKAGE}.base")
exceptions: Any = import_module(f"{_PACKAGE}.exceptions")
signals: Any = import_module(f"{_PACKAGE}.signals")
BaseTaskBackend: Any = import_module(f"{_PACKAGE}.backends.base").BaseTaskBackend
normalize_json: Any = base.normalize_json
