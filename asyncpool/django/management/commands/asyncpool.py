"""`manage.py asyncpool ...` is the `asyncpool` command, with the app and the store filled in."""

import sys
from argparse import REMAINDER, ArgumentParser
from contextlib import redirect_stdout
from functools import partial
from typing import Any, Final

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError
from django.db import connections

from asyncpool import _cli
from asyncpool.django._backend import Backend, app_of
from asyncpool.django._framework import tasks

_COMMANDS: Final = "worker, status, failed, migrate, or any other of the asyncpool command"


class Command(BaseCommand):
    help = "Run and steer tasks. `manage.py asyncpool worker --help` lists a command's options."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--backend", default="default", help="its alias in TASKS")
        parser.add_argument("words", nargs=REMAINDER, metavar="COMMAND", help=_COMMANDS)

    def handle(self, *_: object, backend: str, words: list[str], **given: Any) -> None:
        parser = _cli.parser("manage.py asyncpool", takes_app=False)
        options, rest = parser.parse_known_args(words)
        # Django reads --settings and --pythonpath wherever they stand.
        if unknown := self.create_parser("manage.py", "asyncpool").parse_args(rest).words:
            parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        try:
            if not isinstance(found := tasks.task_backends[backend], Backend):
                raise CommandError(f"TASKS[{backend!r}] is not asyncpool.django.Backend")
            options.app, options.url = partial(app_of, backend), options.url or found.url
        except ImproperlyConfigured as error:
            raise CommandError(error) from None
        connections.close_all()  # any that the checks have opened
        with redirect_stdout(given.get("stdout") or sys.stdout):
            _cli.run(options)
