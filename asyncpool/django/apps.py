"""The app's label, which would otherwise be "django"."""

from django.apps import AppConfig


class AsyncpoolConfig(AppConfig):
    name = "asyncpool.django"
    label = "asyncpool"
