"""Reads a PostgreSQL URL as libpq, SQLAlchemy and the hosting services write it."""

import re
from typing import Final, NamedTuple
from urllib.parse import parse_qsl, unquote

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from asyncpool.distributed.errors import BrokerError

_URL: Final = re.compile(r"postgresql://(?:([^:/?#]*)(?::([^/?#]*))?@)?([^@?#]*)(?:\?([^#]*))?")
_RENAMED: Final = {
    "database": "dbname",
    "ssl": "sslmode",
    "timeout": "connect_timeout",
    "schema": "search_path",
    "currentSchema": "search_path",
}
# These steer the application's own driver or pool.
_NOT_FOR_US: Final = re.compile(
    r"(prepared_)?statement_cache_size|max_cache\w+|prepare_threshold|command_timeout"
    r"|async_fallback|pgbouncer|supa|connection_limit|pool(_\w+)?|max_overflow"
    r"|conn_max_age|conn_health_checks|atomic_requests|disable_server_side_cursors"
)
_SSL_MODES: Final = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
_PER_HOST: Final = ("host", "hostaddr", "port")


class Host(NamedTuple):
    name: str
    conninfo: str
    connect_timeout: float  # or 0


def parse(url: str) -> tuple[str, list[Host], dict[str, str]]:
    """Where it leads, with no secret; the hosts to try; and the server's settings in it."""
    try:
        options, settings = _options_in(url)
        hosts = _hosts_in(options)
    except (ValueError, psycopg.Error):
        raise BrokerError(
            "cannot connect to PostgreSQL: the URL is not valid. "
            "In a password, write / ? and # as %2F %3F and %23"
        ) from None
    return f"{','.join(x.name for x in hosts)}/{options.get('dbname', '')}", hosts, settings


def _options_in(url: str) -> tuple[dict[str, str], dict[str, str]]:
    if (found := _URL.fullmatch(url)) is None:
        raise ValueError
    user, password, where, query = found.groups("")
    if "@" in query and "/" not in where:  # then `where` is the start of a password
        raise ValueError
    options = {k: str(v) for k, v in conninfo_to_dict(f"postgresql://{where}").items()}
    options |= {"user": unquote(user), "password": unquote(password)}
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    settings, hosts = {}, []
    for name, value in parse_qsl(query, strict_parsing=True):
        if (name := _RENAMED.get(name, name)) == "sslmode":
            options[name] = _SSL_MODES.get(value.lower(), value.replace("_", "-"))
        elif name == "host":
            hosts.append(value)
        elif name in known:
            options[name] = value
        elif not _NOT_FOR_US.fullmatch(name):
            settings[name] = value
    if hosts:
        options["host"] = ",".join(hosts)
    if any(re.fullmatch(r"[^:/]+:\d+", host) for host in hosts):  # SQLAlchemy's host=a:1&host=b:2
        listed = conninfo_to_dict(f"postgresql://{options['host']}")
        options |= {name: str(value) for name, value in listed.items()}
    return {name: value for name, value in options.items() if value}, settings


def _hosts_in(options: dict[str, str]) -> list[Host]:
    """A standby is passed over, as it would not know the latest jobs."""
    lists = {name: options[name].split(",") for name in _PER_HOST if name in options}
    count, hosts = max(map(len, lists.values()), default=1), []
    if not re.fullmatch(r"[\d,]*", options.get("port", "")):
        raise ValueError
    shared = {"target_session_attrs": "primary", **options}
    timeout = max(float(shared.pop("connect_timeout", 0)), 0)
    for values in zip(*(x * count if len(x) == 1 else x for x in lists.values()), strict=True):
        own = dict(zip(lists, values, strict=True))
        name = ":".join(filter(None, (own.get("host") or own.get("hostaddr"), own.get("port"))))
        hosts.append(Host(name, make_conninfo("", **shared | own), timeout))
    return hosts or [Host("", make_conninfo("", **shared), timeout)]
