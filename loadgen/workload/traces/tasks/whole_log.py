"""Tasks from calls that may stand in any order, with each sub-agent inside the step that waited for it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from math import inf
from operator import attrgetter, is_
from statistics import median_low

from msgspec import Struct
from msgspec.structs import replace

from loadgen.core.shape import Prompt, Segment, StepShape, TaskShape
from loadgen.workload.conversation import TextStep
from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.misses.diagnosis import MissTally
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.tasks import repairs
from loadgen.workload.traces.tasks.digests import DigestedCall, Digester
from loadgen.workload.traces.tasks.joining import Joiner, Thread, mend_breaks
from loadgen.workload.traces.tasks.shaping import Course, Shaper

USUAL_OUTPUT_TOKENS = 200
MOST_NESTING = 32
LATE_START_S = 120  # a session that is first seen so long after the log began was not under way then

_RETRIES = "Requests that repeat the one before them {} are taken for retries, and replayed as steps of the same task."
_MIDWAY = (
    "Tasks that start in the middle of a conversation {} had their earlier requests outside the log, or their history "
    "summarised. If each record is a whole conversation, give --trace-format conversations."
)
_NO_TOOLS = "Tasks that call tools but define none {} have shorter prompts than they had. Add `tools` to the records."
_PARTLY_LOGGED = (
    "Tasks of whose tokens the log's text holds under half {}, as when it cuts messages or leaves out the system "
    "prompt, may share more or less with one another than is shown."
)
_BESIDE = "Calls whose times or hits show that they ran beside another of their session {} start a task."
_BY_HITS = (
    "The log has neither text nor session ids, so calls {} were joined to the one where their cached tokens end. "
    "After a miss, that is guessed from times and lengths. Send a session id with each request."
)
_UNJOINED = (
    "Calls with neither text nor a session id {} are tasks of one step. If they belong to conversations, reuse is far "
    "higher than is shown. Send a session id with each request."
)
_CHOICES = (
    "Requests for several choices (`n`) {} count as a step for each. All but one are replayed first, side by side, so "
    "on an idle server they take twice their time."
)
_UNAWAITED = "Sub-agents that no later step of their parent waited for {} are tasks of their own."


class Dialogue(Struct, eq=False, gc=False):
    """A conversation's calls in order, and the sub-agents that each waited for, by its place."""

    calls: list[DigestedCall]
    subagents: "dict[int, list[Dialogue]] | None" = None
    opening: Prompt | None = None  # what it shares with other tasks, where only counts tell that

    @property
    def has_text(self) -> bool:
        children = (child for awaited in (self.subagents or {}).values() for child in awaited)
        return all(step.messages for step in self.calls) and all(child.has_text for child in children)

    def text_steps(self) -> Iterator[TextStep]:
        """Its own and its sub-agents', where text was kept. A reply that was not logged stands in the next prompt."""
        for index, (call, following) in enumerate(zip(self.calls, [*self.calls[1:], None], strict=True)):
            for subagent in self.awaited_by(index):
                yield from subagent.text_steps()
            reply, added = call.reply_json, following.messages[len(call.messages) :] if following else ()
            if reply is None and added and added[0].role == "assistant":
                reply = added[0].json
            prompt = list(map(attrgetter("json"), (call.tools, *call.messages) if call.tools else call.messages))
            if reply and call.messages and all(prompt):
                yield TextStep(prompt, reply, call.call.usage.output_tokens)

    def waits_for(self, child: "Dialogue", index: int) -> None:
        self.subagents = self.subagents or {}
        self.subagents.setdefault(index, []).append(child)

    def awaited_by(self, index: int) -> "Sequence[Dialogue]":
        return self.subagents.get(index, ()) if self.subagents else ()


