"""Every example runs, small."""

import asyncio
import json
import re
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from itertools import accumulate

import httpx
import pytest

from tests.helpers import ROOT, free_port, python


def example(name, *arguments, **options):
    result = python(ROOT / "examples" / name, *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


@contextmanager
def running(name, *arguments, **options):
    command = [sys.executable, ROOT / "examples" / name, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_million():
    out = example("million.py", "--jobs=3000", "--workers=900", "--seconds=0.01", "--at-once=2000")
    assert re.search(r"running +0 +queued +0 +finished +3,000", out.stdout)
    assert re.search(r"running +2,000 +queued +0 +finished +0 .*barrier", out.stdout)


def test_priorities():
    lines = example("priorities.py").stdout.splitlines()
    assert lines[:4] == ["priority 88", "priority 66", "priority 11", "urgent job"]
    assert int(lines[4].split()[2]) > 100


def test_crawler():
    result = example("crawler.py", "--pages=25")
    *lines, summary = result.stdout.splitlines()
    starts = {int(url.rpartition("/")[2]): float(at) for at, url in map(str.split, lines)}
    assert len(lines) == len(starts) == 25
    for host, delay in enumerate([0.02, 0.06, 0.1]):
        times = sorted(at for page, at in starts.items() if page % 3 == host)
        assert times[-1] - times[-5] > 2 * delay
    assert re.fullmatch(r"28 fetched, \d+ retries, [1-3] snoozes, 0 failed, 0 cancelled", summary)
    assert {line.partition(" pool=")[0] for line in result.stderr.splitlines()} == {
        "breaker opened"
    }


def test_consumer():
    summary = example("consumer.py", "--events=500").stdout
    assert re.fullmatch(
        r"500 events in order, through [1-9]\d+ retries and [1-9]\d* snoozes\n", summary
    )


def test_crawler_stops_cleanly_on_ctrl_c():
    with running("crawler.py", "--pages=100000") as crawler:
        for _ in range(10):
            crawler.stdout.readline()
        crawler.send_signal(signal.SIGINT)
        assert re.search(r"0 failed, [1-9]\d* cancelled", crawler.stdout.read())
        assert "jobs were cancelled and nobody was waiting" in crawler.stderr.read()
        assert crawler.wait() == 130


def test_tiers():
    header, *lines = example("tiers.py", "--seconds=2").stdout.splitlines()
    waits = {tuple(line.split()[:2]): [float(x) for x in line.split()[2:]] for line in lines}
    assert header.split()[-3:] == ["strict", "aging", "lanes"]
    strict, aging, lanes = waits["free", "worst"]
    assert strict > max(aging, lanes)


def charged(output):
    return re.findall(r"charged for '(.*)'", output)


def test_api_batch_writes_every_line_to_one_file(tmp_path):
    prompts = [f"café {n}" for n in range(12)]
    bad = ["not json", '{"text": "x"}', "[]"]
    lines = [*(json.dumps({"prompt": each}, ensure_ascii=False) for each in prompts), "", *bad]
    (tmp_path / "calls").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    example("api_batch.py", "calls", cwd=tmp_path)
    results = sorted(rows(tmp_path / "results.jsonl"), key=lambda row: row["line"])
    assert [row["result"] for row in results] == [each.upper() for each in prompts]
    assert sorted(row["line"] for row in rows(tmp_path / "failures.jsonl")) == [14, 15, 16]


def test_api_batch_resumes_after_ctrl_c_and_pays_for_no_prompt_twice(tmp_path):
    results = tmp_path / "results.jsonl"
    with running("api_batch.py", "--rpm=600", cwd=tmp_path) as batch:
        while not (results.exists() and results.read_text()):
            time.sleep(0.01)
        batch.send_signal(signal.SIGINT)
        first, complaint = batch.communicate()
    assert "stopped: run it again" in complaint
    assert 1 < len(rows(results)) == len(charged(first)) < 40
    with results.open("a") as file:
        file.write('{"line": ')
    second = example("api_batch.py", "--rpm=6000", "--tpm=1000000", cwd=tmp_path).stdout
    prompts = [row["prompt"] for row in rows(ROOT / "examples" / "calls.jsonl")]
    assert sorted(charged(first + second)) == sorted(prompts)
    assert len(rows(results)) == len(prompts)


@pytest.mark.parametrize(
    ("call", "options", "complaint"),
    [
        ({"prompt": "x"}, ["--results=/dev/full"], "cannot be saved"),
        ({"text": "x"}, [], "more than max_failures"),
    ],
)
def test_api_batch_stops_spending_when_it_goes_wrong(tmp_path, call, options, complaint):
    (tmp_path / "calls").write_text(f"{json.dumps(call)}\n" * 2_000)
    limits = "--rpm=60000", "--tpm=100000000"
    result = python(ROOT / "examples" / "api_batch.py", "calls", *limits, *options, cwd=tmp_path)
    assert (result.returncode, complaint in result.stderr) == (1, True)
    assert len(charged(result.stdout)) + len(rows(tmp_path / "failures.jsonl")) < 200


def test_scraper():
    result = example("scraper.py", "--pages=60")
    lines = result.stdout.splitlines()
    assert {f"price of /{n}" for n in range(60)} == set(lines) - {"logged in", "logged out"}
    assert lines.count("logged in") == lines.count("logged out") >= 6
    open_now = accumulate((line == "logged in") - (line == "logged out") for line in lines)
    assert (max(open_now), result.stderr) == (4, "")


@pytest.mark.one_real_loop
async def test_web_service_finishes_every_accepted_job_on_sigterm():
    port = free_port()
    with running("web_service.py", "--port", port) as server:
        assert any("Uvicorn running" in line for line in server.stderr)
        async with httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", trust_env=False
        ) as client:
            free = await asyncio.gather(*(client.post(f"/reports/f{n}") for n in range(120)))
            kinds = enumerate(["reports", "exports"] * 5)
            premium = [await client.post(f"/{kind}/p{n}?tier=premium") for n, kind in kinds]
            dump = (await client.get("/debug")).text
            metrics = (await client.get("/metrics")).text
        server.terminate()
        built = re.findall(r"built '(.*)'", server.stdout.read())
    assert {response.status_code for response in free} == {202, 503}
    assert {response.status_code for response in premium} == {202}
    assert sorted(built) == sorted(r.json()["accepted"] for r in free + premium if r.is_success)
    assert 'asyncpool_jobs_submitted_total{lane="premium",pool="reports"} 10.0' in metrics
    assert "Job 'build_report'" in dump and "await asyncio.sleep(0.5)" in dump


def test_pipeline(tmp_path):
    database = tmp_path / "words.db"
    result = example("pipeline.py", "--pages=520", "--processes=2", "--database", database)
    assert result.stdout == "saved 500 rows\nsaved 20 rows\n"
    assert result.stderr.count("520 done, 0 failed") == 2
    assert result.stderr.count("has loaded the parser") == 2
    batches = list(map(int, re.findall(r"embedding (\d+) texts", result.stderr)))
    assert (sum(batches), 1 < max(batches) <= 64) == (520, True)
    with closing(sqlite3.connect(database)) as saved:
        assert (
            saved.execute("SELECT * FROM words").fetchall() == [("quick", 2_000, "[5, 113]")] * 520
        )


def test_from_sync():
    assert example("from_sync.py").stdout == "9\n16\n[0, 1, 4, 9, 16]\n"


def test_monitor():
    assert "premium" in example("monitor.py", "--seconds=0.2").stderr


def test_distributed_without_a_server(monkeypatch):
    monkeypatch.delenv("ASYNCPOOL_URL", raising=False)
    lines = example("distributed.py").stdout.splitlines()
    assert lines[0].startswith("Receipt(to='reset@example.com'")
    assert lines[1:] == ["500 newsletters sent", "failed: ValueError: 'nobody' is no address"]
