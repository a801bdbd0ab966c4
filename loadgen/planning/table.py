"""The sweep's simulations, and its rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from loadgen.analysis.run.summary import Summary
from loadgen.live.fleet.parallel_jobs import Runner
from loadgen.planning.goals import Goals
from loadgen.planning.results import Row
from loadgen.planning.setting import NO_SPECULATION, Setting
from loadgen.planning.tasks import TaskSupply
from loadgen.planning.trials import ROOMY_TASKS, THRASHING_SEEDS, Trial, simulate_once, simulate_roomy, unless_stuck
from loadgen.sim.sizing.server import Server, WouldNotStartError

T = TypeVar("T")

Progress = Callable[[str, int, int], None]  # what is being done, how many parts are done, and of how many

_ROOMY = 0  # in the place of an agent count


class Table:
    def __init__(self, settings: Sequence[Setting], supply: TaskSupply, goals: Goals) -> None:
        self.settings, self._supply, self._goals = settings, supply, goals
        self._servers: dict[int, Server] = {}
        self._refusals: dict[int, str] = {}
        self._counts: dict[str, list[int]] = {setting.site.name: [] for setting in settings}
        self._summaries: dict[tuple[int, int, bool], Summary] = {}  # by setting, agents, and whether at --rate
        self._stuck: dict[tuple[int, int, bool], str] = {}
        for index, setting in enumerate(settings):
            try:
                self._servers[index] = setting.start()
            except WouldNotStartError as refusal:
                self._refusals[index] = str(refusal)

    def fill(self, cards: Sequence[str], counts: Sequence[int], run: Runner, progress: Progress) -> None:
        for card in cards:
            self._counts[card] += counts
        jobs = {
            key: self._job(*key)
            for agents in (*reversed(counts), _ROOMY)
            for index in self._servers
            for at_rate in (False, True)
            if self.settings[index].site.name in cards and (key := (index, agents, at_rate)) not in self._summaries
            if not at_rate or (self._supply.load.rate and agents != _ROOMY)
        }
        keys = sorted(jobs, key=lambda key: key[1] != _ROOMY)  # so that an interrupted plan has whole rows
        stage = f"Simulating {counts[0]} agents" if len(counts) == 1 else "Simulating the sweep"
        for place, summary in reported(stage, [partial(unless_stuck, jobs[key]) for key in keys], run, progress):
            if isinstance(summary, str):
                self._stuck[keys[place]] = summary
            else:
                self._summaries[keys[place]] = summary
        for (index, _, _), reason in sorted(self._stuck.items(), reverse=True):
            self._servers.pop(index, None)  # a server that may hang is of no use at any agent count
            self._refusals[index] = reason

    def trials(self, card: str) -> list[list[Trial]]:
        """For each setting that finishes any task, by agents."""
        indices = (index for index in self._servers if self.settings[index].site.name == card)
        found = ([self._trial(index, agents) for agents in self._counts[card]] for index in indices)
        return list(filter(None, ([trial for trial in trials if trial and trial.capacity] for trials in found)))

    def rows(self) -> Iterator[Row]:
        """Those that an interruption left unsimulated are absent."""
        plain = {s.variant: index for index, s in enumerate(self.settings) if s.speculation == NO_SPECULATION}
        for index, setting in enumerate(self.settings):
            for agents in self._counts[setting.site.name]:
                if index in self._refusals:
                    yield Row(**choice_of(setting, agents), fits=False, reason=self._refusals[index])
                elif trial := self._trial(index, agents):
                    other = plain.get(setting.variant, index)
                    yield _row(trial, None if other == index else self._trial(other, agents))

    def _job(self, index: int, agents: int, at_rate: bool) -> Callable[[], Summary]:
        setting, server, supply = self.settings[index], self._servers[index], self._supply
        if agents == _ROOMY:
            tasks = supply.take(min(ROOMY_TASKS, supply.count_for(1)))
            return partial(simulate_roomy, setting, server, tasks, supply.kind, supply.load.seed)
        tasks = supply.arriving(agents) if at_rate else supply.take(supply.count_for(agents))
        return partial(simulate_once, setting, server, agents, tasks, supply.kind, supply.load.seed, THRASHING_SEEDS)

    def _trial(self, index: int, agents: int) -> Trial | None:
        pool, arrivals = (self._summaries.get((index, agents, at_rate)) for at_rate in (False, True))
        roomy, rate = self._summaries.get((index, _ROOMY, False)), self._supply.load.rate
        if index in self._refusals or pool is None or roomy is None or (rate and arrivals is None):
            return None
        server = self._servers[index]
        return Trial(
            setting=self.settings[index],
            server=server,
            pool=pool,
            arrivals=arrivals,
            roomy=roomy,
            rate=rate,
            goals=self._goals,
            too_long_share=self._supply.too_long_share(server.engine.max_model_len),
        )


def reported(stage: str, jobs: Sequence[Callable[[], T]], run: Runner, progress: Progress) -> Iterator[tuple[int, T]]:
    if jobs:
        progress(stage, 0, len(jobs))
    for done, result in enumerate(run(jobs), 1):
        yield result
        progress(stage, done, len(jobs))


def choice_of(setting: Setting, agents: int) -> dict[str, Any]:
    """The fields of a `Choice`."""
    return {
        "card": setting.site.name,
        "speculation": setting.speculation,
        "kv_cache_dtype": setting.kv_cache_dtype,
        "tensor_parallel_size": setting.gpus,
        "agents": agents,
    }


def _row(trial: Trial, baseline: Trial | None) -> Row:
    summary = trial.arrivals or trial.pool
    strain = trial.goals.strain(summary)
    row = Row(
        **choice_of(trial.setting, trial.agents),
        fits=True,
        max_model_len=trial.server.engine.max_model_len,
        capacity_per_hour=trial.capacity,
        thrashes=trial.thrashes,
        within_limits=None if strain is None else strain <= 1,
        summary=summary,
    )
    if baseline and baseline.capacity and baseline.too_long_share == trial.too_long_share:
        row.change, row.verdict = trial.against(baseline)
    return row
