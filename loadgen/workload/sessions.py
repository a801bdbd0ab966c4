"""A steady load from a set of sessions: agents start in mid-session, and a fresh one follows each that ends."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, count, pairwise
from math import sqrt
from operator import mul
from random import Random
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.core.errors import InputError
from loadgen.core.records import NOMINAL_SECONDS, Window, Work
from loadgen.core.shape import Origin, Segment, StepShape, TaskShape, conversations, first_tokens, shared_tokens
from loadgen.core.warnings import Caveat, Kind
from loadgen.workload.compaction import USUAL_OPENING, compacted
from loadgen.workload.conversation import TextSample

SITTING_ENDS_S = 3600  # assumed: no cache in use keeps a conversation for longer
COMMON_SHARE = 0.05  # of the sessions: text that opens so many of them is a system prompt, and no session's own
LINKED_SHARE = 0.1
SPELLS = 0.7  # of the deviation of the agents' contexts together, as benchmarks/steady_window.py finds

Place = tuple[int, int]  # a sub-agent's number and a step's

_ONE_SESSION = Caveat(
    Kind.FEW_TASKS,
    "The figures rest on a single session, which every agent repeats with its first prompt shared.",
    "Give a folder of logs to measure your usual mix.",
)


class Sessions:
    """Made once, and played on any number of servers. The shapes' waits are taken as they are."""

    def __init__(
        self,
        shapes: Sequence[TaskShape],
        *,
        people: bool = False,
        think_s: float = 0.0,
        follow_ups: int | None = None,
        compacts: bool = True,
        waits_cut: int = 0,
        warnings: Sequence[Caveat] = (),
        text: TextSample | None = None,
    ) -> None:
        """People pause for `think_s` between tasks, on average. With `follow_ups`, a context's length, a person's next
        task continues the conversation while it fits."""
        self.shapes, self.people, self.think_s, self.compacts = shapes, people, think_s, compacts
        self.waits_cut, self.follow_ups, self._text = waits_cut, follow_ups, text
        self.warnings = [*warnings, *[_ONE_SESSION] * (len(shapes) == 1)]
        self._pools: dict[int | None, _Pool] = {}

    def text_sample(self) -> TextSample:
        return self._text or TextSample()

    @cached_property
    def longest_context(self) -> int:
        return max(shape.longest_context for shape in self.shapes)

    def plays(self, agents: int, context: int | None, seed: int) -> "Plays":
        return Plays(self._pool(context), agents, seed)

    def contexts(self, context: int | None) -> tuple[float, float, float]:
        """The tokens that all sessions share, and the mean and deviation of a prompt at any moment."""
        return self._pool(context).contexts

    def _pool(self, context: int | None) -> "_Pool":
        if context and context >= max(self.longest_context, self.follow_ups or 0):
            context = None
        if context not in self._pools:
            self._pools[context] = _Pool(self, context)
        return self._pools[context]


class _Session(NamedTuple):
    source: int  # its place among the shapes
    shape: TaskShape
    work: dict[Place, Work]
    is_followed: bool  # by the next of the pool, in the same conversation


