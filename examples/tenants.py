"""A multi-tenant service on durable jobs, which outlive a restart. It keeps them in ./jobs.db.

    curl -X PUT localhost:8000/acme/exports/march --json '{"table": "orders", "pages": 50}'
    curl localhost:8000/acme/exports/march
    curl -X DELETE localhost:8000/acme/exports/march
    curl -X PUT localhost:8000/acme/documents/plan
    curl -X PUT localhost:8000/acme/campaigns/spring --json '["ann@example.com", "bo@example.com"]'
    curl localhost:8000/acme/campaigns/spring

Each export is charged for in the same SQLAlchemy transaction that stores its job. Documents are
reindexed once their edits stop, and each tenant hears of its campaigns and documents in order.
To share both among machines, set DATABASE_URL=postgresql+psycopg://127.0.0.1/DATABASE.
"""

import argparse
import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Literal

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Path, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from asyncpool import JobCancelled, JobState, Lane, QueueFull, Retry
from asyncpool.distributed import App, Cluster, JobNotFound

URL = os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///jobs.db")
PLANS = {"acme": "paid", "globex": "free", "initech": "free"}
PRIORITIES = {"paid": 1, "free": 0}

# No tenant runs more than two jobs at once, however many processes serve them.
LANES = {"default": Lane(key_limit=2), "webhooks": Lane(key_order=True, retry=Retry(attempts=10))}
jobs = App("exports", lanes=LANES, overflow="reject", timeout=600)
engine = create_async_engine(URL)


class Base(DeclarativeBase):
    pass


class Charge(Base):
    __tablename__ = "charges"
    export: Mapped[str] = mapped_column(primary_key=True)
    pages: Mapped[int]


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


@jobs.task(lane="webhooks")
async def deliver(tenant: str, event: str) -> None:
    print(f"told {tenant}: {event}", flush=True)  # on a 429, raise Snooze(seconds, pause=True)


@jobs.task
async def reindex(document: str) -> None:
    print(f"reindexed {document}", flush=True)


@jobs.task
async def send_mail(address: str) -> None:
    await asyncio.sleep(0.1)


@jobs.task
async def campaign_ended(campaign: str) -> None:
    cluster, tenant = jobs.current_job().cluster, campaign.partition("/")[0]
    status = await cluster.batch(campaign).status()
    event = f"{campaign} reached {status.succeeded} of {status.total}"
    await cluster.submit(deliver, tenant, event, key=tenant)


@jobs.task(cron="0 3 * * *", timezone="UTC")  # once a night, not once in each process
async def delete_old_files() -> None:
    print("deleted the old files", flush=True)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Cluster]]:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    # At shutdown, running jobs get 30 seconds. The rest wait in the store for the next start.
    async with jobs.connect(URL, workers=4) as cluster:
        yield {"cluster": cluster}
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


async def scoped_id(tenant: str, name: Annotated[str, Path(pattern=r"^[\w.-]{1,100}$")]) -> str:
    """An id that no other tenant can reach. A real service takes the tenant from the login."""
    if tenant not in PLANS:
        raise HTTPException(404, "no such tenant")
    return f"{tenant}/{name}"


JobId = Annotated[str, Depends(scoped_id)]


@app.put("/{tenant}/exports/{name}", status_code=202)
async def order_export(request: Request, tenant: str, job_id: JobId, export: Export):
    # The higher priority starts first, and among equals the tenants take turns.
    options = {"id": job_id, "key": tenant, "priority": PRIORITIES[PLANS[tenant]]}
    with suppress(IntegrityError):  # a client has repeated its request, and is not charged again
        async with AsyncSession(engine) as session, session.begin():  # both are stored, or neither
            session.add(Charge(export=job_id, pages=export.pages))
            ours = request.state.cluster.options(connection=session, **options)
            await ours.submit(write_export, tenant, export=export)
    return {"accepted": job_id}


@app.get("/{tenant}/exports/{name}")
async def show_export(request: Request, job_id: JobId):
    job = request.state.cluster.job(job_id)
    status = await job.status()  # unlike `await job`, this never waits for the job
    file = await job if status.state is JobState.SUCCEEDED else None
    return {"state": status.state, "progress": status.progress, "file": file}


@app.delete("/{tenant}/exports/{name}")
async def cancel_export(request: Request, job_id: JobId):
    return {"cancelled": await request.state.cluster.job(job_id).cancel()}  # False if it had ended


@app.put("/{tenant}/documents/{name}", status_code=202)
async def edit_document(request: Request, tenant: str, document: JobId):
    cluster = request.state.cluster
    await cluster.submit(deliver, tenant, f"{document} was edited", key=tenant)
    job = await cluster.submit(reindex, document, unique=document, debounce=2, key=tenant)
    return {"reindexed_by": job.id}


@app.put("/{tenant}/campaigns/{name}", status_code=202)
async def start_campaign(request: Request, tenant: str, campaign: JobId, addresses: list[str]):
    options = {"id": campaign, "key": tenant, "then": campaign_ended}
    try:  # if the request is repeated, only the mails that are missing are added
        await request.state.cluster.submit_many(send_mail, addresses, **options)
    except (ValueError, JobCancelled):
        raise HTTPException(409, "that name belongs to another campaign") from None
    return {"accepted": campaign}


@app.get("/{tenant}/campaigns/{name}")
async def show_campaign(request: Request, campaign: JobId):
    return await request.state.cluster.batch(campaign).status()


@app.delete("/{tenant}/campaigns/{name}")
async def cancel_campaign(request: Request, campaign: JobId):
    return {"cancelled": await request.state.cluster.batch(campaign).cancel()}


@app.exception_handler(JobNotFound)
async def not_found(*_: object) -> Response:
    return PlainTextResponse("no such export or campaign", 404)


@app.exception_handler(QueueFull)
async def too_busy(*_: object) -> Response:
    return PlainTextResponse("too busy", 503, headers={"Retry-After": "10"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port, access_log=False)
