"""Send each line of a JSON Lines file to an API that limits requests and tokens per minute.

Each result is written with its input, and failures go to a second file. Ctrl-C lets the running
calls finish, and writes the accepted calls that never started to the failures.
"""

import argparse
import asyncio
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import httpx
from loopback import Handler, serve

import asyncpool
from asyncpool import Job, Pool, Rate, Retry


def worth_retrying(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code == 429 or error.response.is_server_error
    return isinstance(error, httpx.TransportError | TimeoutError)


async def send_all(
    lines: Iterable[str], url: str, rpm: int, tpm: int, write: Callable[..., None]
) -> None:
    def record(job: Job[object]) -> None:
        number, call = job.args
        if (error := job.exception()) is None:
            write(line=number, input=call, result=job.result())
        else:
            write(line=number, input=call, error=f"{type(error).__name__}: {error}")

    async def send(number: int, call: object) -> object:
        response = await client.post(url, json=call)
        if response.status_code == 429:
            pool.pause(float(response.headers["Retry-After"]))
        return response.raise_for_status().json()

    pool = Pool(
        workers=20,
        queue_size=20,
        rate=[Rate(rpm, per=60), Rate(tpm, per=60, burst=tpm / 60, weighted=True)],
        timeout=30,
        retry=Retry(attempts=5, on=worth_retrying),
        grace=30,  # for running calls, when Ctrl-C leaves the block
        on_done=record,
    )
    async with httpx.AsyncClient(trust_env=False) as client, pool:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                call = json.loads(line)
                await pool.submit(send, number, call, cost=call["max_tokens"])
            except (ValueError, TypeError, KeyError) as error:
                problem = f"expected a JSON object with a number in max_tokens: {error}"
                write(line=number, input=line.rstrip("\n"), error=problem)


def limited_api(rpm: int, tpm: int) -> Handler:
    """Enforces the limits a second at a time, as real services do."""
    second, requests, tokens = 0, 0, 0

    async def handle(_: str, body: bytes) -> tuple[int, dict[str, str], str]:
        nonlocal second, requests, tokens
        call, now = json.loads(body), time.monotonic()
        if "prompt" not in call:
            return 400, {}, "no prompt"
        if int(now) != second:
            second, requests, tokens = int(now), 0, 0
        if requests >= rpm / 60 or tokens >= tpm / 60:
            return 429, {"Retry-After": f"{second + 1 - now:.3f}"}, ""
        requests, tokens = requests + 1, tokens + call["max_tokens"]
        await asyncio.sleep(0.3)
        return 200, {}, json.dumps({"text": str(call["prompt"]).upper()})

    return handle


async def main(calls: Path, results: Path, failures: Path, rpm: int, tpm: int) -> None:
    with (
        calls.open(encoding="utf-8-sig") as lines,
        results.open("x", buffering=1) as good,
        failures.open("x", buffering=1) as bad,
    ):

        def write(**row: object) -> None:
            print(json.dumps(row), file=bad if "error" in row else good)

        async with serve(limited_api(rpm, tpm)) as url:
            await send_all(lines, url, rpm, tpm, write)
    print(f"wrote {results} and {failures}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "calls", type=Path, nargs="?", default=Path(__file__).with_name("calls.jsonl")
    )
    parser.add_argument("--results", type=Path, default="results.jsonl")
    parser.add_argument("--failures", type=Path, default="failures.jsonl")
    parser.add_argument("--rpm", type=int, default=1200, help="requests a minute")
    parser.add_argument("--tpm", type=int, default=120_000, help="tokens a minute")
    try:
        asyncpool.run(main(**vars(parser.parse_args())))
    except KeyboardInterrupt:
        raise SystemExit("stopped: lines that are in neither file were not sent") from None
    except OSError as error:  # FileExistsError too: paid-for results are never overwritten
        raise SystemExit(str(error)) from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"save the calls as UTF-8: {error}") from None
