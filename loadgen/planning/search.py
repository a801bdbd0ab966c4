"""From the user's flags to the best line, and back to those of its flags whose gain exceeds the simulator's error."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from math import inf
from typing import NamedTuple

from loadgen.planning.candidate import NO_SPECULATION, SPECULATION, Candidate
from loadgen.planning.capacity import Capacities, Trial, best_of
from loadgen.planning.levers import GPUS, OFFLOAD, helped, levers_at, moves_from
from loadgen.planning.question import Question
from loadgen.planning.speculations import with_speculation

LEAST_GAIN = 1.01  # a flag that gains less is not worth its place in a line
FAR_BEHIND = 0.93  # in a short window. Such a move is not tried again, nor such a line at length
HOPELESS = 0.8  # of a line that drafts, against the best without, after a round of its own
PLAINLY_SMALL = 1.04  # a gain that no longer window will lift above the error
WIDER_MAY_PAY = 1.2  # the error is far larger between numbers of GPUs
MOST_ROUNDS = 4
FINALISTS = 3
CLOSE = 0.96
MORE_SLACK = 0.7  # of the strain


class Found(NamedTuple):
    advised: Trial
    best: Trial  # with the flags whose gain is within the error, too
    speculations: dict[str, Trial]  # each, on the flags that are advised with it


class Search:
    """`start` is the user's own flags at their capacity."""

    def __init__(self, question: Question, capacities: Capacities, start: Trial, card: str) -> None:
        self._question, self._capacities, self._start, self._card = question, capacities, start, card
        self._anchor = start  # from whose load the others are found
        self.stage = f"Searching the flags on {card}"
        self._measured: dict[Candidate, Trial | None] = {start.candidate: start}

    def run(self) -> Found:
        start, question = self._start, self._question
        [first] = self.glances([start.candidate], start)
        own = self._climb(self._widened(first))
        drafting = [] if question.own_speculation_stays else self._climb_with_other_drafts(own[0])
        self.stage = f"Measuring the best lines on {self._card}"
        peaks = [self._winner(trials, own[0]) for trials in (own, drafting) if trials]
        kept, *others = (self._pruned(peak) for peak in peaks)
        lines = {
            name: with_speculation((others[0] if others else kept).candidate, name)
            for name in (*question.speculations, *(other.candidate.speculation for other in others))
        }
        lines[kept.candidate.speculation] = kept.candidate
        speculations = self._by_speculation(lines, kept)
        better = [each for each in speculations.values() if each.beats(kept) and not question.own_speculation_stays]
        advised = max(better, key=_merit, default=kept)
        if not advised.beats(start):
            advised = start
        self._anchor = advised
        unsure = [] if question.own_speculation_stays else [self._measured.get(line) for line in lines.values()]
        return Found(advised, max([advised, *peaks, *filter(None, unsure)], key=_merit), speculations)

    def capacities(self, candidates: Sequence[Candidate]) -> list[Trial | None]:
        """By long windows. Each candidate has one answer, so that no two parts of a plan disagree."""
        due = [each for each in dict.fromkeys(candidates) if each not in self._measured and not each.refusal]
        found = self._capacities.each(self.stage, self._capacity, due)
        self._measured |= dict(zip(due, found, strict=True))
        return [self._measured.get(each) for each in candidates]

    def glances(self, candidates: Iterable[Candidate], at: Trial, *, walks: bool = False) -> list[Trial]:
        """By short windows: at the load of `at`, and at others only where the change may move the best load.

        A line that is behind because it thrashes or misses the limits gets its own best load only with `walks`.
        """
        unique = dict.fromkeys(candidates)
        trials = self._capacities.each(self.stage, lambda each: self._glance(each, at, walks), unique)
        return [trial for trial in trials if trial]

    def steps(self, first: Trial, last: Trial, counts: Callable[[Trial, Trial], bool]) -> list[Trial]:
        """From one line to another, the largest change first. One whose gain does not count joins the next."""
        path, goal = [first.candidate], last.candidate.changes
        left = [name for name in {**path[0].changes, **goal} if goal.get(name) != path[0].changes.get(name)]
        while left:
            ahead = {path[-1].changed(name, goal.get(name)): name for name in left}
            adding = [each for each, name in ahead.items() if name in goal] or list(ahead)
            glances = self.glances(adding, last, walks=True) if len(adding) > 1 else []
            path.append(max(glances, key=_merit).candidate if glances else adding[0])
            left.remove(ahead[path[-1]])
        reached = [first]
        for trial in filter(None, self.capacities(path[1:-1])):
            if counts(trial, reached[-1]):
                reached.append(trial)
        while len(reached) > 1 and not counts(last, reached[-1]):
            reached.pop()
        return [*reached, last] if len(path) > 1 else reached

    def _capacity(self, candidate: Candidate) -> Trial | None:
        return self._capacities.capacity(candidate, self._capacities.load_like(self._anchor, candidate))

    def _glance(self, candidate: Candidate, at: Trial, walks: bool) -> Trial | None:
        if candidate.refusal:
            return None
        capacities, offloads = self._capacities, OFFLOAD in candidate.changes.keys() ^ at.candidate.changes.keys()
        if (trial := capacities.trial(candidate, capacities.load_like(at, candidate))) is None:
            return None
        if at.counts_people:
            return _promise(best_of(capacities.around(candidate, trial.load)) if offloads else trial)
        is_another_server = walks or candidate.speculation != at.candidate.speculation
        if is_another_server and trial.may_thrash and _is_behind(trial, at, FAR_BEHIND):
            moves = True
        elif at.within and not trial.within:
            moves = walks or trial.work / trial.cards > FAR_BEHIND * at.work / at.cards
        else:
            moves = (offloads and at.crowded) or (at.strain > 0.5 and trial.strain < MORE_SLACK * at.strain)
        return best_of(capacities.around(candidate, trial.load)) if moves else trial

    def _widened(self, at: Trial) -> Trial:
        """For a fleet, a server's GPUs double for as long as that saves cards by more than the error."""
        levers = [lever for lever in levers_at(at, self._question) if lever.name == GPUS and lever.needs]
        if not (self._question.is_of_a_fleet and levers and (self._question.cards_for(at) or inf) > at.cards):
            return at
        glances = self.glances([at.candidate.changed(GPUS, levers[0].values[0])], at, walks=True)
        if not glances or _is_behind(glances[0], at, WIDER_MAY_PAY):
            return at
        narrow, wide = self.capacities([at.candidate, glances[0].candidate])
        pays = narrow and wide and wide.beats(narrow) and self._needs_no_more_cards(wide, narrow)
        return self._widened(glances[0]) if pays else at

    def _climb(self, at: Trial, rival: Trial | None = None) -> list[Trial]:
        """Every line that it met, the best first. Each round tries every move, and then the helpful ones together."""
        met, spurned = {at.candidate: at}, set[tuple[str, str]]()
        for _ in range(MOST_ROUNDS // (1 + at.counts_people)):
            moves = [each for each in moves_from(at, self._question) if each != at.candidate and each not in met]
            tried = self.glances((each for each in moves if not spurned & set(each.changes.items())), at)
            tried = [trial for trial in tried if self._needs_no_more_cards(trial, at)]
            for trial in (trial for trial in tried if _is_behind(trial, at, FAR_BEHIND)):
                spurned |= set(trial.candidate.changes.items()) - set(at.candidate.changes.items())
            helpful = sorted((trial for trial in tried if _merit(trial) > _merit(at)), key=_merit)
            mixes = {_together(at.candidate, helpful[-count:]) for count in (2, 3, len(helpful)) if helpful[1:]}
            tried += self.glances(sorted(mixes, key=lambda each: each.key), helpful[-1]) if mixes else []
            met |= {trial.candidate: trial for trial in tried}
            if not helpful:
                break
            before, at = at, max(tried, key=_merit)
            at = best_of(self._capacities.around(at.candidate, at.promised_load))
            met[at.candidate] = at = _promise(at) if at.counts_people else at
            self.stage = f"Best so far on {self._card}: {at.rate:,.0f} tasks an hour"
            if not _is_behind(before, at, 1 / LEAST_GAIN) or (rival and _is_behind(at, rival, HOPELESS)):
                break
        return sorted(met.values(), key=_merit, reverse=True)

    def _climb_with_other_drafts(self, own: Trial) -> list[Trial]:
        """Drafts may lose by themselves and win beside other flags, so each also starts with all of those."""
        names = [name for name in self._question.speculations if name != own.candidate.speculation]
        alone = [with_speculation(own.candidate, name) for name in names]
        starts = [helped(line, own, self._question) for line in alone]
        if not own.counts_people:  # whose windows are dear
            starts += alone
        if not (tried := self.glances(starts, own)):
            return []
        best = max(tried, key=_merit)
        climbed = [] if _is_behind(best, own, HOPELESS**2) else self._climb(best, own)
        return sorted([*tried, *climbed], key=_merit, reverse=True)

    def _winner(self, trials: Sequence[Trial], rival: Trial) -> Trial:
        """Luck decides among lines that are close, so the first few get a long window."""
        distinct: dict[float, Trial] = {}
        for trial in trials:
            distinct.setdefault(trial.rate, trial)  # a flag that changes nothing leaves the very same rate
        first, *others = distinct.values()
        close = [trial for trial in others if not any(_is_behind(trial, each, CLOSE) for each in (first, rival))]
        self._anchor = first
        found = self.capacities(
            [trial.candidate for trial in [first, *close][: 1 if first.counts_people else FINALISTS]]
        )
        return max(filter(None, found), key=_merit, default=self._start)

    def _pruned(self, line: Trial) -> Trial:
        """Takes out the weakest flag for as long as the line does not beat itself without it."""
        self._anchor, candidate = line, line.candidate
        own = self._start.candidate.changes
        while levers := [
            name for name, value in candidate.changes.items() if name != SPECULATION and value != own.get(name)
        ]:
            [at] = self.glances([candidate], line)
            shorter = self.glances((candidate.changed(name, own.get(name)) for name in levers), at, walks=True)
            if not shorter:
                break
            weakest = max(shorter, key=lambda trial: trial.worth)
            if _is_behind(weakest, at, 1 / PLAINLY_SMALL):
                whole, without = self.capacities([candidate, weakest.candidate])
                if whole and (without is None or whole.beats(without)):
                    break
            candidate = weakest.candidate
        return self.capacities([candidate])[0] or line

    def _by_speculation(self, lines: dict[str, Candidate], kept: Trial) -> dict[str, Trial]:
        """One that is far behind keeps its short window."""
        unmeasured = [line for line in lines.values() if line not in self._measured]
        [at] = self.glances([kept.candidate], kept)
        found = {trial.candidate: trial for trial in self.glances(unmeasured, at, walks=True)}
        close = [
            line
            for name, line in lines.items()
            if line not in found or name == NO_SPECULATION or not _is_behind(found[line], at, 1)
        ]
        found |= {trial.candidate: trial for trial in self.capacities(close) if trial}
        return {name: found[line] for name, line in lines.items() if line in found}

    def _needs_no_more_cards(self, trial: Trial, at: Trial) -> bool:
        """More work on each GPU is no gain for a demand that fewer GPUs meet."""
        wider = trial.cards > at.cards and at.within
        return not wider or (self._question.cards_for(trial) or 0) < (self._question.cards_for(at) or 1)


def _promise(trial: Trial) -> Trial:
    """People are judged by how many a line would serve, which one window only suggests."""
    if trial.load == 1 and not trial.within:
        return trial
    return replace(trial, room=1 / trial.pressure, strain=min(1, trial.strain), overflows=False)


def _merit(trial: Trial) -> tuple[bool, float]:
    """A p95 has more luck in it than a rate."""
    within, work = trial.worth
    return within, work / (PLAINLY_SMALL if trial.counts_people else LEAST_GAIN) ** len(trial.candidate.changes)


def _is_behind(trial: Trial, other: Trial, share: float) -> bool:
    within, work = other.worth
    return trial.worth < (within, share * work)


def _together(candidate: Candidate, moves: Sequence[Trial]) -> Candidate:
    """Where two moves turn one lever, the later wins."""
    differences = [
        (name, move.candidate.changes.get(name))
        for move in moves
        for name in {**candidate.changes, **move.candidate.changes}
        if move.candidate.changes.get(name) != candidate.changes.get(name)
    ]
    return reduce(lambda line, pair: line.changed(*pair), differences, candidate)
