"""`manage.py asyncpool ...` is the `asyncpool` command, with the app and the store filled in."""

from argparse import REMAINDER, ArgumentParser
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError
from django.db import connections

from asyncpool import _cli
from asyncpool.django._backend import Backend, app_of
from asyncpool.django._framework import tasks


class Command(BaseCommand):
    help = "Run and steer tasks: worker, status, show, cancel, pause, resume, purge or failed."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--backend", default="default", help="its alias in TASKS")
        parser.add_argument("words", nargs=REMAINDER, metavar="COMMAND ...")

    def handle(self, *_: object, backend: str, words: list[str], **__: Any) -> None:
        options = _cli.parser("manage.py asyncpool", takes_app=False).parse_args(words)
        try:
            if not isinstance(found := tasks.task_backends[backend], Backend):
                raise CommandError(f"TASKS[{backend!r}] is not asyncpool.django.Backend")
            options.app, options.url = partial(app_of, backend), options.url or found.url
        except ImproperlyConfigured as error:
            raise CommandError(error) from None
        connections.close_all()  # any that the checks have opened
        _cli.run(options)
