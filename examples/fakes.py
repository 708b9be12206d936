"""The services that the examples talk to, each on a loopback port."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from loopback import serve


def model_api(rpm: int, tpm: int):
    """OpenAI's chat API. It enforces its limits a second at a time, and prints what it charges for.

    It refuses a prompt with the word "forbidden", and knows only the models that begin with "gpt".
    """
    second, requests, tokens = 0, 0, 0

    def reply(status: int, content: dict, **headers: str):
        return status, {"Content-Type": "application/json", **headers}, json.dumps(content)

    def refusal(status: int, code: str, **headers: str):
        return reply(status, {"error": {"code": code, "message": code}}, **headers)

    async def handle(_: str, body: bytes):
        nonlocal second, requests, tokens
        call, now = json.loads(body), time.monotonic()
        prompt = call["messages"][-1]["content"]
        if not call["model"].startswith("gpt"):
            return refusal(404, "model_not_found")
        if "forbidden" in prompt:
            return refusal(400, "invalid_prompt")
        if int(now) != second:
            second, requests, tokens = int(now), 0, 0
        if requests >= rpm / 60 or tokens >= tpm / 60:
            return refusal(429, "rate_limit_exceeded", **{"Retry-After": f"{second + 1 - now:.3f}"})
        used = len(prompt) // 4 + call["max_completion_tokens"] // 4
        requests, tokens = requests + 1, tokens + used
        print(f"charged for {prompt!a}", flush=True)
        await asyncio.sleep(0.3)
        choice = {"message": {"content": prompt.upper()}, "finish_reason": "stop"}
        return reply(200, {"choices": [choice], "usage": {"total_tokens": used}})

    return serve(handle)


def long_pages():
    """It also embeds a list of texts in one call."""

    async def page(path: str, body: bytes):
        if path == "/embed":
            return 200, {}, json.dumps([[len(text), ord(text[0])] for text in json.loads(body)])
        return 200, {}, f"<p>the quick fox saw the {path}</p>" * 2_000

    return serve(page)


@asynccontextmanager
async def linked_site(hosts: int, pages: int) -> AsyncIterator[str]:
    """Gives its first page's URL. A few pages misbehave at first, and one takes its host down."""
    urls, visits, down_until = [], Counter[int](), [0.0] * hosts

    async def page(host: int, path: str, _: bytes):
        if path == "/robots.txt":
            return 200, {}, f"User-agent: *\nCrawl-delay: {0.02 * (1 + 2 * host):g}"
        number = int(path.strip("/"))
        visits[number] += 1
        if visits[number] == 1 and number == 11:
            down_until[host] = time.monotonic() + 1.5
        if time.monotonic() < down_until[host]:
            return 503, {}, ""
        if visits[number] == 1 and number % 10 == 3:
            return 429, {"Retry-After": "0.2"}, ""
        await asyncio.sleep(60 if visits[number] == 1 and number % 50 == 7 else 0.01)
        links = (n for n in (0, 2 * number + 1, 2 * number + 2) if n < pages)
        return 200, {}, "".join(f'<a href="{urls[n % hosts]}/{n}">{n}</a>' for n in links)

    async with AsyncExitStack() as stack:
        urls += [await stack.enter_async_context(serve(partial(page, n))) for n in range(hosts)]
        yield f"{urls[0]}/0"


@asynccontextmanager
async def mirrors() -> AsyncIterator[list[str]]:
    """A shop that is down, one that hangs, and one whose sessions expire after ten pages."""
    uses: list[int] = []

    async def down(*_):
        return 503, {}, ""

    async def hanging(*_):
        await asyncio.Event().wait()

    async def shop(path: str, _: bytes):
        page, _, session = path.partition("?session=")
        if page == "/login":
            await asyncio.sleep(0.3)
            uses.append(0)
            return 200, {}, str(len(uses) - 1)
        if not session:
            return 200, {}, "welcome"
        uses[int(session)] += 1
        return (401, {}, "expired") if uses[int(session)] > 10 else (200, {}, f"price of {page}")

    async with serve(down) as first, serve(hanging) as second, serve(shop) as third:
        yield [first, second, third]
