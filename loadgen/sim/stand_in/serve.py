"""`loadgen serve`: from names and flags to a listening server."""

import asyncio
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from aiohttp import web

from loadgen.core.errors import InputError, require_range
from loadgen.core.event_loop import run_to_end
from loadgen.core.records import RunInfo
from loadgen.sim.acceptance.from_text import rates_from_text
from loadgen.sim.acceptance.given import Length, Shares, given_rates, read_acceptance
from loadgen.sim.resolve import resolve_setup
from loadgen.sim.simulate import shapes_of
from loadgen.sim.simulation import Simulation
from loadgen.sim.stand_in.api import StandIn
from loadgen.workload.load import Load
from loadgen.workload.sources import make_workload
from loadgen.workload.suite.families import DEFAULT_SUITE, Suite
from loadgen.workload.suite.workload import SuiteWorkload

TRIAL_TASKS = 4
BACKLOG = 4096
SHUTDOWN_S = 0.1


def serve(
    model: Path | str | None = None,
    *,
    card: Path | str | None = None,
    profile: Path | str | None = None,
    vllm_flags: str | Sequence[str] = (),
    vllm_version: str | None = None,
    acceptance: Shares = (),
    acceptance_length: Length = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    speed: float = 1.0,
    tasks: str = DEFAULT_SUITE,
    seed: int = 0,
    context: int | None = None,
    on_ready: Callable[[str, RunInfo], None] = lambda url, info: None,
    on_warning: Callable[[str], None] = lambda warning: None,
) -> None:
    """Serve the simulator behind vLLM's API until interrupted. `on_ready` gets the URL and the server's description."""
    require_range("--port", port, 0, 65535)
    require_range("--speed", speed, 0.001, 10_000)
    setup = resolve_setup(model, card, profile, vllm_flags, vllm_version=vllm_version)
    server = setup.start(allow_doubt=True)
    workload = make_workload(Load(tasks=tasks, seed=seed, context=context, limit=TRIAL_TASKS))
    if isinstance(workload, SuiteWorkload):
        workload.require_context(server.engine.max_model_len)
    drafts = given_rates(read_acceptance(acceptance, acceptance_length), server)
    drafts = drafts or rates_from_text(server, workload.text_sample)
    simulation = Simulation(server=server, hardware=setup.hardware, agents=TRIAL_TASKS, acceptance=drafts)
    trial = simulation.run(shapes_of(workload)).info  # says how far the profile covers such work
    stand_in = StandIn(simulation, trial.calibration, Suite(tasks, seed, context), speed, on_warning)
    run_to_end(_listen(stand_in.application(), host, port, lambda url: on_ready(url, trial)))


async def _listen(app: web.Application, host: str, port: int, on_ready: Callable[[str], None]) -> None:
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=SHUTDOWN_S)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=BACKLOG).start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise InputError(
                f"Cannot listen on {host}, port {port}: {reason}. Give another --port or --host."
            ) from error
        on_ready(f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}")
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
