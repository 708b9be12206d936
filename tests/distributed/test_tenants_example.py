"""examples/tenants.py, as a process of its own, over HTTP."""

import os
from contextlib import asynccontextmanager

import httpx
import pytest

from tests.distributed.conftest import eventually, sql
from tests.helpers import free_port
from tests.test_examples import running

pytestmark = pytest.mark.one_real_loop

SHORT, ENDLESS = ({"table": "orders", "pages": pages} for pages in (2, 1000))


@asynccontextmanager
async def service(folder, url=None):
    environment = {name: value for name, value in os.environ.items() if name != "DATABASE_URL"}
    if url is not None:
        driver = "aiosqlite" if url.startswith("sqlite") else "psycopg"
        url = url.replace("search_path=", "options=-csearch_path%3D")
        environment["DATABASE_URL"] = url.replace("://", f"+{driver}://")
    port = free_port()
    with running("tenants.py", "--port", port, cwd=folder, env=environment) as server:
        assert any("Uvicorn running" in line for line in server.stderr)
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
            http.printed = server.stdout
            yield http


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    return request.getfixturevalue(f"{request.param}_url")


async def order(http, path, export):
    assert (await http.put(path, json=export)).status_code == 202


async def state_of(http, path):
    return (await http.get(path)).json()["state"]


async def reaches(http, path, state):
    async def has_reported():
        shown = (await http.get(path)).json()
        return shown["state"] == state and shown["progress"] and shown

    return await eventually(has_reported)


async def campaigns_and_documents(http):
    edits = [(await http.put(f"/acme/documents/{name}")).json() for name in "aba"]
    for mails, code in (["a", "b"], 202), (["b", "a"], 202), (["c"], 409):
        assert (await http.put("/acme/campaigns/spring", json=mails)).status_code == code
    reindexed = len({edit["reindexed_by"] for edit in edits})
    lines = [http.printed.readline().strip() for _ in range(4 + reindexed)]
    assert [line for line in lines if line.startswith("told")] == [
        *(f"told acme: acme/{name} was edited" for name in "aba"),
        "told acme: acme/spring reached 2 of 2",
    ]
    assert {"reindexed acme/a", "reindexed acme/b"} < set(lines)
    assert (await http.get("/acme/campaigns/spring")).json()["done"]
    assert (await http.delete("/globex/campaigns/spring")).status_code == 404


async def test_an_export_is_made_once_and_only_its_tenant_sees_it(tmp_path, store):
    async with service(tmp_path, store) as http:
        await order(http, "/acme/exports/march", SHORT)
        await order(http, "/acme/exports/march", ENDLESS)
        assert await reaches(http, "/acme/exports/march", "succeeded") == {
            "state": "succeeded",
            "progress": {"page": 2, "of": 2},
            "file": "/files/acme/orders.csv",
        }
        assert (await http.delete("/acme/exports/march")).json() == {"cancelled": False}
        for method in http.get, http.delete:
            assert (await method("/globex/exports/march")).status_code == 404
        await order(http, "/globex/exports/march", SHORT)
        theirs = await reaches(http, "/globex/exports/march", "succeeded")
        assert theirs["file"] == "/files/globex/orders.csv"

        assert (await http.put("/nobody/exports/x", json=SHORT)).status_code == 404
        assert (await http.put("/acme/exports/x", json={"pages": 0})).status_code == 422
        assert (await http.put(f"/acme/exports/{'x' * 300}", json=SHORT)).status_code == 422
        await campaigns_and_documents(http)
    charges = await sql(store, "SELECT export, pages FROM charges ORDER BY export")
    assert charges == [("acme/march", 2), ("globex/march", 2)]
    assert store.startswith("sqlite") == (tmp_path / "jobs.db").exists()


async def test_tenants_keep_to_their_limit_and_the_paid_plan_goes_first(tmp_path, store):
    async with service(tmp_path, store) as http:
        for tenant in "globex", "initech":
            for number in range(3):
                await order(http, f"/{tenant}/exports/{number}", ENDLESS)
            await reaches(http, f"/{tenant}/exports/1", "running")
            assert await state_of(http, f"/{tenant}/exports/2") == "queued"

        await order(http, "/acme/exports/late", ENDLESS)
        assert await state_of(http, "/acme/exports/late") == "queued"  # all four workers are busy
        assert (await http.delete("/globex/exports/0")).json() == {"cancelled": True}
        await reaches(http, "/acme/exports/late", "running")
        assert await state_of(http, "/globex/exports/0") == "cancelled"
        assert await state_of(http, "/globex/exports/2") == "queued"


async def test_it_needs_no_set_up_and_remembers_after_a_kill(tmp_path):
    async with service(tmp_path) as http:
        await order(http, "/acme/exports/march", SHORT)
        before = await reaches(http, "/acme/exports/march", "succeeded")
    async with service(tmp_path) as http:
        assert (await http.get("/acme/exports/march")).json() == before
