"""The files of a large Python project, as text. None of it is ever run.

Drafts that are copied from the prompt are measured on this text, so it has to repeat itself about as much as real code
does (benchmarks/long_codebase.py). Each function is put together from steps, and each step is worded anew.
"""

import re
from dataclasses import dataclass
from random import Random
from textwrap import fill, indent
from typing import NamedTuple

from .large_project_parts import AREAS, CHECKS, ENDINGS, FILTERS, NOUNS, OTHER_FILES, ROLES, STEPS, WORDS

PLACES = len(NOUNS) * len(ROLES) * len(AREAS)

_CHOICE = re.compile(r"«(=(?=\w))?([^«»]*)»")
_SLOT = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_COMPARISONS = {">=": "at least", ">": "more than", "<=": "at most", "<": "less than"}
_NEEDS = re.compile(r"(?<![\w.])(?:session|client|cache|queue|now|user|dry_run)\b")
_WIDTH = 100


class Function(NamedTuple):
    name: str
    text: str
    comparison: str  # such as `parcel.weight >= 20`, which its docstring also states
    collection: str  # its first parameter


@dataclass(frozen=True)
class Module:
    path: str
    head: str
    functions: list[Function]

    @property
    def text(self) -> str:
        return "\n\n".join([self.head, *(function.text for function in self.functions)])


class _Wording:
    """In a template, «a|b» is a choice, and «=a|b» one that $it repeats. $slot is a word of `WORDS`, drawn once."""

    def __init__(self, rng: Random, **given: str) -> None:
        self._rng = rng
        self.slots = given

    def fresh(self, **more: str) -> "_Wording":
        return _Wording(self._rng, **self.slots | more)

    def __call__(self, template: str) -> str:
        text = _CHOICE.sub(self._choose, template)
        return _SLOT.sub(lambda slot: self._word(slot[1] or slot[2]), text)

    def _choose(self, choice: re.Match[str]) -> str:
        chosen = self._rng.choice(choice[2].split("|"))
        if choice[1]:
            chosen = self.slots["it"] = self(chosen)
        return chosen

    def _word(self, slot: str) -> str:
        if slot[0].isupper():
            word = self._word(slot.lower())
            return word.upper() if slot.isupper() and slot != "X" else word.title().replace("_", "")
        if slot not in self.slots:
            kind = slot.rstrip("0123456789")
            words = [str(self._rng.randint(2, self._rng.choice((12, 90, 900))))] if kind == "n" else WORDS[kind]
            unused = [word for word in words if word not in self.slots.values()]
            self.slots[slot] = self(self._rng.choice(unused or words))
        return self.slots[slot]


def build_module(rng: Random, place: int) -> Module:
    say = _wording_at(rng, place)
    functions = {function.name: function for function in (_function(rng, say) for _ in range(rng.randint(4, 7)))}
    head = _head(say, "".join(function.text for function in functions.values()))
    return Module(say("app/$area/${x}_$role.py"), head, list(functions.values()))


def build_file(rng: Random, place: int) -> tuple[str, str]:
    """The path and the text of a module, or now and then of tests, a migration or a page."""
    if rng.random() < 0.75:
        module = build_module(rng, place)
        return module.path, module.text
    say = _wording_at(rng, place)
    path, head, entries = rng.choice(OTHER_FILES)
    return say(path), say(head) + "".join(say.fresh()(rng.choice(entries)) for _ in range(rng.randint(5, 12)))


def _wording_at(rng: Random, place: int) -> _Wording:
    """Each of the `PLACES` has a path of its own."""
    rest, noun = divmod(place, len(NOUNS))
    area, role = divmod(rest, len(ROLES))
    return _Wording(rng, x=NOUNS[noun], area=AREAS[area], role=ROLES[role])


def _head(say: _Wording, code: str) -> str:
    standard = {
        "json.": "import json",
        "re.": "import re",
        "time.": "import time",
        "collections.": "import collections",
        "timedelta(": "from datetime import timedelta",
        "Decimal(": "from decimal import Decimal",
        "median(": "from statistics import median",
    }
    used = (use for use in standard if use in code and re.search(rf"\b{re.escape(use)}", code))
    imports = ["import logging", *(standard[use] for use in used)]
    errors = ", ".join(sorted(set(re.findall(r"\b(?!Value|Key|Timeout|Connection)[A-Z]\w+Error\b", code))))
    limits = dict.fromkeys(re.findall(r"\b(?:MAX|DEFAULT)_[A-Z_]+", code))
    lines = [
        say.fresh()('"""«Helpers for|Rules for|Jobs that handle|Everything about» ${x}s in $area.\n\n$remark.\n"""\n'),
        *sorted(imports, key=lambda line: (line[0] == "f", line)),
        say("\nfrom app.$area import «clock|clock, settings|audit, clock»"),
        *[f"from app.errors import {errors}"] * bool(errors),
        "\nlog = logging.getLogger(__name__)\n",
        *(say.fresh()(f"{name} = $n«||  # $remark»") for name in limits),
    ]
    return "\n".join(lines).rstrip() + "\n"


def _function(rng: Random, module: _Wording) -> Function:
    say = module.fresh(xs=module.fresh()("«${x}s|${x}s|${state}_${x}s|rows|records|batch|entries|candidates»"))
    operator = rng.choice(list(_COMPARISONS))
    rule = say.fresh(operator=operator, bound=_COMPARISONS[operator])
    comparison = rule("$x.$amount $operator $n")
    steps = [(rng.choice(FILTERS), rule), *((step, say.fresh()) for step in rng.sample(STEPS, rng.randint(1, 3)))]
    rng.shuffle(steps)
    name, ending = rng.choice(ENDINGS)
    checks = [(check, say.fresh()) for check in rng.sample(CHECKS, rng.randint(0, 1))]
    steps = [*checks, *steps, (ending, last := say.fresh())]
    # A step's first line is its sentence in the docstring, and the others are its code.
    sentences, blocks = zip(*(wording(step).split("\n", 1) for step, wording in steps), strict=True)
    body = "".join(say.fresh()("«|||\n|\n# $remark.\n»") + block + "\n" for block in blocks).lstrip("\n")
    needs = sorted(set(_NEEDS.findall(re.sub(r"#.*|\".*?\"", "", body))), key=lambda need: (need == "dry_run", need))
    parameters = ", ".join([say("$xs"), *needs]).replace("dry_run", "dry_run=False")
    details = fill(" ".join(sentences[:-1]), _WIDTH)
    inside = f'"""{sentences[-1]}\n\n{details}\n"""\n{body}'
    name = last(name)
    return Function(name, f"def {name}({parameters}):\n{indent(inside, '    ')}", comparison, say("$xs"))
