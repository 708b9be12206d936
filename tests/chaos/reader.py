"""A fresh client that reads the result of every accepted job by its id."""

import asyncio
import sys

from tests.chaos.app import answer_of, app, ledger

READS_AT_ONCE = 50
SECONDS_FOR_EACH = 15


async def read_results(url):
    workflows = [each for each in ledger.read("steps") if each["event"] == "submitted"]
    jobs = iter(ledger.read("accepted") + ledger.read("ruled") + workflows)

    async def keep_reading():
        for job in jobs:
            answer = await answer_of(cluster.job(job["id"]), SECONDS_FOR_EACH)
            ledger.append("answers", id=job["id"], answer=answer)

    async with app.connect(url) as cluster:
        await asyncio.gather(*(keep_reading() for _ in range(READS_AT_ONCE)))


if __name__ == "__main__":
    asyncio.run(read_results(sys.argv[1]))
