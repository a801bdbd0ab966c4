"""As in Jupyter, where the run gets a thread of its own."""

import asyncio

import pytest

import loadgen
from tests.mock_vllm import Say
from tests.warehouse import FAMILY, solver


@pytest.mark.parametrize("workers", [1, 2])
def test_a_run_works_inside_a_running_event_loop(server, workers):
    async def cell():
        return loadgen.run(server.url, loadgen.Load(tasks=FAMILY, agents=2, limit=4), workers=workers)

    server.script = lambda body: solver(body) if body["max_tokens"] > 100 else Say()
    summary = asyncio.run(cell())
    assert (summary.status, summary.solved) == ("finished", 4)