class _Pool:
    """The sessions as they go on a server with this context."""

    def __init__(self, sessions: Sessions, context: int | None) -> None:
        self.people, self.think_s, self.compacted_for = sessions.people, sessions.think_s, context
        fitted = [compacted(shape, context) if sessions.compacts else shape for shape in sessions.shapes]
        kept = {n: shape for n, shape in enumerate(fitted) if not context or shape.longest_context <= context}
        if not kept:
            raise InputError(
                f"A context of {context:,} tokens is too short for this workload, even with its history summarised: "
                f"its first prompts have {min(shape.steps[0].prompt_tokens for shape in fitted):,} tokens or more. "
                "Raise vLLM's --max-model-len."
            )
        self.too_long, self.follow_ups = len(fitted) - len(kept), sessions.follow_ups
        if all(shape is sessions.shapes[source] for source, shape in kept.items()):
            self.compacted_for = None
        self.common, self.is_linked = _common_text(list(kept.values()))
        self.sessions: list[_Session] = []
        room = min(sessions.follow_ups or 0, context or sessions.follow_ups or 0) if self.people else 0
        for source, shape in kept.items():
            if room and self.sessions and (follow_up := _continued(self.sessions[-1].shape, shape, room)):
                self.sessions[-1], shape = self.sessions[-1]._replace(is_followed=True), follow_up
            self.sessions.append(_Session(source, shape, dict(self._work_of(shape)), is_followed=False))
        self.openers = [n for n in range(len(self.sessions)) if not (n and self.sessions[n - 1].is_followed)]

    def sitting(self, first: int) -> range:
        """A session and those that continue its conversation."""
        return range(first, next(n for n in count(first) if not self.sessions[n].is_followed) + 1)

    def wait_s(self, step: StepShape) -> float:
        return 0.0 if self.ends_sitting(step) else step.delay_s

    def ends_sitting(self, step: StepShape) -> bool:
        """The person has left, and another has their place. The session goes on with nothing cached."""
        return self.people and step.delay_s > SITTING_ENDS_S

    @cached_property
    def mean_task(self) -> list[float]:
        every_step = (work.amounts for session in self.sessions for work in session.work.values())
        wait_s, *others = (sum(column) / len(self.sessions) for column in zip(*every_step, strict=True))
        return [wait_s + self.think_s, *others]

    def starts(self, agents: int, rng: Random) -> list[tuple[int, int, float]]:
        """For each agent a session, a step of it, and the seconds since that step's reply.

        A step is as likely as it lasts long, as at any moment of a steady load. The draws are spread evenly over the
        prompts' lengths, so that the agents together hold as much as they do on average.
        """
        steps, ends_s = self._timeline
        starts = []
        for agent in range(agents):
            time_s = (agent + rng.random()) / agents * ends_s[-1]
            at = min(bisect_right(ends_s, time_s), len(steps) - 1)
            _, number, index, wait_s = steps[at]
            starts.append((number, index, max(0.0, wait_s - (ends_s[at] - time_s))))
        rng.shuffle(starts)
        return starts

    def spells(self, agents: float, kv_tokens: float) -> float:
        """Where the agents' contexts only sometimes fit, the cache thrashes in spells that a short window may miss."""
        opening, mean, deviation = self.contexts
        held, varying = opening + agents * (mean - opening), sqrt(agents) * deviation
        is_about_full = abs(held - kv_tokens) < 3 * varying + kv_tokens / 10
        return round(min(1, SPELLS * varying / held), 4) if is_about_full and agents > 1 else 0

    @cached_property
    def contexts(self) -> tuple[float, float, float]:
        steps, ends_s = self._timeline
        tokens, lengths_s = [step[0] for step in steps], [end - start for start, end in pairwise([0.0, *ends_s])]
        mean = fmean(tokens, lengths_s)
        opening = fmean(each.work[0, 0].prompt_tokens - each.work[0, 0].new_tokens for each in self.sessions)
        return opening, mean, sqrt(fmean([(each - mean) ** 2 for each in tokens], lengths_s))

    @cached_property
    def _timeline(self) -> tuple[list[tuple[int, int, int, float]], list[float]]:
        """The sessions' own steps from the shortest prompt to the longest, and their nominal times end to end."""
        steps, lengths_s = [], {}
        for number, session in enumerate(self.sessions):
            for index in range(len(own := session.shape.steps)):
                work, following = session.work[0, index], own[index + 1 : index + 2]
                wait_s = self.wait_s(following[0]) if following else self.think_s
                subagents = (sub for later in following for sub in later.subagents)
                replies = max((sum(each.output.tokens for each in sub) for sub in subagents), default=0)
                amounts = replace(work, wait_s=wait_s, output_tokens=work.output_tokens + replies).amounts
                lengths_s[number, index] = sum(map(mul, amounts, NOMINAL_SECONDS))
                steps.append((work.prompt_tokens, number, index, wait_s))
        steps.sort()
        return steps, list(accumulate(lengths_s[number, index] for _, number, index, _ in steps))

    def _work_of(self, shape: TaskShape) -> Iterator[tuple[Place, Work]]:
        for subagent, steps in enumerate(conversations(shape.steps)):
            known, before = sum(min(tokens, self.common.get(name, 0)) for name, tokens in steps[0].prompt), 0
            for index, step in enumerate(steps):
                tokens = step.prompt_tokens
                if index:
                    known = 0 if self.ends_sitting(step) else _known_tokens(steps[index - 1], before, step)
                waits = steps[index + 1 if index else 0 : index + 2]
                wait_s = sum(self.wait_s(later) for later in waits)
                yield (subagent, index), Work(wait_s, tokens - known, tokens, step.output.tokens)
                before = tokens


