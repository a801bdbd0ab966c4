"""A maintainer finds and fixes a fault in a file tree that lives in memory.

Nothing that the model writes is run: each fault has one smallest fix, and files are compared token by token.
"""

import re
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Annotated

from loadgen import Action, Call, Task, ToolError

from .codebase_world import CALLERS, LIMITS, RULES, Project, build_project, fill
from .grading import reports_all

MAX_FILE_CHARS = 12_000
MAX_MATCHES = 40

system_prompt = """You maintain a Python project, and you are handed one issue at a time. You work on the project only \
through the tools: there is no shell, and you cannot create, move or delete files.

How to work:
1. Get your bearings first. List the files and read README.md, which explains the layout and which sources to trust.
2. Run the checks to see the failure, then search for the names that it mentions.
3. Read a file before you edit it. Calls that do not depend on each other can be made together in one turn.
4. Fix the cause with the smallest possible edit, in place: change the wrong name, number or operator, and leave the \
rest of the line as it is. Do not restructure code, add aliases or fallbacks, or tidy anything else, since a change \
that the issue does not need is rejected in review.
5. Docstrings and the pages under docs/ are the specification. Never edit them to match faulty code.
6. Run the checks again after your edits, and carry on until they pass.

An edit replaces one exact piece of text, which must occur exactly once in the file. Copy it from what you read, with \
enough of the line to make it unique. Many functions have similar names, so make sure that you have the right one.

When the checks pass, reply without calling a tool. Say briefly what was wrong, and give the path of every file that \
you changed."""

Steps = Generator[Action, list[str], str]


@dataclass(frozen=True)
class Issue:
    text: str
    failure: str  # {paths} stands for the files that are still wrong
    fix: Callable[[], Steps]  # the reference's own steps, which return a sentence on the cause


@dataclass(frozen=True)
class Checkout:
    files: dict[str, str]
    wanted: dict[str, str]
    to_change: list[str]
    issue: Issue

    def wrong_files(self) -> list[str]:
        return [path for path, text in self.files.items() if not _same(path, text, self.wanted[path])]


FilePath = Annotated[str, "A path from the project's root, as list_files gives it."]


def list_files(checkout: Checkout) -> str:
    """List every file of the project, with its length in lines."""
    return "\n".join(f"{path} ({len(text.splitlines())} lines)" for path, text in sorted(checkout.files.items()))


def read_file(checkout: Checkout, path: FilePath) -> str:
    """Give the whole text of a file."""
    if path not in checkout.files:
        raise ToolError("no such file. Give a path exactly as list_files shows it.")
    return checkout.files[path]


def search(checkout: Checkout, text: Annotated[str, "Literal text, not a pattern. Case is ignored."]) -> str:
    """Find the lines that hold some text, in all files. Each match is given as path:line number:text."""
    needle = text.lower()
    matches = [
        f"{path}:{number}:{line}"
        for path, content in sorted(checkout.files.items())
        if needle in content.lower()
        for number, line in enumerate(content.splitlines(), 1)
        if needle in line.lower()
    ]
    more = [f"({len(matches) - MAX_MATCHES} more matches)"] if len(matches) > MAX_MATCHES else []
    return "\n".join(matches[:MAX_MATCHES] + more) or "No matches."


def edit_file(
    checkout: Checkout,
    path: FilePath,
    old: Annotated[str, "The exact text to replace. It must occur once in the file."],
    new: Annotated[str, "The text to put in its place."],
) -> str:
    """Replace one piece of text in a file."""
    text = read_file(checkout, path)
    if not old:
        raise ToolError("the old text is empty. Give the text to replace.")
    if text.count(old) != 1:
        raise ToolError(f"the old text occurs {text.count(old)} times in {path}, and must occur exactly once.")
    if len(text) - len(old) + len(new) > MAX_FILE_CHARS:
        raise ToolError(f"a file may hold at most {MAX_FILE_CHARS:,} characters.")
    checkout.files[path] = text.replace(old, new)
    return f"Edited {path}."


def run_checks(checkout: Checkout) -> str:
    """Check that the issue is fixed, and that nothing else has been changed."""
    wrong = checkout.wrong_files()
    failures = [f"FAILED review: undo the needless change to {p}" for p in wrong if p not in checkout.to_change]
    if len(failures) < len(wrong):
        failure = checkout.issue.failure.replace("{paths}", ", ".join(p for p in wrong if p in checkout.to_change))
        failures += [f"FAILED {failure}", "This check passes only with the smallest fix, in place."]
    return "\n".join(failures) or "All checks passed."


