"""Engines and step prices so simple that a run's times can be worked out by hand."""

from dataclasses import replace

from loadgen.core.records import Run, RunInfo
from loadgen.core.shape import StepSize, growing_task
from loadgen.sim.engine.batch import EMPTY
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.groups import FullGroup, StateGroup
from loadgen.sim.fleet.agents import Fleet, run_agents

DENSE = EngineConfig(blocks=1000, max_model_len=4096)
GROUPS = (*[StateGroup(block_size=400)] * 3, FullGroup(block_size=400))
HYBRID = EngineConfig(groups=GROUPS, blocks=104, max_model_len=16384)
MTP = replace(HYBRID, draft_tokens=2, lookahead_tokens=2, block_drop=True)


class Flat:
    """Every step takes 10 ms and 3 J, and a prefill may first keep the GPU waiting for its launch."""

    idle_watts = 50.0
    holds_until = 0
    waits_for_longest_from = float("inf")

    def __init__(self, frontend_s=0.0, launch_s=0.0):
        self.batches = []
        self.frontend_s = lambda prompt_tokens: frontend_s
        self.launch_s = launch_s

    def price(self, batch, backlog_s):
        if batch == EMPTY:
            return 0.0, 0.0, 0.0
        self.batches.append(batch)
        return max(0.0, self.launch_s - backlog_s) if batch.prefill_requests else 0.0, 0.01, 300.0


class Curved:
    idle_watts = 50.0
    holds_until = 0
    waits_for_longest_from = float("inf")

    def price(self, batch, backlog_s):
        if batch == EMPTY:
            return 0.0, 0.0, 0.0
        seconds = 0.01 + 1e-4 * batch.prefill_tokens + 1e-3 * batch.decode_tokens + 1e-5 * batch.decode_context**0.7
        return max(0.0, 0.015 - backlog_s), seconds, 300.0 + batch.decode_requests

    def frontend_s(self, prompt_tokens):
        return 0.01


class Discard:
    def add(self, record):
        pass


def simulate(tasks, config=DENSE, cost=None, agents=1, duration_s=None, sampled=True, **options):
    run = Run(info=RunInfo(source="simulated", agents=agents))
    return run, run_agents(tasks, Fleet(config, cost or Flat(), **options), run, agents, duration_s, sampled)


def task(number, *prompts, output=10, prefix=0, delay_s=0.0, **options):
    sizes = [StepSize(prompt, output, delay_s if index else 0) for index, prompt in enumerate(prompts)]
    return growing_task(number, "family", prefix, sizes, **options)