class _Turn(NamedTuple):
    session: int
    tag: str  # sets its text apart from that of the session's other turns
    start: tuple[int, float] | None = None  # in mid-session: the last step that it sent, and the seconds since


class Plays:
    """Numbered turns without end. Any process gets the same for a number. The first for each agent begins midway."""

    def __init__(self, pool: _Pool, agents: int, seed: int) -> None:
        self._pool, self._agents, self._seed = pool, agents, seed
        self._orders: dict[int, list[int]] = {}  # of the sessions, in each round
        self._next = 0
        self._midway = [
            _Turn(session, f"a{agent}", (step, since_s) if session == first else None)
            for agent, (first, step, since_s) in enumerate(pool.starts(agents, Random(f"{seed}/starts")))
            for session in pool.sitting(first)
        ]

    def window(self, kv_tokens: int | None, engines: int) -> Window:
        """The engines have `kv_tokens` together."""
        pool = self._pool
        spells = pool.spells(self._agents / engines, kv_tokens / engines) / sqrt(engines) if kv_tokens else 0
        return Window(
            mean_task=pool.mean_task,
            too_long=pool.too_long,
            compacted_for=pool.compacted_for,
            follow_ups=pool.follow_ups,
            spells=spells,
        )

    def take(self, last: int | None) -> int:
        """The turn for an agent that has ended `last`."""
        if last is not None and self.is_followed(last):
            return last + 1
        number = self._next
        while self.is_followed(self._next):
            self._next += 1
        self._next += 1
        return number

    def is_followed(self, number: int) -> bool:
        return self._pool.sessions[self._turn(number).session].is_followed

    def rest_s(self, number: int) -> float:
        """A person's pause after this turn."""
        think_s = self._pool.think_s
        return think_s and round(think_s * Random(f"{self._seed}/rest/{number}").expovariate(1), 6)

    def source(self, number: int) -> int:
        return self._pool.sessions[self._turn(number).session].source

    def shape(self, number: int) -> TaskShape:
        turn = self._turn(number)
        shape = self._pool.sessions[turn.session].shape
        first, since_s = turn.start or (0, 0.0)
        steps = self._renewed(shape.steps, turn.tag, first)
        if turn.start:
            # People who have paused longest go first, and so are the first to be evicted.
            output, delay_s = Segment(steps[0].output.id, 1), 1 / (1 + since_s) if self._pool.people else 0.0
            steps[0] = replace(steps[0], output=output, delay_s=delay_s, subagents=(), role="warm_up")
            steps[1:2] = (replace(step, delay_s=max(0.0, step.delay_s - since_s)) for step in steps[1:2])
        return TaskShape(number, shape.family, tuple(steps))

    def work(self, number: int, subagent: int, step: int) -> Work:
        turn = self._turn(number)
        session = self._pool.sessions[turn.session]
        first, since_s = turn.start or (0, 0.0)
        steps = session.shape.steps
        if not subagent:
            step += first
        elif turn.start:
            subagent += sum(1 for _ in conversations(steps[: first + 1])) - 1
        work = session.work[subagent, step]
        if subagent:
            return work
        if turn.start and step == first:
            work = replace(work, wait_s=max(0.0, work.wait_s - since_s))
        return replace(work, wait_s=work.wait_s + self.rest_s(number)) if step == len(steps) - 1 else work

    def _turn(self, number: int) -> _Turn:
        if number < len(self._midway):
            return self._midway[number]
        turn, place = divmod(number - len(self._midway), len(self._pool.sessions))
        if turn not in self._orders:
            openers, rng = self._pool.openers, Random(f"{self._seed}/round/{turn}")
            order = openers if self._pool.is_linked else rng.sample(openers, len(openers))
            self._orders[turn] = [session for opener in order for session in self._pool.sitting(opener)]
        return _Turn(self._orders[turn][place], f"r{turn}")

    def _renewed(self, steps: Sequence[StepShape], tag: str, first: int = 0) -> list[StepShape]:
        """A cache knows text only by all that leads up to it, so a new name for its first own segment renews it all."""
        pool, renewed = self._pool, []
        for index, step in enumerate(steps[first:], first):
            if pool.ends_sitting(step):
                tag = f"{tag.partition('.')[0]}.{index}"
            prompt, output = step.prompt, Segment(f"{step.output.id}#{tag}", step.output.tokens)
            for place, (name, tokens) in enumerate(prompt):
                if tokens > (kept := pool.common.get(name, 0)):
                    own = (Segment(name, kept),) * bool(kept) + (Segment(f"{name}#{tag}", tokens - kept),)
                    prompt, output = prompt[:place] + own + prompt[place + 1 :], step.output
                    break
            renewed.append(
                replace(
                    step,
                    prompt=prompt,
                    output=output,
                    delay_s=pool.wait_s(step),
                    subagents=tuple(tuple(self._renewed(own, tag)) for own in step.subagents),
                    origin=(step.origin or Origin(index))._replace(tag=tag),
                )
            )
        return renewed


