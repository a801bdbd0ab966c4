"""How many replicas a number of people need, where each runs a task, pauses, and starts the next."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import ceil
from statistics import median_high
from typing import NamedTuple

from loadgen.planning.lab import Inquiry, Lab
from loadgen.planning.points import Point
from loadgen.planning.results import Bottleneck
from loadgen.planning.setting import Setting
from loadgen.planning.trials import Trial
from loadgen.sim.fleet.routing import MAX_REPLICAS, Deployment, SimulatedRouting

FIRST_STRIDE = 0.5  # of the count, away from a guess that only the KV size informs
NEAR_STRIDE = 0.12  # and away from a count that was found for a like case
CLOSE_ENOUGH = 0.03  # of the count; the luck of one simulation moves it by more


class FleetSize(NamedTuple):
    setting: Setting
    replicas: int

    @property
    def cards(self) -> int:
        return self.replicas * self.setting.cards


class SizedFleet(NamedTuple):
    """One card's answer."""

    size: FleetSize
    span: tuple[int, int] | None  # None: with the slowest server within the error, no count meets the limits
    replica: Trial  # one replica with its share of the people
    fleet: Trial
    bottleneck: Bottleneck | None
    options: list[FleetSize]  # for each KV type and number of GPUs, by one replica's simulation


class PeopleSizer:
    def __init__(self, lab: Lab, routing: SimulatedRouting) -> None:
        assert lab.goals.users
        self._lab, self._routing, self._users = lab, routing, lab.goals.users

    def size(self, settings: Sequence[Setting], *, every_width: bool) -> Inquiry[SizedFleet | None]:
        """`settings` are one card's, the plainest first. Unless `every_width`, GPUs double only while that pays."""
        options: list[FleetSize] = []
        for width, same_width in groupby(settings, lambda setting: setting.tensor_parallel_size):
            fewest = min((option.cards for option in options), default=None)
            for _, variant in groupby(same_width, lambda setting: setting.variant):
                options += filter(None, [(yield from self._best_speculation(list(variant), fewest))])
            if not every_width and fewest and (fewest <= width or fewest == min(option.cards for option in options)):
                break
        for option in sorted(options, key=lambda option: option.cards):
            if sized := (yield from self._confirmed(option, options)):
                return sized
        return None

    def _best_speculation(self, settings: Sequence[Setting], cards: int | None) -> Inquiry[FleetSize | None]:
        """The plainest stands, unless another saves a replica by more than the simulator's error."""
        best = None
        for setting in settings:
            if self._lab.refusal(setting):
                yield [Point(setting, 1)]
            elif best is None:
                guess = ceil(cards / setting.cards) if cards else self._guess(setting)
                replicas = yield from self._fewest(partial(self._share, setting), guess, FIRST_STRIDE)
                best = FleetSize(setting, replicas) if replicas else None
            elif (to_beat := self._clearly_fewer(best)) and (yield from self._serves(self._share(setting, to_beat))):
                replicas = yield from self._fewest(partial(self._share, setting), to_beat, NEAR_STRIDE)
                best = FleetSize(setting, replicas or to_beat)
        return best

    def _confirmed(self, option: FleetSize, options: list[FleetSize]) -> Inquiry[SizedFleet | None]:
        """One replica's result misses how unevenly a router loads them, so the whole fleet decides."""
        setting = option.setting

        def whole(replicas: int) -> Point:
            return Point(setting, self._users, Deployment(replicas, self._routing))

        replicas = yield from self._fewest(whole, option.replicas, CLOSE_ENOUGH)
        if replicas is None:
            return None
        yield [share := self._share(setting, replicas)]
        replica, fleet = self._lab.trial(share), self._lab.trial(whole(replicas))
        if not (replica and fleet):
            return None
        ends = []
        for speed in replica.calibration.rate_factors or (1, 1):
            ends.append(
                (yield from self._fewest(partial(self._share, setting, speed=speed), option.replicas, NEAR_STRIDE))
            )
        most, fewest = (end and max(1, end + replicas - option.replicas) for end in ends)
        span = (min(fewest, replicas), max(most, replicas)) if most and fewest else None
        bottleneck = yield from self._bottleneck(option)
        return SizedFleet(FleetSize(setting, replicas), span, replica, fleet, bottleneck, options)

    def _bottleneck(self, size: FleetSize) -> Inquiry[Bottleneck | None]:
        """At the lightest load that missed a limit: would more memory have met it? If not, where did the time go?"""
        lab, served = self._lab, self._share(size.setting, size.replicas)
        trials = lab.trials(size.setting, served.deployment)
        missed = next((trial for trial in trials if trial.agents > served.agents and (trial.strain or 0) > 1), None)
        if missed is None:
            return None
        if (yield from self._serves(replace(missed.point, roomy=True))):
            return "kv_memory"
        roomy = lab.results[replace(missed.point, roomy=True)].summary
        late = roomy.ttft_s and lab.goals.max_ttft and roomy.ttft_s.p95 > lab.goals.max_ttft
        mostly_waits = roomy.ttft_s and roomy.step_s and roomy.ttft_s.p50 > roomy.step_s.p50 / 2
        return "prefill" if late or mostly_waits else "decode"

    def _fewest(self, point_for: Callable[[int], Point], guess: int, stride: float) -> Inquiry[int | None]:
        """The fewest replicas that meet the limits: strides that double away from the guess, then halving."""
        most = min(self._users, MAX_REPLICAS)
        too_few, enough, replicas = 0, None, min(guess, most)
        while True:
            if (yield from self._serves(point_for(replicas))):
                enough = replicas
            elif (too_few := replicas) == most:
                return None
            if enough is None:
                replicas = min(most, ceil(too_few * (1 + stride)))
            elif enough - too_few <= max(1, CLOSE_ENOUGH * enough):
                return enough
            else:
                replicas = (too_few + enough) // 2 if too_few else max(1, int(enough / (1 + stride)))
            stride = min(1, 2 * stride)

    def _serves(self, point: Point) -> Inquiry[bool]:
        """A server that is so much faster is the same as one with pauses and limits so much longer."""
        yield [point]
        trial = self._lab.trial(point)
        return trial is not None and (trial.strain or 0) <= point.speed

    def _share(self, setting: Setting, replicas: int, speed: float = 1.0) -> Point:
        return Point(setting, ceil(self._users / replicas), speed=speed)

    def _guess(self, setting: Setting) -> int:
        """As many as hold a typical context for everyone."""
        return ceil(self._users * median_high(self._lab.supply.contexts) / setting.server.pool.tokens)

    def _clearly_fewer(self, size: FleetSize) -> int:
        trial = self._lab.trial(self._share(size.setting, size.replicas))
        error = (trial and trial.calibration.ratio_error) or 0
        return min(size.replicas - 1, int(size.replicas / (1 + error)))
