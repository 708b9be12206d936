"""Send each line of a JSON Lines file to an API that limits requests and tokens per minute.

Results are added to one file, and this run's failures go to another. Ctrl-C lets the running calls
finish. Run it again, and it sends only the lines that have no result.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import httpx
from fakes import model_api

import asyncpool
from asyncpool import Job, Pool, Rate, Retry, current_job

MAX_TOKENS = 400

Line = tuple[int, str]  # its number and its text


def estimate(line: Line) -> float:
    return len(line[1]) / 4 + MAX_TOKENS


def worth_retrying(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code == 429 or error.response.is_server_error
    return isinstance(error, httpx.TransportError | TimeoutError)


async def send_all(
    lines: Iterable[Line], url: str, rpm: int, tpm: int, record: Callable[[Job], None]
) -> list[Job]:
    async def send(line: Line) -> str:
        response = await client.post(url, json=json.loads(line[1]) | {"max_tokens": MAX_TOKENS})
        if response.status_code == 429:
            pool.pause(float(response.headers["Retry-After"]))
        answer = response.raise_for_status().json()
        current_job().cost = answer["tokens"]  # the rest of the estimate goes back to the rate
        return answer["text"]

    pool = Pool(
        workers=20,
        rate=[Rate(rpm, per=60), Rate(tpm, per=60, burst=tpm / 60, weighted=True)],
        timeout=30,
        retry=Retry(attempts=5, on=worth_retrying),
        deadline=300,  # for each prompt, over its waits and retries
        grace=30,  # for running calls, when the batch is interrupted
        on_done=record,  # which sees those too
    )
    async with httpx.AsyncClient(trust_env=False) as client, pool:
        ahead = max(1, min(40, rpm, tpm // MAX_TOKENS))  # a minute's worth, well within a deadline
        return await pool.for_each(send, lines, cost=estimate, max_failures=0.05, buffer=ahead)


def answered(results: Path) -> set[Line]:
    if not results.is_file():
        return set()
    with results.open("rb+") as file:
        rows = [row for row in file if row.endswith(b"\n")]
        file.truncate(sum(map(len, rows)))  # a full disk may have left half a row
    return {(row["line"], row["input"]) for row in map(json.loads, rows)}


async def main(calls: Path, results: Path, failures: Path, rpm: int, tpm: int) -> None:
    def record(job: Job) -> None:
        ((number, text),), error = job.args, job.exception()
        outcome = {"result": job.result()} if error is None else {"error": repr(error)}
        try:
            if not job.cancelled():
                with (results if error is None else failures).open("a") as file:
                    print(json.dumps({"line": number, "input": text, **outcome}), file=file)
        except OSError as trouble:
            sys.exit(f"stopped, as an outcome cannot be saved: {trouble}")

    done = answered(results)
    with calls.open(encoding="utf-8-sig") as file:
        failures.write_text("")
        lines = enumerate(map(str.strip, file), 1)
        async with model_api(rpm, tpm) as url:
            to_do = (line for line in lines if line[1] and line not in done)
            failed = await send_all(to_do, url, rpm, tpm, record)
    print(f"the results are in {results}, and {len(failed)} failures in {failures}")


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
        sys.exit("stopped: run it again to go on")
    except ExceptionGroup as group:
        sys.exit(f"stopped: {group.message}")
    except UnicodeDecodeError as error:
        sys.exit(f"save the calls as UTF-8: {error}")
    except OSError as error:
        sys.exit(str(error))