def _common_text(shapes: Sequence[TaskShape]) -> tuple[dict[str, int], bool]:
    """How much of each text many sessions open with; and whether they share so much else that their order matters."""
    if len(shapes) == 1:
        steps = shapes[0].steps
        return dict(first_tokens(steps[0].prompt, USUAL_OPENING * (len(steps) > 1))), False
    lengths = defaultdict[str, list[int]](list)
    for shape in shapes:
        for name, tokens in dict(sorted(part for own in conversations(shape.steps) for part in own[0].prompt)).items():
            lengths[name].append(tokens)
    many = max(2, round(COMMON_SHARE * len(shapes)))
    common = {name: sorted(held)[-many] for name, held in lengths.items() if len(held) >= many}
    return common, sum(1 < len(held) < many for held in lengths.values()) > LINKED_SHARE * len(shapes)


def _known_tokens(previous: StepShape, its_tokens: int, step: StepShape) -> int:
    end = len(previous.prompt)
    if step.prompt[:end] != previous.prompt:
        return shared_tokens(previous.prompt, step.prompt)
    return its_tokens + shared_tokens((previous.output,), step.prompt[end : end + 1])


def _continued(last: TaskShape, task: TaskShape, context: int) -> TaskShape | None:
    """`task` as the next request in `last`'s conversation, if both fit in the context."""
    history = (*last.steps[-1].prompt, last.steps[-1].output)
    final = replace(task.steps[-1], prompt=history + task.steps[-1].prompt[1:])
    if final.context > context or any(step.role for step in task.steps):
        return None
    return replace(task, steps=tuple(replace(step, prompt=history + step.prompt[1:]) for step in task.steps))