class LogTasks:
    def __init__(self, family: str, digester: Digester, tally: MissTally, notes: Notes, mend: frozenset[str]) -> None:
        self.subagent_s = 0.0  # the part of the recorded waits that sub-agents now fill
        self.steps = self.steps_with_usage = 0
        self._family = family
        self._digester = digester
        self._tally = tally
        self._notes = notes
        self._shaper = Shaper(tally, notes, mend)
        self._tasks = self._conversations = 0

    def of(self, calls: Iterable[Call], keeps_arrivals: bool) -> Iterator[tuple[TaskShape, Dialogue]]:
        """These calls are all that their tasks have."""
        steps = list(self._digested(calls))
        self._digester.forget_responses()
        steps = repairs.repaired(steps, self._notes)
        self._tally.server_block_size = repairs.block_size_in(s.call for s in steps) or self._tally.server_block_size
        conversations = self._joined(steps)
        for step in steps:
            if step.hides_text:
                step.drop_text()
        conversations = repairs.without_probes(conversations, self._notes)
        repairs.recount_prompts(conversations, 2 * self._tally.server_block_size, self._notes)
        self._count(steps, conversations)
        dialogues = list(map(Dialogue, conversations))
        del steps, conversations
        self._fill_outputs(dialogues)
        _find_openings(dialogues)
        tasks = self._nested(dialogues)[::-1]
        self._add_choices(dialogues)
        del dialogues
        first_s = tasks[-1].calls[0].call.start_s or 0.0 if tasks else 0.0
        while tasks:
            dialogue = tasks.pop()
            family = "sub-agent" if dialogue.calls[0].call.parent else self._family
            self._tasks += 1
            start_s = dialogue.calls[0].call.start_s
            arrival_s = round(start_s - first_s, 6) if keeps_arrivals and start_s is not None else None
            yield TaskShape(self._tasks - 1, family, self._shaped(dialogue), arrival_s), dialogue

    def _digested(self, calls: Iterable[Call]) -> Iterator[DigestedCall]:
        """A call that follows a stored response waits until that has been read."""
        held = defaultdict[str, list[Call]](list)
        for call in calls:
            if not is_step(call, self._notes):
                continue
            if call.request and call.request.follows and not self._digester.knows(call.request.follows):
                held[call.request.follows].append(call)
            else:
                yield from self._with_followers(call, held)
        for missing in sorted(held, key={call.reply_id for calls in held.values() for call in calls}.__contains__):
            for call in held.pop(missing, ()):
                yield from self._with_followers(call, held)

    def _with_followers(self, call: Call, held: dict[str, list[Call]]) -> Iterator[DigestedCall]:
        ready = [call]
        while ready:
            call = ready.pop()
            ready += held.pop(call.reply_id or "", ())
            yield self._digester.digest(call)

    def _joined(self, steps: list[DigestedCall]) -> list[list[DigestedCall]]:
        """By the clock; without one, as the log has them, or the shortest first if that joins more."""
        timed = repairs.in_order(steps)
        for place, step in enumerate(steps):
            step.order = place
        threads = self._threads(steps)
        if not timed and _unjoined(threads):
            by_length = self._threads(sorted(steps, key=lambda step: len(step.messages)))
            if _unjoined(by_length) < _unjoined(threads):
                threads = dict(sorted(by_length.items(), key=lambda item: item[1][0].order))
        self._join_retries(threads)
        mend_breaks(threads)
        for thread in threads:
            self._notes.add(_MIDWAY, times=thread.starts_midway)
            self._notes.add(_BESIDE, times=thread.ran_beside)
        unnamed = [len(calls) for calls in threads.values() if calls[0].is_anonymous]
        if joined := sum(unnamed) - len(unnamed):
            self._notes.add(_BY_HITS, times=joined)
        elif len(unnamed) > 1:
            self._notes.add(_UNJOINED, times=len(unnamed))
        return [calls if timed else _growing(calls) for calls in threads.values()]

    def _threads(self, steps: Iterable[DigestedCall]) -> dict[Thread, list[DigestedCall]]:
        joiner = Joiner(self._tally.server_block_size, self._notes)
        threads = defaultdict[Thread, list[DigestedCall]](list)
        for step in steps:
            threads[joiner.add(step)].append(step)
        return threads

    def _join_retries(self, threads: dict[Thread, list[DigestedCall]]) -> None:
        """Also one that went on where the call that it repeated did not, as when a reply is generated again."""
        retries = [thread for thread in threads if thread.retried]
        last_of = {id(calls[-1]): thread for thread, calls in threads.items()} if retries else {}
        merged: dict[Thread, Thread] = {}
        for thread in retries:
            calls = threads[thread]
            if first := thread.repeats or (last_of.get(id(thread.retried)) if calls[0].last_reply else None):
                self._notes.add(_RETRIES, times=len(calls) if thread.repeats else 1)
                first = merged[thread] = merged.get(first, first)
                threads[first] += threads.pop(thread)
        for first in set(merged.values()):
            threads[first].sort(key=lambda step: step.order)
            threads[first] = _growing(threads[first])

    def _count(self, steps: Sequence[DigestedCall], conversations: Iterable[Sequence[DigestedCall]]) -> None:
        """`steps` are in the order in which the server had them."""
        if any(step.call.usage.cached_tokens for step in steps):
            for step, traffic in zip(steps, accumulate(step.computed_tokens for step in steps), strict=True):
                step.traffic = traffic
        for step in chain.from_iterable(conversations):
            self.steps += 1
            self.steps_with_usage += step.call.usage.prompt_tokens is not None

    def _add_choices(self, dialogues: Sequence[Dialogue]) -> None:
        """vLLM runs each choice as a sequence of its own."""
        for dialogue in dialogues:
            for index, step in enumerate(dialogue.calls):
                if step.choices > 1:
                    self._notes.add(_CHOICES, step.call.where)
                    call = replace(step.call, usage=replace(step.call.usage, cached_tokens=None))
                    for _ in range(step.choices - 1):
                        dialogue.waits_for(Dialogue([replace(step, call=call, choices=1)]), index)

    def _fill_outputs(self, dialogues: Sequence[Dialogue]) -> None:
        """A retry is taken to get a reply as long as that of the request that it repeats."""
        known = [step.output_tokens for d in dialogues for step in d.calls if step.output_tokens is not None]
        usual = median_low(known or [USUAL_OUTPUT_TOKENS])
        for calls in (d.calls for d in dialogues if any(step.output_tokens is None for step in d.calls)):
            outputs = {step.request_key: step.output_tokens for step in calls if step.output_tokens is not None}
            for step in (step for step in calls if step.output_tokens is None):
                step.output_tokens = outputs.get(step.request_key, usual)
                self._notes.add(
                    f"Replies that the log does not show {{}}, such as each task's last, are assumed to have "
                    f"{usual:,} tokens. Log each `response` to have them counted.",
                    times=step.request_key not in outputs,
                )

    def _nested(self, dialogues: list[Dialogue]) -> list[Dialogue]:
        wanted = {dialogue.calls[0].call.parent for dialogue in dialogues} - {None}
        by_length = sorted(dialogues, key=lambda dialogue: len(dialogue.calls)) if wanted else ()
        named = {
            name: d
            for d in by_length
            for step in d.calls
            if (name := step.call.agent or step.call.conversation) in wanted
        }
        depths: dict[Dialogue, int] = {}
        for child in dialogues:
            if name := child.calls[0].call.parent:
                parent = named.get(name)
                if parent and depths.get(parent, 0) < MOST_NESTING and (index := _waiting_step(parent, child)):
                    parent.waits_for(child, index)
                    depths[child] = depths.get(parent, 0) + 1
                else:
                    self._notes.add(_UNAWAITED)
        return [dialogue for dialogue in dialogues if dialogue not in depths]

    def _shaped(self, dialogue: Dialogue) -> tuple[StepShape, ...]:
        calls, last = dialogue.calls, dialogue.calls[-1]
        course = Course(self._conversations, keeps_salt=len(calls) > 1 and calls[0].salt == calls[1].salt)
        course.opening = dialogue.opening
        self._conversations += 1
        if not (last.tools or last.prompt_tokens) and any(message.calls for message in last.messages):
            self._notes.add(_NO_TOOLS, last.call.where)
        if last.messages and last.lacks_text and not any(message.media for message in last.messages):
            self._notes.add(_PARTLY_LOGGED, last.call.where)
        steps = []
        for index, call in enumerate(calls):
            children = [(child, self._shaped(child)) for child in dialogue.awaited_by(index)]
            step = self._shaper.add(course, call)
            steps.append(self._waiting_for(children, step, calls[index - 1].ended_s) if children else step)
        return tuple(steps)

    def _waiting_for(
        self, children: Sequence[tuple[Dialogue, tuple[StepShape, ...]]], step: StepShape, since_s: float | None
    ) -> StepShape:
        """The recorded wait held the sub-agents' time. What is left of it lies before and after them."""
        subagents, busy_s = [], 0.0
        for child, (first, *rest) in children:
            start_s, end_s = child.calls[0].time_s, child.calls[-1].ended_s
            if since_s is not None and start_s is not None and end_s is not None:
                first = replace(first, delay_s=round(max(0.0, start_s - since_s), 6))
                busy_s = max(busy_s, end_s - since_s)
            subagents.append((first, *rest))
        delay_s = round(max(0.0, step.delay_s - busy_s), 6)
        self.subagent_s += step.delay_s - delay_s - sum(steps[0].delay_s for steps in subagents)
        return replace(step, delay_s=delay_s, subagents=tuple(subagents))


