"""The URL that an application already has: its options, its hosts, its TLS and its search path."""

import asyncio
import shutil
import socket
import subprocess
import uuid

import pytest

from asyncpool.distributed import BrokerError
from tests.distributed.conftest import sql, until
from tests.distributed.test_control import Shop
from tests.rig.postgres import Postgres

pytestmark = pytest.mark.one_real_loop


async def test_the_spellings_of_other_libraries_lead_to_one_store(shared_postgres, postgres_url):
    shop, port, schema = Shop(), shared_postgres.port, postgres_url.rpartition("=")[2]
    there = f"rig@127.0.0.1:{port}/postgres?search_path={schema}"
    urls = [
        f"postgres://{there}&pgbouncer=true&connection_limit=1&sslmode=",
        f"postgis://{there}&conn_max_age=600&application_name=me@home",
        f"postgresql+asyncpg://{there}&ssl=disable&prepared_statement_cache_size=0&timeout=5",
        f"postgresql+psycopg://{there}&connect_timeout=5&channel_binding=prefer&keepalives=1",
        f"postgresql+psycopg2://rig@/postgres?host=127.0.0.1:{port}&host=127.0.0.1:{port}"
        f"&options=-csearch_path%3D{schema}",
        f"postgresql://rig@/postgres?host=127.0.0.1&port={port}&schema={schema}&ssl=false",
    ]
    for count, url in enumerate(urls):
        async with shop.app.connect(url) as cluster:
            assert (await cluster.stats()).lanes["default"].ready == count
            await cluster.submit(shop.mark, "")


async def test_sqlalchemys_spelling_of_a_file(sqlite_url):
    url = sqlite_url.replace(":", "+aiosqlite:", 1) + "?check_same_thread=false&timeout=20"
    async with (shop := Shop()).app.connect(url) as cluster:
        await cluster.submit(shop.mark, "")
    assert await sql(sqlite_url, "SELECT count(*) FROM asyncpool_jobs") == [(1,)]


async def test_tables_that_the_connection_can_see_are_used(postgres_url):
    shop, first = Shop(), f"first_{uuid.uuid4().hex}"
    url = postgres_url.replace("search_path=", f"search_path={first},")
    for count in range(2):
        async with shop.app.connect(url) as cluster:
            assert (await cluster.stats()).lanes["default"].ready == count
            await cluster.submit(shop.mark, "")
        await sql(postgres_url, f"CREATE SCHEMA IF NOT EXISTS {first}")


async def test_it_finds_the_primary_before_and_after_a_promotion(own_postgres):
    shop, standby = Shop(), Postgres(standby_of=own_postgres)
    try:
        own_postgres.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        own_postgres.sql("SELECT pg_reload_conf()")
        with pytest.raises(BrokerError, match="standby"):
            async with shop.app.connect(standby.url):
                pass
        with socket.create_server(("127.0.0.1", 0)) as silent:
            ports = silent.getsockname()[1], standby.port, own_postgres.port
            hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
            url = f"postgresql://rig@{hosts}/postgres?connect_timeout=1"
            async with shop.app.connect(url, workers=2) as cluster:
                running = await cluster.submit(shop.hold, "held")
                await until(lambda: shop.started)
                own_postgres.kill()
                during = asyncio.create_task(cluster.run(shop.mark, "during"))
                await asyncio.to_thread(standby.sql, "SELECT pg_promote()")
                shop.go.set()
                assert (await running, await during) == (None, "during")
        assert shop.started == ["held", "during"]
    finally:
        standby.remove()


async def test_tls_works_and_its_errors_name_their_cause(own_postgres, tmp_path):
    for name in "server", "stranger":
        making = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
        making += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        making += f" -keyout {name}.key -out {name}.crt"
        subprocess.run(making.split(), cwd=tmp_path, check=True, capture_output=True)
    for name in "server.key", "server.crt":
        shutil.chown(shutil.copy(tmp_path / name, own_postgres.data), own_postgres.data.owner())
    own_postgres.sql("ALTER SYSTEM SET ssl = on")
    own_postgres.sql("ALTER ROLE rig PASSWORD 'hunter2'")
    (own_postgres.data / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 md5")
    own_postgres.stop(), own_postgres.start()

    shop, url = Shop(), own_postgres.url.replace("rig@", "rig:hunter2@")
    verified = f"{url}?sslmode=verify-full&sslrootcert={tmp_path}"
    for good in f"{verified}/server.crt", f"{url}?ssl=true":
        async with shop.app.connect(good, workers=1) as cluster:
            assert await cluster.run(shop.mark, "secure") == "secure"
    for bad, cause in [
        (f"{verified}/stranger.crt", "certificate verify failed"),
        (f"{verified}/none.crt", "root certificate file"),
        (f"{url}?sslmode=disable", "no encryption|SSL off"),
        (url.replace("hunter2", "hunter22"), "password authentication failed"),
    ]:
        with pytest.raises(BrokerError, match=cause) as caught:
            async with shop.app.connect(bad):
                pass
        assert "hunter2" not in str(caught.value)
        assert ("password" in str(caught.value).partition(": ")[2]) == ("password" in cause)
