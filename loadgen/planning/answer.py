"""The answer for one card: the line to serve, the steps that lead to it, and the levers that are left."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, takewhile
from math import ceil

from loadgen.analysis.run.summary import LATENCIES, p95_of
from loadgen.core.secrets import mask_arguments
from loadgen.core.vllm.draft_rates import length_of
from loadgen.core.warnings import Caveat, Kind, of_kind
from loadgen.planning import fleet
from loadgen.planning.candidate import CHOSEN_FLAGS, NO_SPECULATION, SPECULATION, Candidate
from loadgen.planning.capacity import CROWDED, DOUBLING_PAYS, Capacities, Trial, best_of
from loadgen.planning.costs import add_costs
from loadgen.planning.levers import (
    BACKEND,
    GPUS,
    OFFLOAD,
    Offer,
    moves_from,
    offers_at,
    typed_difference,
    ways_to_start,
)
from loadgen.planning.options import MAX_AGENTS
from loadgen.planning.question import Question, left_out_at
from loadgen.planning.reasons import why_work_differs
from loadgen.planning.results import Advice, Gain, LoadPoint, Rival
from loadgen.planning.rows import Rows, choice_of, variants_of
from loadgen.planning.search import LEAST_GAIN, PLAINLY_SMALL, Found, Search
from loadgen.planning.serve_command import agent_flags, command_warnings, serve_command
from loadgen.sim.acceptance.break_even import find_break_even
from loadgen.sim.acceptance.rates import DraftRates, published_for, rates_of
from loadgen.sim.sizing.attention_kernel import FLASHINFER

MORE_AND_FEWER = (0.25, 0.5, 0.75, 1.5)  # times the advised load
LEAST_MENDABLE = 0.02  # of the prompts' tokens


class Answer:
    """`rows` holds what has been simulated at any time. The other attributes are set by `find`."""

    start: Trial  # the user's own flags, at their best load
    found: Found
    advice: Advice

    def __init__(self, question: Question, capacities: Capacities, place: int) -> None:
        self.question, self.capacities, self.card = question, capacities, question.cards[place]
        ways = list(ways_to_start(question.yours[place], question))
        self._first = next((each for each in ways if not each.refusal), ways[0])
        self.rows = Rows(question, capacities, self.card.name, self._first)

    def find(self) -> bool:
        """False where nothing serves the workload on this card."""
        self.rows.simulate()
        if (start := self._own_capacity()) is None:
            return False
        self.start, self._search = start, Search(self.question, self.capacities, start, self.card.name)
        self.found = self._search.run()
        if self.question.goals.users and not self.found.advised.within:
            return False
        self.advice = self._advice()
        return True

    def warnings(self) -> Iterator[Caveat]:
        """Each row keeps all of its own. These are the ones that bear on the advice."""
        advised = self.found.advised
        server = advised.candidate.server
        yield from (each.about(self.card.name) for each in of_kind(advised.summary.warnings, Kind.EXTRAPOLATED))
        yield from server.warnings
        yield from command_warnings(server)
        if BACKEND in advised.candidate.changes and server.kernel.backend == FLASHINFER:
            own = advised.candidate.setup.draft().kernel.backend
            cure = f"Run the check, or keep your backend with `-- --attention-backend {own}`."
            yield Caveat(Kind.ASSUMED, "FlashInfer's speed is worked out from its design, and was never timed.", cure)
        if (context := server.engine.max_model_len) < self.question.longest_context:
            cause = (
                f"The longest task needs {self.question.longest_context:,} tokens, and the context on "
                f"{self.card.name} is {context:,}, so agents are taken to compact their history."
            )
            yield Caveat(Kind.TOO_LONG, cause, "Set their context window to match.")

    def _own_capacity(self) -> Trial | None:
        """Of the user's flags, or where those hang or do not start, of the first row that does."""
        for candidate in dict.fromkeys([self._first, *self.rows.candidates]):
            if self.capacities.refusal(candidate, self.question.row_loads):
                continue
            if users := self.question.goals.users:
                start = self._people_served(candidate, users)
            else:
                trials = self.rows.trials(candidate)
                start = self.capacities.capacity(candidate, best_of(trials).load) if trials else None
            if start and start.rate:
                return start
        return None

    def _people_served(self, candidate: Candidate, users: int) -> Trial | None:
        """If one server takes them all, no flag can save a card, so flags are judged by the tasks that they finish."""
        contexts = sorted(shape.longest_context for shape in self.question.sessions.shapes)
        guess = min(users, max(1, candidate.server.pool.tokens // contexts[len(contexts) // 2]))
        up_to_all = replace(self.capacities, loads=[load for load in self.capacities.loads if load < users] + [users])
        if (start := up_to_all.capacity(candidate, guess)) is None:
            return None
        self.rows.add([candidate], [trial.load for trial in up_to_all.around(candidate, guess)], "quick")
        if start.within and start.load == users:
            self.capacities = replace(self.capacities, loads=[users])
        return self.capacities.trial(candidate, start.load, "sure")

    def _advice(self) -> Advice:
        question, search, (advised, best, _) = self.question, self._search, self.found
        candidate, server = advised.candidate, advised.candidate.server
        self.rows.add(self.rows.candidates, [self.start.load], "quick")
        steps = search.steps(self.start, advised, Trial.beats)
        further = search.steps(advised, best, lambda new, old: new.worth > (old.within, LEAST_GAIN * old.worth[1]))
        arrivals = self.capacities.trial(candidate, advised.load, "arrivals") if question.traffic.load.rate else None
        keeps_up = arrivals and not arrivals.summary.overloaded and advised.rate > (question.traffic.load.rate or 0)
        slowest, fastest = advised.calibration.rate_factors or (1, 1)
        by_agents = self._by_agents(advised)
        calm = list(takewhile(lambda point: not point.thrashes, by_agents))
        *fewer, most = by_agents
        advice = Advice(
            **choice_of(candidate, self.card.name, advised.load),
            capacity_per_hour=advised.rate,
            capacity_range=(slowest * advised.rate, fastest * advised.rate),
            calibration=advised.calibration,
            too_long_share=left_out_at(server.engine.max_model_len, question.sessions),
            agents_before_thrashing=calm[-1].agents if calm else None,
            thrashes_at=by_agents[len(calm)].agents if len(calm) < len(by_agents) else None,
            agents_within_limits=max((point.agents for point in by_agents if point.within_limits), default=None),
            meets_limits=(arrivals if arrivals and keeps_up else advised).within,
            keeps_up=None if arrivals is None else bool(keeps_up),
            still_rising=most.agents == advised.load
            and all(advised.rate > DOUBLING_PAYS * point.capacity_per_hour for point in fewer),
            speculations=self._speculations(),
            variants=self._variants(),
            cards_per_replica=candidate.cards,
            summary=(arrivals or advised).summary,
            command=serve_command(server),
            flags=mask_arguments(agent_flags(server).arguments()),
            best_flags=mask_arguments(agent_flags(best.candidate.server).arguments()),
            change=advised.over(self.start).change,
            start=self._start_described(),
            gains=[self._gain(new, old) for old, new in pairwise(steps)],
            worth_measuring=[self._gain(new, old) for old, new in pairwise(further)],
            chosen_flags={
                f"--{name}": str(server.flags.text(name))
                for name in CHOSEN_FLAGS
                if name not in candidate.setup.flags and name not in candidate.changes
            },
            by_agents=by_agents,
        )
        offered = self._offers()
        priced = [self._gain(new, old, offer.needs) for offer, new, old in offered if new and old]
        priced += [self._ruled_out(offer) for offer, new, _ in offered if not new]
        priced += self._own_speculation_changed()
        priced += (self._gain(*each) for each in fleet.other_routings(question, self.capacities, advised))
        priced += self._mended()
        self._add_priced(advice, priced)
        wider = [new for offer, new, _ in offered if new and offer.lever == GPUS]
        others = [*filter(None, self._search.capacities(variants_of(candidate, question))), *wider]
        fleet.add_fleet(advice, question, self.capacities, advised, others)
        add_costs(advice, question)
        return advice

    def _add_priced(self, advice: Advice, priced: list[Gain]) -> None:
        def is_gain(gain: Gain) -> bool:
            if gain.within_limits not in (None, self.found.advised.within):
                return bool(gain.within_limits)
            return (gain.change or 0) > PLAINLY_SMALL - 1

        ranked = sorted(priced, key=lambda gain: -(gain.change or 0))
        advice.gains_not_taken = [gain for gain in ranked if is_gain(gain) and gain.needs]
        advice.no_gains = [gain for gain in ranked if gain not in advice.gains_not_taken]

    def _start_described(self) -> Gain:
        start = self._gain(self.start, self.start)
        start.flags = typed_difference(self.start.candidate, replace(self.start.candidate, changes={}))
        start.why, start.change_range, start.verdict = "", None, None
        return start

    def _gain(self, new: Trial, old: Trial, needs: str | None = None) -> Gain:
        ratio, flags = new.over(old), typed_difference(new.candidate, old.candidate)
        dropped = [word for word in typed_difference(old.candidate, new.candidate) if word.startswith("--")]
        one_server = new.candidate.deployment.replicas == self.start.candidate.deployment.replicas
        return Gain(
            flags=mask_arguments(flags),
            drops=[word for word in dropped if word not in flags],
            change=ratio.change,
            change_range=ratio.change_interval,
            verdict=ratio.verdict,
            why=why_work_differs(new, old),
            needs=needs,
            agents=new.promised_load if one_server else None,
            capacity_per_hour=new.rate if one_server else None,
            within_limits=new.within,
            cards=self.question.cards_for(new) if new.within else None,
        )

    def _by_agents(self, advised: Trial) -> list[LoadPoint]:
        capacities, candidate, goals = self.capacities, advised.candidate, self.question.goals
        near = (ceil(factor * advised.load) for factor in MORE_AND_FEWER)
        loads = sorted({advised.load, *(self.question.sweep.agents or (load for load in near if load <= MAX_AGENTS))})

        def point(load: int) -> LoadPoint | None:
            trial = capacities.known(candidate, load, "sure") or capacities.trial(candidate, load)
            if trial and load > advised.load and trial.within and trial.work > advised.work:  # perhaps only by luck
                trial = capacities.trial(candidate, load, "sure")
            if trial is None:
                return None
            return LoadPoint(
                agents=load,
                capacity_per_hour=trial.rate,
                p95_s={name: p95 for name in LATENCIES if (p95 := p95_of(trial.summary, name)) is not None},
                within_limits=goals.strain(trial.summary) <= 1,
                thrashes=capacities.thrashes(trial),
            )

        return list(filter(None, capacities.each("Trying more and fewer agents", point, loads)))

    def _speculations(self) -> list[Rival]:
        if (plain := self.found.speculations.get(NO_SPECULATION)) is None:
            return []
        drafting = [trial for trial in self.found.speculations.values() if trial is not plain]
        return self.capacities.each(
            "Finding where speculation breaks even", lambda trial: self._with_break_even(trial, plain), drafting
        )

    def _with_break_even(self, trial: Trial, plain: Trial) -> Rival:
        rival, candidate = self._rival(trial, plain), trial.candidate

        def speed_with(rates: DraftRates) -> float:
            other = replace(candidate, acceptance={candidate.speculation: rates})
            new, old = (self.capacities.trial(each, trial.load) for each in (other, candidate))
            return new.rate / old.rate if new and old else 0

        if rival.change is not None and not trial.counts_people and (drafts := trial.calibration.drafts):
            depth = candidate.server.drafter.tokens
            rival.break_even_length = find_break_even(
                1 + rival.change, drafts.length, depth, drafts.decode_share, speed_with
            )
            rival.acceptance_can_turn = rival.break_even_length is not None
        return rival

    def _variants(self) -> list[Rival]:
        variants = variants_of(self.found.advised.candidate, self.question)
        first, *others = list(filter(None, self._search.capacities(variants))) or [self.found.advised]
        return [self._rival(trial, first) for trial in others]

    def _rival(self, trial: Trial, other: Trial) -> Rival:
        server, known = trial.candidate.server, trial.candidate.draft_rates
        drafts, ratio = rates_of(server, known), trial.over(other) if trial.within == other.within else None
        published = published_for(server) if drafts else None
        return Rival(
            **choice_of(trial.candidate, self.card.name, trial.promised_load),
            flags=mask_arguments(typed_difference(trial.candidate, other.candidate)),
            capacity_per_hour=trial.rate,
            change=ratio.change if ratio else None,
            verdict=ratio.verdict if ratio else None,
            need=None if ratio else "limits",
            better=trial.beats(other),
            why=why_work_differs(trial, other),
            acceptance=list(drafts.rates) if drafts else None,
            acceptance_basis=drafts.basis if drafts else None,
            acceptance_known_to=len(known.rates) if known else None,
            acceptance_known_length=round(length_of(known.rates), 2) if known else None,
            published_lengths=(published.lowest, published.highest) if published else None,
        )

    def _offers(self) -> list[tuple[Offer, Trial | None, Trial | None]]:
        """Each with its trial and the one to set that against: both short, unless the short ones show a gain."""
        search, (advised, best, _) = self._search, self.found
        search.stage = f"Pricing the other levers on {self.card.name}"
        pulled = best.candidate.changes
        offers = [each for each in offers_at(advised, self.question) if each.needs or each.lever not in pulled]
        is_roomy = not self._is_short_of_memory(advised)
        idle = [each for each in offers if each.candidate.refusal or (each.lever == OFFLOAD and is_roomy)]
        offers = [each for each in offers if each not in idle]
        [at] = search.glances([advised.candidate], advised)
        quick = {
            trial.candidate: trial for trial in search.glances((each.candidate for each in offers), at, walks=True)
        }
        offers = [self._tuned(each, quick) for each in offers if each.candidate in quick]
        promising = [
            each.candidate for each in offers if quick[each.candidate].worth > (at.within, PLAINLY_SMALL * at.worth[1])
        ]
        sure = dict(zip(promising, search.capacities(promising), strict=True))
        return [
            *(
                (each, found, advised) if (found := sure.get(each.candidate)) else (each, quick[each.candidate], at)
                for each in offers
            ),
            *((each, None, None) for each in idle),
        ]

    def _tuned(self, offer: Offer, quick: dict[Candidate, Trial]) -> Offer:
        """A newer release is also worth the flags that it brings."""
        own, at = self.start.candidate.setup.release, quick[offer.candidate]
        if offer.candidate.setup.release is own:
            return offer
        moves = list(moves_from(at, self.question))
        new = [move for move in moves if any(name != SPECULATION and not own.takes(name) for name in move.changes)]
        if at.worth < self.found.advised.worth:  # a flag that helped may do harm there
            new += [move for move in moves if len(move.changes) < len(at.candidate.changes)]
        best = max([at, *self._search.glances(new, at, walks=True)], key=lambda trial: trial.worth)
        quick[best.candidate] = best
        return offer._replace(candidate=best.candidate) if best.worth[1] > PLAINLY_SMALL * at.worth[1] else offer

    def _is_short_of_memory(self, advised: Trial) -> bool:
        """Without a named load, the next one up counts too."""
        more = 1 if len(self.capacities.loads) == 1 else 1.5
        return self.capacities.fill(advised.candidate, more * advised.load) > CROWDED

    def _ruled_out(self, offer: Offer) -> Gain:
        flags = typed_difference(offer.candidate, self.found.advised.candidate)
        why = offer.candidate.refusal or "the KV cache holds every agent's context as it is"
        return Gain(flags=flags, change=None, why=why.rstrip("."), needs=offer.needs)

    def _own_speculation_changed(self) -> Iterator[Gain]:
        advised = self.found.advised
        better = [trial for trial in self.found.speculations.values() if trial.beats(advised)]
        if better and self.question.own_speculation_stays:
            best = max(better, key=lambda trial: trial.worth)
            yield self._gain(best, advised, "if you change your own speculation")

    def _mended(self) -> Iterator[Gain]:
        """The log's own cache misses, which no flag makes up for."""
        question, advised = self.question, self.found.advised
        traffic, own_misses = question.traffic, of_kind(question.sessions.warnings, Kind.LOST_REUSE)
        rewrites = (advised.summary.rewritten_fraction or 0) > LEAST_MENDABLE
        if not (question.sweep.search and traffic.load.trace and not traffic.load.mend and (own_misses or rewrites)):
            return
        sessions = traffic._replace(load=replace(traffic.load, mend="all")).sessions(question.goals.think_time)
        if sessions.shapes != question.sessions.shapes:
            mended = replace(self.capacities, sessions=sessions).capacity(advised.candidate, ceil(advised.load))
            if mended:
                yield self._gain(
                    mended, advised, "if your agent stops breaking the cache in the ways that `loadgen inspect` shows"
                )
