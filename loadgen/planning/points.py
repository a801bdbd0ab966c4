"""One simulation of a plan: what to simulate, and the job that does it in a worker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from loadgen.analysis.run.server_counters import moved
from loadgen.analysis.run.summarize import summarize
from loadgen.analysis.run.summary import Summary
from loadgen.core.records import Run, SolveRate
from loadgen.core.shape import TaskShape, shared_tokens, tokens_in
from loadgen.core.vllm import counters
from loadgen.planning.setting import Setting
from loadgen.sim.fleet.agents import People
from loadgen.sim.fleet.routing import ONE_SERVER, Deployment
from loadgen.sim.simulation import Simulation, typical_run
from loadgen.sim.sizing.server import Server

ROOMY_CONTEXTS = 16  # for each agent
LONG_PAUSE_S = 10.0  # a wait of this length is a person's, not a tool's
_LATENCIES = ("ttft_s", "first_ttft_s", "later_ttft_s", "tpot_s", "step_s", "task_s")


@dataclass(frozen=True)
class Point:
    setting: Setting
    agents: int  # or people
    deployment: Deployment = ONE_SERVER
    at_rate: bool = False  # tasks arrive at --rate, with the agents as a cap
    roomy: bool = False  # with a cache that evicts nothing that an agent needs
    speed: float = 1.0  # of the real server, as a multiple of the simulated one's
    draw: int = 0  # above 0: a shorter run on other tasks and with other luck, for the search
    thrashing: bool = False  # the search expects that of this draw, which is then longer


class PointResult(msgspec.Struct):
    summary: Summary
    reuse_after_pause: float | None = None  # the share of a person's history that was still cached after a long pause


@dataclass(frozen=True, kw_only=True)
class PointJob:
    point: Point
    tasks: Sequence[TaskShape]
    workload: str
    seed: int
    seeds: int = 1  # used only where the luck of a thrashing cache would outweigh a profile's own error
    solve_rate: SolveRate | None = None
    people: People | None = None
    shown: bool = False  # its summary may be printed, and so needs the gauges too

    def __call__(self) -> PointResult:
        point, setting = self.point, self.point.setting
        simulation = Simulation(
            server=_roomy_server(point) if point.roomy else setting.server,
            hardware=setting.setup.hardware,
            agents=point.agents,
            acceptance=setting.acceptance,
            deployment=point.deployment,
            people=self.people,
            sampled=self.shown,
        )
        runs = [simulation.run(self.tasks, self.seed)]
        if setting.setup.hardware.profile and moved(runs[0].info, counters.PREEMPTIONS):
            runs += [simulation.run(self.tasks, self.seed + offset) for offset in range(1, self.seeds)]
        run = typical_run(runs)
        run.info.workload, run.info.solve_rate = self.workload, self.solve_rate
        if self.people is None:
            return PointResult(summarize(run))
        return PointResult(_with_settled_latencies(run), _reuse_after_pause(run))


def _roomy_server(point: Point) -> Server:
    server = point.setting.server
    context = server.engine.max_model_len
    blocks = ROOMY_CONTEXTS * point.agents * server.layout.blocks_for(min(context, point.setting.longest_context))
    setup = replace(point.setting.setup, flags=server.flags)
    return setup.with_flags(f"--num-gpu-blocks-override {blocks} --max-model-len {context}").draft()


def _with_settled_latencies(run: Run) -> Summary:
    """People start with short contexts and leave one by one, and the times of both stretches would flatter a server."""
    summary, ends_s = summarize(run), sorted(task.end_s for task in run.tasks)
    start_s, end_s = ends_s[min(run.info.agents, len(ends_s)) - 1], max(task.arrival_s for task in run.tasks)
    steps = [step for step in run.steps if start_s <= step.start_s <= end_s]
    tasks = [task for task in run.tasks if start_s < task.end_s <= end_s]
    if not (steps and tasks):
        return summary
    settled = summarize(Run(info=run.info, steps=steps, tasks=tasks))
    return msgspec.structs.replace(summary, **{name: getattr(settled, name) for name in _LATENCIES})


def _reuse_after_pause(run: Run) -> float | None:
    """Only history counts: what a prompt shares with the person's last one, beyond what all of its family share."""
    shapes = {shape.task: shape for shape in run.workload}
    last: dict[int | None, tuple[float, TaskShape, int]] = {}
    history = found = 0
    for step in sorted((s for s in run.steps if not s.subagent and not s.failed), key=lambda step: step.start_s):
        shape, before = shapes[step.task], last.get(step.agent)
        last[step.agent] = step.end_s, shape, step.step
        if before and step.start_s - before[0] >= LONG_PAUSE_S:
            prompt = shape.steps[step.step].prompt
            common = tokens_in(prompt[:1])
            own = max(0, shared_tokens(before[1].steps[before[2]].prompt, prompt) - common)
            history, found = history + own, found + min(own, max(0, (step.cached_tokens or 0) - common))
    return found / history if history else None
