"""What hosted NATS brings: credentials, limits on an account, permissions and domains."""

import asyncio
import base64
import json
import os
import re
from pathlib import Path

import nkeys
import pytest

from asyncpool.distributed import App, BrokerError, JobNotFound, RemoteError
from tests.distributed.conftest import PLAIN, until
from tests.distributed.mail import inflate, plain
from tests.helpers import ROOT, free_port

pytestmark = pytest.mark.one_real_loop


def new_key(kind):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), kind))


def jwt(issuer, subject, **claims):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "iat": 1}
    parts = {"typ": "JWT", "alg": "ed25519-nkey"}, body | {"nats": {"version": 2, **claims}}
    signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
    return (signed + b"." + encode(issuer.sign(signed))).decode()


@pytest.fixture
def hosted(start_server, tmp_path):
    """Starts a server with an operator, and returns its URL and the options of one user."""

    def start(**limits):
        operator = new_key(nkeys.PREFIX_BYTE_OPERATOR)
        system, account = (new_key(nkeys.PREFIX_BYTE_ACCOUNT) for _ in range(2))
        user = new_key(nkeys.PREFIX_BYTE_USER)
        unlimited = dict.fromkeys(["subs", "data", "payload"], -1)
        limits = (
            unlimited | dict.fromkeys(["conn", "disk_storage", "streams", "consumer"], -1) | limits
        )
        accounts = {
            system.public_key.decode(): jwt(operator, system, type="account"),
            account.public_key.decode(): jwt(operator, account, type="account", limits=limits),
        }
        server = start_server(
            config=f"operator: {jwt(operator, operator, type='operator')}\n"
            f"system_account: {system.public_key.decode()}\n"
            f"resolver: MEMORY\nresolver_preload: {json.dumps(accounts)}"
        )
        credentials = tmp_path / "user.creds"
        credentials.write_text(
            f"-----BEGIN NATS USER JWT-----\n{jwt(account, user, type='user', **unlimited)}\n"
            f"------END NATS USER JWT------\n\n-----BEGIN USER NKEY SEED-----\n"
            f"{user.seed.decode()}\n------END USER NKEY SEED------\n"
        )
        return server.url, {"user_credentials": str(credentials)}

    return start


async def test_an_account_with_few_subscriptions_and_a_small_payload(hosted, start_worker):
    url, options = hosted(subs=8, payload=20_000, max_ack_pending=2)
    worker = await start_worker(url, app=PLAIN, NATS_OPTIONS=json.dumps(options))
    async with plain.connect(url, **options) as cluster:
        with pytest.raises(ValueError, match="limit is 15,904"):
            await cluster.submit(inflate, os.devnull, 1, "x" * 30_000)
        with pytest.raises(RemoteError, match="ResultTooLarge"):
            await cluster.run(inflate, os.devnull, 30_000)
        runs = (cluster.run(inflate, os.devnull, 15_000, delay=n % 2) for n in range(200))
        assert set(await asyncio.gather(*runs)) == {"x" * 15_000}
        unknown = (cluster.job(f"{n:032x}") for n in range(50))
        assert set(map(type, await asyncio.gather(*unknown, return_exceptions=True))) == {
            JobNotFound
        }
    assert worker.poll() is None


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"max_bytes_required": True}, "max_bytes_required.*can delete jobs"),
        ({"streams": 2}, "maximum number of streams"),
        ({"payload": 4096}, "max_payload of 4,096"),
        ({"disk_storage": 0}, "no JetStream"),
        ({"subs": 2}, "maximum subscriptions"),
    ],
)
async def test_an_account_that_cannot_work_is_refused(hosted, start_worker, limits, cause):
    url, options = hosted(**limits)
    worker = await start_worker(url, app=PLAIN, NATS_OPTIONS=json.dumps(options))
    assert await asyncio.to_thread(worker.wait) == 1
    assert re.search(f"asyncpool: .*{cause}", worker.log.read_text())
    assert "Traceback" not in worker.log.read_text()


@pytest.mark.parametrize("content", [None, "", "-----BEGIN NATS USER JWT-----\nx\n"])
async def test_credentials_that_cannot_be_read_are_refused(hosted, content):
    url, options = hosted()
    os.remove(file := options["user_credentials"])
    if content is not None:
        with open(file, "w") as credentials:
            credentials.write(content)
    with pytest.raises(BrokerError, match=r"user\.creds"):
        async with plain.connect(url, **options):
            pass


async def test_credentials_saved_on_windows_work(hosted):
    url, options = hosted()
    file = Path(options["user_credentials"])
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    async with plain.connect(url, **options) as cluster:
        assert await cluster.submit(inflate, os.devnull, 1)


def permissions(publish, subscribe):
    allowed = json.dumps({"publish": publish, "subscribe": subscribe})
    return f"authorization {{ users: [{{user: a, password: a, permissions: {allowed}}}] }}"


async def test_the_documented_permissions_are_enough(start_server, start_worker):
    manual = (ROOT / "docs" / "nats.md").read_text().replace("APP", "mail")
    publish, subscribe = (
        re.findall("`(.*?)`", re.search(rf"^\| {verb} .*", manual, re.MULTILINE)[0])
        for verb in ("Publish", "Subscribe")
    )
    server = start_server(config=permissions(publish, subscribe))
    url = server.url.replace("//", "//a:a@")
    await start_worker(url, "--lease=30", app=PLAIN)
    second = await start_worker(url, "--lease=2", app=PLAIN)
    assert "kept the longer lease" in second.log.read_text()
    async with plain.connect(url) as cluster:
        assert await cluster.run(inflate, os.devnull, 1, delay=0.1) == "x"
    assert "Violation" not in server.log()


@pytest.mark.parametrize(("subscribe", "missing"), [("_INBOX.>", "mail.jobs"), ("x", "_inbox")])
async def test_a_missing_permission_is_named(start_server, subscribe, missing):
    server = start_server(config=permissions(["$JS.>"], [subscribe]))
    with pytest.raises(BrokerError, match=f"permissions violation.*{missing}"):
        async with plain.connect(server.url, user="a", password="a") as cluster:
            await cluster.submit(inflate, os.devnull, 1)


async def test_a_domain_behind_a_leaf_node(start_server, start_worker):
    port = free_port()
    start_server(config=f"leafnodes {{ listen: 127.0.0.1:{port} }}", jetstream="domain: hub")
    remotes = f'leafnodes {{ remotes: [{{url: "nats://127.0.0.1:{port}"}}] }}'
    leaf = start_server(config=remotes, jetstream=None)
    await until(lambda: "JetStream" in leaf.log().partition("Leafnode connection created")[2])
    for options, cause in [({}, '"domain"'), ({"domain": "other"}, "domain 'other'")]:
        with pytest.raises(BrokerError, match=cause):
            async with plain.connect(leaf.url, **options):
                pass
    await start_worker(leaf.url, app=PLAIN, NATS_OPTIONS='{"domain": "hub"}')
    async with plain.connect(leaf.url, domain="hub") as cluster:
        assert await cluster.run(inflate, os.devnull, 1000, delay=0.1) == "x" * 1000
    with pytest.raises(ValueError, match="domain"):
        async with App("x").connect(leaf.url, domain="a.>"):
            pass