def is_step(call: Call, notes: Notes) -> bool:
    if call.failed:
        notes.add(repairs.FAILED, call.where)
    elif call.usage.prompt_tokens is None and not (call.request and (call.request.turns or call.request.follows)):
        notes.add(repairs.UNKNOWN, call.where)
    else:
        return True
    return False


def _find_openings(dialogues: Sequence[Dialogue]) -> None:
    """What tasks without text share, by the hits of their first calls.

    A session that was under way when the log began finds its own history cached, which is no one else's. So a hit is
    common only if it recurs, or is the shortest and belongs to a session that cannot have been under way.
    """
    firsts = {dialogue: dialogue.calls[0] for dialogue in dialogues if not dialogue.calls[0].messages}
    hits = {dialogue: hit for dialogue, step in firsts.items() if (hit := step.call.usage.cached_tokens)}
    if len(firsts) < 2 or not hits:
        return
    recurring = {hit for hit, count in Counter(hits.values()).items() if count >= max(2, len(hits) / 50)}
    shortest = min(hits, key=hits.__getitem__)
    began_s = min(step.time_s or inf for step in firsts.values())
    is_late = (firsts[shortest].time_s or 0) - began_s > LATE_START_S
    cold = (step for dialogue, step in firsts.items() if dialogue not in hits and step.order < firsts[shortest].order)
    was_sent = any(step.prompt_tokens >= hits[shortest] for step in cold)
    common = hits[shortest] if is_late or was_sent else min(recurring, default=0)
    for dialogue, hit in hits.items():
        further = Segment(f"cached:{hit}", hit - common if hit in recurring else 0)
        dialogue.opening = (Segment("cached", common), further)
    if was_sent:  # that task computed what the others found
        for dialogue, step in firsts.items():
            if dialogue not in hits and step.prompt_tokens >= common:
                dialogue.opening = (Segment("cached", common),)
                break


def _growing(calls: list[DigestedCall]) -> list[DigestedCall]:
    """The shortest first, if each then extends the one before."""
    ordered = sorted(calls, key=lambda step: len(step.messages))
    if all(map(is_, ordered, calls)):
        return calls
    extend = (a.messages == b.messages[: len(a.messages)] for a, b in pairwise(ordered))
    return ordered if all(extend) else calls


def _unjoined(threads: Iterable[Thread]) -> int:
    return sum(thread.starts_midway for thread in threads)


def _waiting_step(parent: Dialogue, child: Dialogue) -> int | None:
    """The parent's first step after the child began, unless the child was still at work then."""
    first, last = child.calls[0], child.calls[-1]
    index = next((index for index, step in enumerate(parent.calls) if step.order > first.order), None)
    return index if index and parent.calls[index].order > last.order else None
