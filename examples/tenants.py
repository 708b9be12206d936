"""A multi-tenant service on durable jobs, which outlive a restart. It keeps them in ./jobs.db.

    curl -X PUT localhost:8000/acme/exports/march --json '{"table": "orders", "pages": 50}'
    curl localhost:8000/acme/exports/march
    curl -X DELETE localhost:8000/acme/exports/march

To share the jobs among machines, set ASYNCPOOL_URL=postgresql://127.0.0.1/DATABASE.
"""

import argparse
import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Literal

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Path, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from asyncpool import JobState, Lane, QueueFull
from asyncpool.distributed import App, Cluster, JobNotFound

PLANS = {"acme": "paid", "globex": "free", "initech": "free"}
PRIORITIES = {"paid": 1, "free": 0}

# No tenant runs more than two jobs at once, however many processes serve them.
jobs = App("exports", lanes={"default": Lane(key_limit=2)}, overflow="reject", timeout=600)


class Export(BaseModel):
    table: Literal["orders", "invoices"]
    pages: int = Field(ge=1, le=1000)


@jobs.task
async def write_export(tenant: str, *, export: Export) -> str:
    run = jobs.current_job()  # None if a test calls this as a plain function
    for page in range(1, export.pages + 1):
        await asyncio.sleep(0.1)
        if run is not None:
            await run.report({"page": page, "of": export.pages})
    return f"/files/{tenant}/{export.table}.csv"


@jobs.task(cron="0 3 * * *", timezone="UTC")  # once a night, not once in each process
async def delete_old_files() -> None:
    print("deleted the old files", flush=True)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Cluster]]:
    url = os.environ.get("ASYNCPOOL_URL", "sqlite:///jobs.db")
    # At shutdown, running jobs get 30 seconds. The rest wait in the store for the next start.
    async with jobs.connect(url, workers=4) as cluster:
        yield {"cluster": cluster}


app = FastAPI(lifespan=lifespan)


async def scoped_id(tenant: str, name: Annotated[str, Path(max_length=100)]) -> str:
    """An id that no other tenant can reach. A real service takes the tenant from the login."""
    if tenant not in PLANS:
        raise HTTPException(404, "no such tenant")
    return f"{tenant}/{name}"


JobId = Annotated[str, Depends(scoped_id)]


@app.put("/{tenant}/exports/{name}", status_code=202)
async def order_export(request: Request, tenant: str, job_id: JobId, export: Export):
    # An id that is known gives the job that has it, so a client can safely repeat its request.
    # The higher priority starts first, and among equals the tenants take turns.
    ours = request.state.cluster.options(id=job_id, key=tenant, priority=PRIORITIES[PLANS[tenant]])
    job = await ours.submit(write_export, tenant, export=export)
    return {"accepted": job.id}


@app.get("/{tenant}/exports/{name}")
async def show_export(request: Request, job_id: JobId):
    job = request.state.cluster.job(job_id)
    status = await job.status()  # unlike `await job`, this never waits for the job
    file = await job if status.state is JobState.SUCCEEDED else None
    return {"state": status.state, "progress": status.progress, "file": file}


@app.delete("/{tenant}/exports/{name}")
async def cancel_export(request: Request, job_id: JobId):
    return {"cancelled": await request.state.cluster.job(job_id).cancel()}  # False if it had ended


@app.exception_handler(JobNotFound)
async def not_found(*_: object) -> Response:
    return PlainTextResponse("no such export", 404)


@app.exception_handler(QueueFull)
async def too_busy(*_: object) -> Response:
    return PlainTextResponse("too busy", 503, headers={"Retry-After": "10"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port, access_log=False)
