"""Sends requests in order through the function with which `vllm bench serve` sends and times.

That command itself cannot fill a cache first, restart a server or hold a turn back.
"""

import asyncio
import time
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp

from benchmarks.serving.prompts import Request

_TIMEOUT_S = 900


@dataclass(frozen=True)
class Answer:
    prompt_crc: int
    prompt_tokens: int
    text: str
    ttft_s: float
    gaps_s: list[float]


def send(url: str, requests: Sequence[Request], clients: int) -> tuple[list[Answer], float]:
    """The answers, and the seconds they took. Each client sends again once it is answered."""
    return asyncio.run(_send(url, requests, clients))


async def _send(url: str, requests: Sequence[Request], clients: int) -> tuple[list[Answer], float]:
    from vllm.benchmarks.lib import endpoint_request_func as bench

    async def ask(request: Request, earlier_turn: asyncio.Task | None) -> bench.RequestFuncOutput:
        if earlier_turn:
            await earlier_turn
        call = bench.RequestFuncInput(
            request.prompt,
            f"{url}/v1/completions",
            len(request.prompt),
            request.output_tokens,
            model="model",
            ignore_eos=True,
            extra_body={"temperature": 0},
        )
        output = await bench.async_request_openai_completions(call, session)
        free.release()
        return output

    free = asyncio.Semaphore(clients)
    tasks: list[asyncio.Task] = []
    last_turns: dict[object, asyncio.Task] = {}
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(_TIMEOUT_S)
    ) as session:
        began = time.monotonic()
        for request in requests:
            if (early_s := began + request.arrival_s - time.monotonic()) > 0:
                await asyncio.sleep(early_s)
            await free.acquire()
            tasks.append(asyncio.create_task(ask(request, last_turns.get(request.conversation))))
            if request.conversation is not None:
                last_turns[request.conversation] = tasks[-1]
        outputs = await asyncio.gather(*tasks)
    answers = []
    for request, output in zip(requests, outputs, strict=True):
        if not output.success:
            raise RuntimeError(f"a request failed: {output.error}")
        crc = zlib.crc32(array("i", request.prompt))
        answers.append(
            Answer(crc, len(request.prompt), output.generated_text, output.ttft, output.itl)
        )
    end = max(output.start_time + output.latency for output in outputs)
    return answers, end - outputs[0].start_time
