"""Send each prompt of a JSON Lines or CSV file to a model's API, within its quotas.

The answers are written in the order of the prompts. However a run ends, the next one sends only the
prompts that have no answer yet. It exits with 1 if any is left without one.
"""

import argparse
import json
import sys
from contextlib import nullcontext
from pathlib import Path

import openai
from fakes import model_api
from prompts import read_rows

import asyncpool
from asyncpool import Journal, JournalError, Pool, Rate, Retry, Snooze, current_job

MAX_TOKENS = 400
# A wrong key or model, or no credit left: every other call would fail too.
HOPELESS = openai.AuthenticationError, openai.NotFoundError, openai.RateLimitError


def request_for(prompt: str, model: str) -> dict:
    """The item holds all that its answer depends on, so a change to any of it asks again."""
    messages = [{"role": "user", "content": prompt}]
    return {"model": model, "messages": messages, "max_completion_tokens": MAX_TOKENS}


def estimate(request: dict) -> float:
    return len(request["messages"][0]["content"]) / 4 + MAX_TOKENS


async def answer_all(
    client: openai.AsyncOpenAI, rows: list[dict], options: argparse.Namespace
) -> int:
    """Returns how many got an answer."""

    async def ask(request: dict) -> str:
        try:
            reply = await client.chat.completions.create(**request)
        except openai.RateLimitError as error:
            if error.code == "insufficient_quota":  # which no wait will mend
                raise
            wait = error.response.headers.get("retry-after", "")  # which may also be a date
            raise Snooze(float(wait) if wait[:1].isdigit() else 5, pause=True) from error
        if reply.usage and reply.usage.total_tokens:
            current_job().cost = reply.usage.total_tokens  # the rest goes back to the rate
        if not (answer := reply.choices[0].message.content):
            raise ValueError(f"the answer is empty: {reply.choices[0].finish_reason}")
        return answer

    rpm, tpm = options.rpm, options.tpm
    pool = Pool(
        workers=20,
        rate=[Rate(rpm, per=60), Rate(tpm, per=60, burst=max(1, tpm / 60), weighted=True)],
        timeout=120,
        retry=Retry(5, on=(openai.APIConnectionError, openai.InternalServerError, TimeoutError)),
        deadline=900,  # for each prompt, over its waits, snoozes and retries
        grace=30,  # after Ctrl-C, the calls that are running finish and are stored
    )
    requests = [request_for(row["prompt"], options.model) for row in rows]
    batch = pool.map(
        ask,
        requests,
        journal=Journal(f"{options.answers}.journal", name=(options.url or "fake").rstrip("/")),
        return_exceptions=True,
        progress=True,
        cost=estimate,
        # A minute's worth, so that no prompt spends its deadline in the queue.
        buffer=max(1, min(200, rpm, int(tpm / max(map(estimate, requests))))),
    )
    answered = 0
    async with pool, batch as outcomes:
        with (unfinished := Path(f"{options.answers}.part")).open("w") as file:
            for row in rows:
                if isinstance(outcome := await anext(outcomes), str):
                    answered += 1
                    print(json.dumps({"input": row, "answer": outcome}), file=file)
                elif isinstance(outcome, HOPELESS):
                    raise outcome
                else:
                    print(json.dumps({"input": row, "error": repr(outcome)}), file=file)
    unfinished.replace(options.answers)
    return answered


async def main(options: argparse.Namespace) -> None:
    rows = read_rows(options.prompts, options.encoding)  # all of them, before anything is spent
    if options.answers.exists() and options.answers.samefile(options.prompts):
        raise ValueError("the answers would replace the prompts: pass another --answers")
    api = nullcontext(options.url) if options.url else model_api(options.rpm, options.tpm)
    # The client's own retries would hide each 429 from the pool, and get round its rates.
    async with (
        api as url,
        openai.AsyncOpenAI(
            base_url=url,
            api_key=None if options.url else "none",
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=bool(options.url)),
        ) as client,
    ):
        answered = await answer_all(client, rows, options)
    print(f"{answered} of {len(rows)} prompts have an answer in {options.answers}")
    if answered < len(rows):
        raise ValueError("some prompts failed: run it again to retry them")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts", type=Path, nargs="?", default=Path(__file__).with_name("prompts.jsonl"))
    add("--encoding", help="of the prompts, such as cp1252, if it is not UTF-8 or UTF-16")
    add("--answers", type=Path, default="answers.jsonl")
    add("--url", help="of a real API, whose key is in OPENAI_API_KEY (default: a local fake)")
    add("--model", default="gpt-4o-mini")
    add("--rpm", type=int, default=1200, help="requests a minute")
    add("--tpm", type=int, default=120_000, help="tokens a minute")
    try:
        asyncpool.run(main(parser.parse_args()))
    except KeyboardInterrupt:
        sys.exit("stopped: run it again to go on")
    except (JournalError, LookupError, OSError, ValueError, openai.OpenAIError) as error:
        sys.exit(str(error))
