"""One replica in simulation, under traffic that is fitted until it leaves the observed figures."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil, log

from msgspec.structs import replace as with_fields

from loadgen.core.bracket import Bracket
from loadgen.diagnosis.causes import SOME_MISSES, Signs
from loadgen.diagnosis.results import Reproduced
from loadgen.diagnosis.traffic import SHARED_SHARE, Traffic, sharing, with_agents
from loadgen.planning.candidate import Candidate
from loadgen.planning.capacity import Capacities, Trial
from loadgen.planning.memory import Memory
from loadgen.planning.options import Goals
from loadgen.workload.sessions import Sessions

CLOSE = 0.02  # in the cached share
SEVERAL_KINDS = 4
CACHED_AGREES, TIME_AGREES, PREEMPTIONS_AGREE = 0.08, 1.5, 0.1
CACHED_REFUTES, TIME_REFUTES = 0.25, 2.5


class HangsError(Exception):
    pass


@dataclass(frozen=True)
class Twin:
    signs: Signs
    candidate: Candidate
    goals: Goals
    memory: Memory
    _capacities: dict[Traffic, Capacities] = field(default_factory=dict, init=False)

    def under(self, traffic: Traffic) -> Capacities:
        """Kept, since making and hashing the sessions costs more than finding a remembered simulation."""
        if traffic not in self._capacities:
            sessions = Sessions(traffic.shapes(self.candidate.server.engine.max_model_len), compacts=False)
            self._capacities[traffic] = Capacities(sessions, self.goals, self.memory)
        return self._capacities[traffic]

    def trial(self, traffic: Traffic) -> Trial:
        if found := self.under(traffic).trial(self.candidate, traffic.agents):
            return found
        raise HangsError

    def missed(self, traffic: Traffic) -> float:
        """By how much the simulation caches more of the prompt tokens than the server did."""
        return (self.trial(traffic).summary.cached_fraction or 0) - self.signs.observed.cached_fraction

    @cached_property
    def fits(self) -> list[Traffic]:
        """The best first. A second one misses the cached share on the other side."""
        guess = self.signs.traffic
        if not self.signs.caches or abs(self.missed(guess)) < CLOSE:
            return [guess]
        if not 0 < self.missed(guess) < SOME_MISSES or self.signs.preempts:
            crowded = min(map(self._crowded, self._starts()), key=self._strain)
            nearly = self.missed(crowded[0]) < min(CACHED_AGREES, max(CLOSE, self.missed(guess) / 2))
            if nearly or len(crowded) == 2 or self.signs.preempts:
                return crowded
        rewritten = (self.trial(guess).summary.cached_fraction or 0) * guess.prompt_tokens - guess.shared_tokens
        share = min(1.0, self.missed(guess) * guess.prompt_tokens / max(rewritten, 1))
        return [with_fields(guess, changing_fraction=round(share, 2))]

    def _starts(self) -> list[Traffic]:
        """Few hits may mean that little is shared, or that several system prompts evict each other."""
        guess = self.signs.traffic
        several = with_fields(sharing(guess, SHARED_SHARE * guess.first_prompt_tokens), kinds=SEVERAL_KINDS)
        return [guess, several] if guess.shared_tokens < several.shared_tokens / 2 else [guess]

    def _strain(self, fits: Sequence[Traffic]) -> float:
        """How far a fit is from the cached share, and from the agents that were seen."""
        return abs(self.missed(fits[0])) * (len(fits) == 1) + abs(log(fits[0].agents / self.signs.traffic.agents)) / 4

    def _crowded(self, guess: Traffic) -> list[Traffic]:
        """Varies what the metrics leave open: how many agents pause unseen, and how much their prompts share."""
        observed = self.signs.observed
        if self.missed(guess) < 0:
            cached = observed.cached_fraction * guess.prompt_tokens + 2 * self.signs.match_unit
            most_shared = max(guess.shared_tokens, min(cached, 0.8 * guess.prompt_tokens))
            fewer = with_agents(guess, observed, max(1, round(observed.in_flight)))
            options = [*(sharing(guess, most_shared * share) for share in (1, 0.8)), fewer, sharing(fewer, most_shared)]
        else:
            most = guess.agents * (1.5 if self.signs.preempts else 0.5)
            options = [sharing(guess, guess.shared_tokens * (0.6 if guess.kinds == 1 else 1))]
            options += (with_agents(options[0], observed, guess.agents + ceil(most * n / 6)) for n in range(1, 7))
        options = sorted({guess, *options}, key=lambda traffic: (traffic.held_tokens, traffic.agents))
        bracket = Bracket(0, len(options) - 1)
        bracket.tell(options.index(guess), self.missed(guess) > 0)
        bracket.find(lambda place: self.missed(options[place]) > 0)
        nearest = (options[place] for place in (bracket.within, bracket.beyond) if place is not None)
        return sorted(nearest, key=lambda traffic: abs(self.missed(traffic)))

    def between(self, values: Sequence[float]) -> float:
        """Of a figure for each of `fits`, what a traffic that met the cached share exactly would give."""
        if len(values) == 1:
            return values[0]
        near, far = (abs(self.missed(traffic)) for traffic in self.fits)
        return (values[0] * far + values[1] * near) / (near + far)

    @cached_property
    def check(self) -> list[Reproduced]:
        """Only the cached share was fitted. The times and the preemptions test the model, the card and the flags."""
        by_fit = [self._figures(traffic) for traffic in self.fits]
        rows = []
        for name in by_fit[0]:
            measured, simulated = getattr(self.signs.observed, name), self.between([each[name] for each in by_fit])
            if name.endswith("_s"):
                agrees = _factor(measured, simulated) < TIME_AGREES
            else:
                allowed = CACHED_AGREES if name == "cached_fraction" else PREEMPTIONS_AGREE + measured / 2
                agrees = abs(simulated - measured) < allowed
            rows.append(Reproduced(figure=name, measured=measured, simulated=simulated, agrees=agrees))
        return rows

    @property
    def is_refuted(self) -> bool:
        cached, request, *_ = self.check
        return (
            abs(cached.simulated - cached.measured) > CACHED_REFUTES
            or _factor(request.measured, request.simulated) > TIME_REFUTES
        )

    def _figures(self, traffic: Traffic) -> dict[str, float]:
        summary = self.trial(traffic).summary
        decode_s = (traffic.output_tokens - 1) / (summary.decode_tokens_per_s or float("inf"))
        return {
            "cached_fraction": summary.cached_fraction or 0,
            "request_s": traffic.agents * (summary.wall_s or 0) / max(1, summary.steps) - traffic.pause_s,
            "decode_s": decode_s,
            "preemptions_per_request": (summary.preemptions or 0) / max(1, summary.steps),
        }


def _factor(one: float, other: float) -> float:
    """Ten milliseconds are within any simulation's error."""
    return (max(one, other) + 0.01) / (min(one, other) + 0.01)
