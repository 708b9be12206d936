"""A Django app, and a backend for `django.tasks` that keeps jobs in Django's own database.

_framework   `django.tasks`, or its backport
_database    the URL of a database in Django's settings
_results     a stored job as a `TaskResult`
_backend     enqueueing tasks, and running them
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncpool.django._backend import Backend

__all__ = ["Backend"]


def __getattr__(name: str) -> object:
    """Late, as the app's migration is of use without `django.tasks` too."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from asyncpool.django._backend import Backend

    return Backend