tools = [list_files, read_file, search, edit_file, run_checks]


def generate(rng: Random) -> Task[Checkout]:
    project = build_project(rng)
    files, wanted = dict(project.files), dict(project.files)
    plant = rng.choice((_wrong_operator, _wrong_limits, _stale_import, _rename))
    issue = plant(rng, project, files, wanted)
    return Task(issue.text, Checkout(files, wanted, [path for path in files if files[path] != wanted[path]], issue))


def reference(task: Task[Checkout]) -> Steps:
    yield Action("I'll start with the layout of the project.", Call("list_files"), Call("read_file", path="README.md"))
    summary = yield from task.state.issue.fix()
    yield Action("That should be all that the issue needs. I'll run the checks to confirm it.", Call("run_checks"))
    return f"{summary} I left everything else as it was, and the checks now pass."


def grade(task: Task[Checkout], answer: str) -> bool:
    return why_failed(task, answer) is None


def why_failed(task: Task[Checkout], answer: str) -> str | None:
    checkout = task.state
    if wrong := checkout.wrong_files():
        return "not_fixed" if set(wrong) & set(checkout.to_change) else "needless_change"
    return None if reports_all(answer, [path.rpartition("/")[2] for path in checkout.to_change]) else "files_not_named"


def _same(path: str, first: str, second: str) -> bool:
    return first == second or (path.endswith(".py") and _statements(first) == _statements(second))


def _statements(text: str) -> tuple[list[list[str]], list[list[str]]]:
    """Imports in any order, then the other lines. Comments, blank lines and spacing within a line do not count."""
    code = [re.sub(r"(^|\s)#.*", "", line).rstrip() for line in text.splitlines()]
    lines = [re.findall(r"^\s+|\w+|[-+*/%<>=!]+|\S", line) for line in code if line]
    return sorted(line for line in lines if line[0] == "from"), [line for line in lines if line[0] != "from"]


def _matches(result: str) -> list[tuple[str, str]]:
    return [(path, line) for path, _, line in (match.split(":", 2) for match in result.splitlines())]


def _first(pattern: str, text: str) -> str:
    return str(re.findall(pattern, text)[0])


# Each of these plants a fault in `files`, or a wish in `wanted`, and is followed by the reference's way to mend it.


def _wrong_operator(rng: Random, project: Project, files: dict[str, str], wanted: dict[str, str]) -> Issue:
    noun, caller = rng.choice(project.nouns), rng.choice(CALLERS)
    entry_point, path = f"{project.package}/{caller}.py", project.module(noun)
    rule = next(rule for rule in RULES if f" {fill(rule.name, noun)}(" in files[entry_point])
    right = fill(f"return {rule.expression}", noun)
    files[path] = files[path].replace(right, right.replace(f" {rule.operator} ", f" {rule.wrong_operator} "))
    return Issue(
        f"The {caller} process gives wrong results for some {noun} records. We suspect a single wrong operator in the "
        "rule that it calls. Please find it and fix it.",
        f"test_{caller}_{noun}: handle_{noun} returned a value that contradicts the docstring of the rule it calls",
        partial(_fix_operator, entry_point, noun),
    )


def _fix_operator(entry_point: str, noun: str) -> Steps:
    _, source = yield Action(
        "Now the failure, and the handler that is involved.", Call("run_checks"), Call("read_file", path=entry_point)
    )
    name = _first(rf"def handle_{noun}\(record\):\s+return (\w+)", source)
    [found] = yield Action(f"The handler only calls {name}. Where is that?", Call("search", text=f"def {name}("))
    [(path, _)] = _matches(found)
    module, _ = yield Action(
        "I'll compare the rule with its docstring, and rule out the settings.",
        Call("read_file", path=path),
        Call("read_file", path=entry_point.rpartition("/")[0] + "/settings.py"),
    )
    docstring, gap, old = re.findall(rf'def {name}\(.*\s+"""(.*)("""\s+return )(.*)', module)[0]
    new = fill(next(rule.expression for rule in RULES if rule.docstring == docstring), noun)
    lead = " ".join(docstring.split()[-3:]) + gap  # another rule may have the same expression
    yield Action("The operator is wrong.", Call("edit_file", path=path, old=lead + old, new=lead + new))
    return f"In {path}, {name} computed `{old}` where its docstring calls for `{new}`."


