"""The run's one queue: which task an agent gets, when, and on which replica it starts."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from itertools import count, takewhile

from loadgen.live.agent import Assignment, Clock, rest
from loadgen.workload.conversation import Workload
from loadgen.workload.sessions import Plays

HEAD_START_S = 0.1  # a task is handed out this long before its time, so that opening it does not make it late


class TaskQueue:
    """Hands out tasks until the count or the duration is reached. Tasks under way then run to their end."""

    def __init__(
        self, workload: Workload, duration_s: float | None, clock: Clock, replicas: int, on_take: Callable[[int], None]
    ) -> None:
        self._workload = workload
        self._duration_s = duration_s or float("inf")
        self._clock = clock
        self._on_take = on_take
        self._next = 0
        self._given_back = deque[int]()
        self._homes = _Homes(replicas)

    async def take(self, agent: int) -> Assignment | None:
        self._homes.leave(agent)
        task = self._given_back[0] if self._given_back else self._next
        if task == self._workload.count:
            return None
        arrival_s = self._workload.arrival_s(task)
        if max(self._clock.now(), arrival_s or 0) >= self._duration_s:
            return None
        if self._given_back:
            self._given_back.popleft()
        else:
            self._next += 1
        try:
            await self._clock.wait_until((arrival_s or 0) - HEAD_START_S)
        except BaseException:  # the agent's worker was lost, and another may have the task
            self._given_back.append(task)
            raise
        self._on_take(task)
        return Assignment(task, self._homes.choose(agent), arrival_s)

    def never_started(self) -> int:
        """How many tasks arrived in time, but found no free agent before the duration ended."""
        left = count(self._next) if self._workload.count is None else range(self._next, self._workload.count)
        arrivals = map(self._workload.arrival_s, left)
        return sum(1 for _ in takewhile(lambda due_s: due_s is not None and due_s < self._duration_s, arrivals))


class TurnQueue:
    """Hands out turns at sessions until the window closes."""

    def __init__(self, plays: Plays, closed: asyncio.Event, replicas: int, on_take: Callable[[int], None]) -> None:
        self._plays = plays
        self._closed = closed
        self._on_take = on_take
        self._homes = _Homes(replicas)
        self._last: dict[int, int] = {}

    async def take(self, agent: int) -> Assignment | None:
        home, last = self._homes.leave(agent), self._last.get(agent)
        await rest(0 if last is None else self._plays.rest_s(last), self._closed)
        if self._closed.is_set():
            return None
        turn = self._last[agent] = self._plays.take(last)
        self._on_take(turn)
        goes_on = last is not None and self._plays.is_followed(last)
        return Assignment(turn, self._homes.choose(agent, home if goes_on else None), None)


class _Homes:
    """The replica on which each agent's task began."""

    def __init__(self, replicas: int) -> None:
        self._replica_of: dict[int, int] = {}
        self._tasks_on = Counter[int]()
        self._longest_unchosen = list(range(replicas))

    def leave(self, agent: int) -> int | None:
        if (replica := self._replica_of.pop(agent, None)) is not None:
            self._tasks_on[replica] -= 1
        return replica

    def choose(self, agent: int, replica: int | None = None) -> int:
        """The least busy. Not by the task's number: families take turns too, so each would always meet the same."""
        if replica is None:
            replica = min(self._longest_unchosen, key=self._tasks_on.__getitem__)
            self._longest_unchosen.remove(replica)
            self._longest_unchosen.append(replica)
        self._replica_of[agent] = replica
        self._tasks_on[replica] += 1
        return replica
