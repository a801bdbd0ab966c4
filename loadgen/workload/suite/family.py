"""The protocol that a task family implements, the built-in ones and a user's own alike."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Generic, Protocol, TypeVar

State = TypeVar("State")


@dataclass(frozen=True)
class Task(Generic[State]):
    """The user's message, and the private world that the tools work on and the grader looks at."""

    prompt: str
    state: State


class Call:
    """A tool call in a reference solution, such as `Call("read_file", path="app.py")`."""

    def __init__(self, tool: str, /, **arguments: object) -> None:
        self.tool = tool
        self.arguments = arguments


class Action:
    """One step of a reference solution: what the agent says, and the calls that it makes together."""

    def __init__(self, text: str, *calls: Call) -> None:
        self.text = text
        self.calls = calls


class ToolError(Exception):
    """Raised by a tool to refuse a call. The message goes back to the model."""


Solution = Generator[Action, list[str], str]


class Family(Protocol):
    """Usually a module. The system prompt and the tools are the prefix that all its tasks share."""

    @property
    def system_prompt(self) -> str: ...

    @property
    def tools(self) -> Sequence[Callable[..., object]]:
        """Functions that take the task's state, then the model's arguments. See `Toolbox`."""

    def generate(self, rng: Random) -> Task[Any]:
        """A fresh task. The same `rng` must give the same task."""

    def reference(self, task: Task[Any]) -> Solution:
        """Yield each step's action, receive the results of its calls, and return the final answer."""

    def grade(self, task: Task[Any], answer: str) -> bool:
        """Whether the final answer, and the state that the tools left, are right."""
