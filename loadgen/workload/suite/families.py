"""A suite: task families, found by name or by path, and the endless seeded sequence of their tasks."""

import inspect
import json
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from itertools import count
from pathlib import Path
from random import Random
from typing import cast

from loadgen.core.errors import InputError, suggest
from loadgen.core.event_loop import awaited
from loadgen.workload.messages import Message, ToolCall, assistant_message, call_id, tool_message
from loadgen.workload.suite.family import Family, Task
from loadgen.workload.suite.final_answer import final_answer
from loadgen.workload.suite.toolbox import Toolbox, as_builtins

BUILT_IN = ("database", "codebase", "support_desk", "incident")
DEFAULT_SUITE = "default"
GROWING = "codebase"  # the family that --context makes longer
GROWING_CONTEXTS = (16_000, 262_144)
TASKS_PER_FAMILY = 48
MAX_REFERENCE_STEPS = 1000

_MEMBERS = ("system_prompt", "tools", "generate", "reference", "grade")


class LoadedFamily:
    def __init__(self, name: str, module: object, *, is_built_in: bool = False) -> None:
        if missing := [member for member in _MEMBERS if not hasattr(module, member)]:
            raise InputError(f"The task family {name} lacks {', '.join(missing)}. A family has {', '.join(_MEMBERS)}.")
        self.name = name
        self.is_built_in = is_built_in
        self.code = cast(Family, module)
        if not isinstance(self.code.system_prompt, str):
            raise InputError(f"The task family {name} has a system_prompt that is not a string. Make it one.")
        if inspect.isasyncgenfunction(self.code.reference) or inspect.iscoroutinefunction(self.code.reference):
            raise InputError(f"The task family {name} has an async reference. It only yields calls: use a plain def.")
        with _blaming(name):
            self.toolbox = Toolbox(self.code.tools)


class SuiteTask:
    """One generated task. Its tools change its state, so it serves one conversation."""

    def __init__(self, family: LoadedFamily, rng: Random) -> None:
        self.family = family
        with _blaming(family.name):
            self.task = awaited(family.code.generate(rng))
            if not isinstance(self.task, Task) or not isinstance(self.task.prompt, str):
                raise TypeError("generate must return Task(prompt, state), with a string as the prompt")
            self.opening: list[Message] = [
                {"role": "system", "content": family.code.system_prompt},
                {"role": "user", "content": self.task.prompt},
            ]

    def run_tool(self, name: str, arguments: str) -> str:
        with _blaming(self.family.name):
            return self.family.toolbox.call(self.task.state, name, arguments)

    def grade(self, answer: str) -> bool:
        with _blaming(self.family.name):
            return bool(awaited(self.family.code.grade(self.task, answer)))

    def why_failed(self, answer: str) -> str:
        """For an answer that was graded wrong. A built-in family that changes its state can say more."""
        explain = getattr(self.family.code, "why_failed", None) if self.family.is_built_in else None
        return str(explain(self.task, answer)) if explain else "wrong_answer" if final_answer(answer) else "no_answer"

    def reference_conversation(self) -> list[Message]:
        """Play the reference solution against the real tools. The last message is its answer."""
        messages = list(self.opening)
        with _blaming(self.family.name):
            solution = self.family.code.reference(self.task)
            try:
                action = next(solution)
                for step in count():
                    if step == MAX_REFERENCE_STEPS:
                        raise ValueError(f"the reference solution does not end within {step} steps")
                    if not action.calls:
                        raise ValueError("an Action needs a Call, since a reply without one ends the task")
                    calls = [
                        ToolCall(call_id(step, index), call.tool, _as_json(call.arguments))
                        for index, call in enumerate(action.calls)
                    ]
                    results = [self.run_tool(call.name, call.arguments) for call in calls]
                    messages += [assistant_message(action.text, calls), *map(tool_message, calls, results)]
                    action = solution.send(results)
            except StopIteration as end:
                if end.value is None:
                    raise ValueError("the reference solution must return its final answer") from None
                messages.append(assistant_message(str(end.value)))
        return messages


class Suite:
    """Families take turns, so that any stretch of tasks holds them in equal parts."""

    def __init__(self, names: str = DEFAULT_SUITE, seed: int = 0, context: int | None = None) -> None:
        self.families = [family for name in names.split(",") for family in _load(name.strip(), context)]
        self.seed = seed
        self.size = TASKS_PER_FAMILY * len(self.families)
        if len({family.name for family in self.families}) < len(self.families):
            raise InputError(f"--tasks {names} holds two families of one name. Name each once, or rename a file.")

    def task(self, number: int) -> SuiteTask:
        turn, index = divmod(number, len(self.families))
        family = self.families[index]
        return SuiteTask(family, Random(f"{self.seed}/{family.name}/{turn}"))


def _as_json(arguments: dict[str, object]) -> str:
    return json.dumps(arguments, ensure_ascii=False, default=as_builtins)


def _load(name: str, context: int | None) -> list[LoadedFamily]:
    if name == DEFAULT_SUITE:
        return [family for built_in in BUILT_IN for family in _load(built_in, context)]
    if name == GROWING and context:
        grown = import_module("loadgen.tasks.long_codebase").LongCodebase(context)
        return [LoadedFamily(name, grown, is_built_in=True)]
    if name in BUILT_IN:
        return [LoadedFamily(name, import_module(f"loadgen.tasks.{name}"), is_built_in=True)]
    if not (files := _family_files(name)):
        raise InputError(
            f"--tasks: {name!r} is not a built-in family, a readable .py file or a folder of them. "
            + suggest(name, (DEFAULT_SUITE, *BUILT_IN, "coding", "support"))
        )
    return [LoadedFamily(file.stem, _import_file(file)) for file in files]


def _family_files(name: str) -> list[Path]:
    try:
        path = Path(name).expanduser()
        files = sorted(path.glob("[!_.]*.py")) if name and path.is_dir() else [path]
        return [file for file in files if file.suffix == ".py" and file.is_file()]
    except (OSError, RuntimeError):  # a name that is too long, or the home of an unknown user
        return []


def _import_file(path: Path) -> object:
    spec = spec_from_file_location(f"loadgen_family_{path.stem}", path)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # a family may import its neighbours
    with _blaming(str(path)):
        spec.loader.exec_module(module)
    return module


@contextmanager
def _blaming(family: str) -> Iterator[None]:
    """A fault in a family's own code stops the run: counting it against the model would give a wrong number."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        in_loadgen = Path(frame.filename).parent == Path(__file__).parent
        place = (
            ""
            if in_loadgen or isinstance(error, SyntaxError)
            else f" in {Path(frame.filename).name}, line {frame.lineno}"
        )
        raise InputError(f"The task family {family} failed{place}: {type(error).__name__}: {error}") from error