def _wrong_limits(rng: Random, project: Project, files: dict[str, str], wanted: dict[str, str]) -> Issue:
    nouns = rng.sample(project.nouns, rng.randint(1, 3))
    for noun in nouns:
        name = f"{noun.upper()}_{rng.choice(list(LIMITS))}"
        right = project.limits[name]
        wrong = rng.choice((right * 10, right + 5, right - 1))
        files[project.settings] = files[project.settings].replace(f"{name} = {right}\n", f"{name} = {wrong}\n")
    return Issue(
        f"Since a bad merge, {' and '.join(nouns)} records are not handled within the limits that we agreed with "
        "operations. Please put the settings right.",
        f"test_limits: the settings for {', '.join(nouns)} do not all match docs/limits.md",
        partial(_fix_limits, project.settings, nouns),
    )


def _fix_limits(path: str, nouns: list[str]) -> Steps:
    page, settings = yield Action(
        "The README says that the limits page is right, so I'll compare the settings with it.",
        Call("read_file", path="docs/limits.md"),
        Call("read_file", path=path),
    )
    for noun in nouns:
        for limit, (meaning, _) in LIMITS.items():
            name = f"{noun.upper()}_{limit}"
            old, agreed = _first(rf"{name} = \d+", settings), _first(rf"{noun} \| {meaning} \| (\d+)", page)
            if old != (new := f"{name} = {agreed}"):
                yield Action(f"The page gives {agreed} for this one.", Call("edit_file", path=path, old=old, new=new))
    return f"The limits for {' and '.join(nouns)} records in {path} had drifted from the agreed values."


def _stale_import(rng: Random, project: Project, files: dict[str, str], wanted: dict[str, str]) -> Issue:
    noun, caller = rng.choice(project.nouns), rng.choice(CALLERS)
    path, stale = f"{project.package}/{caller}.py", f"{project.package}.{rng.choice(('legacy', 'helpers', 'common'))}"
    files[path] = files[path].replace(f"{project.package}.rules.{noun} ", f"{stale} ")
    return Issue(
        "One of our processes has crashed at start-up ever since the rules were split into modules. Please fix it.",
        f"test_start_up: ModuleNotFoundError: No module named '{stale}'",
        _fix_import,
    )


def _fix_import() -> Steps:
    [failure] = yield Action("The issue does not say which process it is, but the checks may.", Call("run_checks"))
    stale = _first(r"named '(.+)'", failure)
    [found] = yield Action("A module is missing. Who still imports it?", Call("search", text=stale))
    [(path, line)] = _matches(found)
    name = line.split()[-1]
    _, found = yield Action(
        f"I'll read that file, and find where {name} lives now.",
        Call("read_file", path=path),
        Call("search", text=f"def {name}("),
    )
    [(home, _)] = _matches(found)
    yield Action("Let me check that this is the function that the handler expects.", Call("read_file", path=home))
    module = home.removesuffix(".py").replace("/", ".")
    yield Action("It is. Only the import is stale.", Call("edit_file", path=path, old=stale, new=module))
    return f"{path} imported {name} from {stale}, which no longer exists. It now imports it from {module}."


def _rename(rng: Random, project: Project, files: dict[str, str], wanted: dict[str, str]) -> Issue:
    noun = rng.choice(project.nouns)
    old = _first(rf"rules\.{noun} import (\w+)", files[f"{project.package}/{rng.choice(CALLERS)}.py"])
    new = f"{rng.choice(('check', 'compute', 'evaluate'))}_{noun}_rule"
    wanted.update({path: re.sub(rf"\b{old}\b", new, text) for path, text in files.items() if old in text})
    return Issue(
        f"Please rename the function `{old}` to `{new}`, wherever it is defined, imported or called. Keep no alias.",
        f"test_rename: {old} must become {new} everywhere, and other names must stay as they are",
        partial(_fix_name, old, new),
    )


def _fix_name(old: str, new: str) -> Steps:
    [found] = yield Action("I need every use of the name, apart from longer names like it.", Call("search", text=old))
    paths = list(dict.fromkeys(path for path, line in _matches(found) if re.search(rf"\b{old}\b", line)))
    yield Action("I'll read these files before I edit them.", *(Call("read_file", path=path) for path in paths))
    for path in paths:
        uses = [f"def {old}("] if "/rules/" in path else [f"import {old}", f"return {old}("]
        yield Action("Next file.", *(Call("edit_file", path=path, old=u, new=u.replace(old, new)) for u in uses))
    return f"I renamed {old} to {new} in {', '.join(paths)}."
