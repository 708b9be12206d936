"""Background work in FastAPI: lanes, 503 when full, /metrics, /debug, and a drain on SIGTERM.

curl -X POST 'localhost:8000/reports/sales?tier=premium'
"""

import argparse
import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest

from asyncpool import Lane, Pool, QueueFull
from asyncpool.prometheus import PoolCollector

LANES = {
    "premium": Lane(reserved=2, weight=4, queue_size=100, target=2),
    "free": Lane(queue_size=20),
}


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, object]]:
    async with Pool(workers=10, lanes=LANES, overflow="reject", timeout=10, name="reports") as pool:
        REGISTRY.register(collector := PoolCollector(pool))
        yield {"pool": pool, "executor": pool.executor()}
        # On SIGTERM, uvicorn stops taking requests and then gets here.
        await pool.close(grace=25)
        REGISTRY.unregister(collector)


app = FastAPI(lifespan=lifespan)


async def build_report(name: str) -> None:
    await asyncio.sleep(0.5)
    print(f"built {name!r}", flush=True)


Tier = Literal["premium", "free"]


@app.exception_handler(QueueFull)
async def too_busy(*_: object) -> Response:
    return PlainTextResponse("too busy", 503, headers={"Retry-After": "1"})


@app.post("/reports/{name}", status_code=202)
async def order_report(request: Request, name: str, tier: Tier = "free"):
    request.state.pool.submit_nowait(build_report, name, lane=tier)
    return {"accepted": name}


@app.post("/exports/{name}", status_code=202)
def order_export(request: Request, name: str, tier: Tier = "free"):  # a def runs in a thread
    request.state.executor.options(lane=tier).submit(build_report, name)
    return {"accepted": name}


@app.get("/debug", response_class=PlainTextResponse)
def debug(request: Request) -> str:  # it shows source code: keep it from the public
    return request.state.pool.dump()


@app.get("/metrics")
def metrics() -> Response:
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port, access_log=False)
