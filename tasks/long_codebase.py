"""`codebase` at the length that coding agents work at: the issue comes with many of the project's files.

They stand in the first message, so that the prompts have their length however little a model chooses to read.
"""

import re
from collections.abc import Callable
from functools import cache, partial
from random import Random
from typing import NamedTuple

from loadgen import Action, Call, Task

from . import codebase
from .codebase import Checkout, Issue, Steps
from .large_project import PLACES, Function, Module, build_file, build_module

CHARS_PER_TOKEN = 3.75  # of these files; tokenizers differ by about 5% either way
WORK_TOKENS = 9500  # the system prompt, the tools, and all that the reference solution reads and writes
LIBRARY = 1500  # the files that tasks draw their attachments from

_README = """# app

Back-office services. Each folder of `app/` is one area of the business, with a module for each kind of record.

- A function's docstring is its specification.
- A file that ends in `.orig` was left by a merge, and shows a module as it was before. Leave it as it is.

Run the checks before you hand over a change. They are kept outside this tree and cannot be edited.
"""
_SLIPS = {">=": ">", ">": ">=", "<=": "<", "<": "<="}


class Item(NamedTuple):
    """One part of an issue."""

    text: str
    path: str
    faulty: str  # the module's text, before and after the fix
    wanted: str
    old: str  # the reference's edit
    new: str
    attached: tuple[tuple[str, str], ...] = ()


class LongCodebase:
    system_prompt = codebase.system_prompt
    tools = codebase.tools
    reference = staticmethod(codebase.reference)
    grade = staticmethod(codebase.grade)
    why_failed = staticmethod(codebase.why_failed)

    def __init__(self, context: int) -> None:
        self._attached_chars = (context - WORK_TOKENS) * CHARS_PER_TOKEN

    def generate(self, rng: Random) -> Task[Checkout]:
        """The modules to be edited are new in each task, so that no reply can be drafted from another task's."""
        kinds: list[Callable[[Random, Module], Item]] = rng.sample([_wrong_comparison, _lost_function, _rename], 3)
        places = rng.sample(range(1, PLACES, 2), len(kinds))
        items = [plant(rng, build_module(rng, place)) for plant, place in zip(kinds, places, strict=True)]
        attached = [file for item in items for file in item.attached]
        room = self._attached_chars - sum(len(text) for _, text in attached)
        for path, text in map(_library_file, rng.sample(range(LIBRARY), LIBRARY)):
            if (room := room - len(_attachment(path, text))) < -len(text) / 2:
                break
            attached.append((path, text))
        rng.shuffle(attached)
        listed = "\n".join(f"{number}. {item.text}" for number, item in enumerate(items, 1))
        prompt = "".join(_attachment(*file) for file in attached) + (
            f"Above are the files that I have open. The last merge left three things to do, in other files:\n\n{listed}"
        )
        untouched = {"README.md": _README, **dict(attached)}
        files = untouched | {item.path: item.faulty for item in items}
        wanted = untouched | {item.path: item.wanted for item in items}
        issue = Issue(prompt, "test_merge: these files are not yet as the issue asks: {paths}", partial(_fix, items))
        return Task(prompt, Checkout(files, wanted, [item.path for item in items], issue))


@cache
def _library_file(number: int) -> tuple[str, str]:
    """At even places, where no module to be edited is. The stride spreads them over all areas."""
    return build_file(Random(number), 2 * (number * 1009 % (PLACES // 2)))


def _attachment(path: str, text: str) -> str:
    return f'<file path="{path}">\n{text}</file>\n\n'


def _fix(items: list[Item]) -> Steps:
    for item in items:
        name = item.path.rpartition("/")[2]
        yield Action(f"I'll read {name} before I change it.", Call("read_file", path=item.path))
        yield Action(f"Now the edit to {name}.", Call("edit_file", path=item.path, old=item.old, new=item.new))
    return f"I dealt with all three points, in {', '.join(item.path for item in items)}."


def _replacing(text: str, module: Module, function: Function, faulty: str, wanted: str) -> Item:
    """As coding agents do, the reference replaces a whole block to change a little of it."""
    before, after = (module.text.replace(function.text, version) for version in (faulty, wanted))
    return Item(text, module.path, before, after, faulty, wanted)


def _wrong_comparison(rng: Random, module: Module) -> Item:
    function = rng.choice(module.functions)
    field, operator, limit = function.comparison.split()
    faulty = function.text.replace(function.comparison, f"{field} {_SLIPS[operator]} {limit}")
    text = f"In {module.path}, one comparison in `{function.name}` contradicts the docstring. Correct its operator."
    return _replacing(text, module, function, faulty, function.text)


def _rename(rng: Random, module: Module) -> Item:
    function = rng.choice(module.functions)
    old, new = function.collection, rng.choice(("selection", "worklist", "inputs", "pending_work", "subjects"))
    signature, docstring, body = function.text.split('"""')
    use = re.compile(rf'"[^"\n]*"|#.*|(?<![\w.]){old}\b')

    def rename(code: str) -> str:
        return use.sub(lambda found: new if found[0] == old else found[0].replace(f"({old})", f"({new})"), code)

    text = (
        f"In {module.path}, rename the parameter `{old}` of `{function.name}` to `{new}`, with all its uses in that "
        "function. Leave the words of its docstring, comments and messages as they are."
    )
    return _replacing(text, module, function, function.text, f'{rename(signature)}"""{docstring}"""{rename(body)}')


def _lost_function(rng: Random, module: Module) -> Item:
    place = rng.randrange(len(module.functions) - 1)
    lost, following = module.functions[place : place + 2]
    text = (
        f"{module.path} has lost `{lost.name}`. Copy it back unchanged from {module.path}.orig, just before "
        f"`{following.name}`."
    )
    anchor = f"def {following.name}("
    faulty, original = module.text.replace(f"{lost.text}\n\n", ""), (f"{module.path}.orig", module.text)
    return Item(text, module.path, faulty, module.text, anchor, f"{lost.text}\n\n{anchor}", (original,))
