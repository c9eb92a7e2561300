"""Plays a benchmark's workload for its replies alone, since a server may not live to be asked for its counters."""

import asyncio

from proxy.commands.bench.client import Client, open_session
from proxy.llama.client import Llama


def play_workload(workload, url, on_reply=None):
    async def run():
        async with open_session() as session:
            client = Client(Llama(session, url), on_reply, workload.voice)
            await client.play(workload.script)
            return client.replies

    return asyncio.run(run())
