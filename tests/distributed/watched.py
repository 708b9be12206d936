"""An app with tracing and logs, for the tests of what a worker shows."""

import asyncio
import logging.config
import multiprocessing
import os
import re
import time
import traceback

import structlog
from opentelemetry import baggage, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import asyncpool
from asyncpool import Lane
from asyncpool.distributed import App

if os.environ.get("OWN_LOGGING"):
    logging.basicConfig(level=logging.INFO, format="own: %(message)s")

log = structlog.get_logger().bind(size=3)
app = App("watched", lanes={"default": Lane(), 'we"ird\n': Lane()})
provider, spans = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(spans))
asyncpool.otel.instrument(app, tracer_provider=provider)


@app.task
async def pid(seconds: float = 0) -> int:
    await asyncio.sleep(seconds)
    return os.getpid()


@app.task
async def descend(depth: int) -> list[int]:
    below = await app.current_job().cluster.run(descend, depth - 1) if depth else []
    return [os.getpid(), *below]


@app.task
async def await_a_late_job() -> None:
    await app.current_job().cluster.run(pid, delay=500)


@app.task
async def block_until(path: str) -> None:
    while not os.path.exists(path):
        time.sleep(0.02)


@app.task
async def backtrack() -> None:
    """Holds the GIL, but lets signal handlers run."""
    re.match("(a+)+$", "a" * 60 + "!")


@app.task
async def add_for_ever() -> None:
    """Holds the GIL, and lets nothing run."""
    sum(range(10**15))


@app.task
async def chatter() -> tuple[str, str, str, dict, str]:
    logging.getLogger("shop").info("from %s", "logging", extra={"odd": {(1, 2): float("nan")}})
    log.info("from structlog", level=3)
    await asyncio.to_thread(logging.warning, "from a thread")
    span = trace.get_current_span()
    ids = f"{span.parent.trace_id:x}", f"{span.parent.span_id:x}"
    return *ids, span.kind.name, dict(span.attributes), baggage.get_baggage("tenant") or ""


@app.task
async def variables() -> str:
    """As an error reporter shows them."""
    return repr([frame.f_locals for frame, _ in traceback.walk_stack(None)])


@app.task
async def silence_and_fail() -> None:
    logging.config.dictConfig({"version": 1})
    raise OSError("\x1b[2J")


@app.task
@asyncpool.in_thread
def fork_and_terminate() -> list[int]:
    forking = multiprocessing.get_context("fork")
    helpers = [forking.Process(target=time.sleep, args=[600]) for _ in range(10)]
    for helper in helpers:
        helper.start(), helper.terminate(), helper.join()
    return [helper.exitcode for helper in helpers]
