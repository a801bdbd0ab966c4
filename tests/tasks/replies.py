"""Final replies in the styles of real models, filled in for real tasks. All are model-written and model-labelled."""

import json
import re
from decimal import Decimal
from functools import cache
from itertools import count
from pathlib import Path

from loadgen.workload.suite.families import Suite

# What a reply's `asks` may be: the family, and words of such a task's prompt.
QUESTIONS = {
    "count": ("database", "How many"),
    "money": ("database", "in dollars"),
    "carrier": ("database", "which carrier"),
    "product": ("database", "most units"),
    "customer": ("database", "best customer"),
    "service": ("incident", "which service"),
    "host": ("incident", "Which host"),
    "change": ("incident", "its id"),
    "requests": ("incident", "how many requests"),
    "tenants": ("incident", "different tenants"),
}
REPORTS = {"codebase": ("codebase", "rename"), "support_desk": ("support_desk", "")}


def read(name):
    return [json.loads(line) for line in Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()]


def filled(case):
    """Each task that the reply fits, with the reply as it reads there."""
    for asks in QUESTIONS if case["asks"] == "any" else [case["asks"]]:
        task, values = _solved(asks)
        yield task, re.sub(r"\{(\w+)\}", lambda slot, values=values: values.get(slot[1], slot[0]), case["reply"])


def wanted(task):
    """The right value, or all that a report must name, of a task that `filled` gave."""
    values = next(values for solved, values in map(_solved, QUESTIONS | REPORTS) if solved is task)
    return [values["right"]] if "right" in values else values["lines"].splitlines()


@cache
def _solved(asks):
    family, words = (QUESTIONS | REPORTS)[asks]
    task = next(task for task in map(Suite(family).task, count()) if words in task.task.prompt)
    right = task.reference_conversation()[-1]["content"].rpartition("Answer: ")[2]
    state = task.task.state
    if asks in REPORTS:
        return task, _lists(state.to_change if asks == "codebase" else list(state.changes))
    values = {
        "right": right,
        "wrong": _wrong(asks, right, state),
        "upper": right.upper(),
        "narrow": right.replace(" ", "\u202f"),
        "hyphen": right.replace("-", "\u2011"),
        "first": right.partition(" ")[0],
        "service": right.partition("-")[0],
    }
    if asks == "money":
        amount = Decimal(right)
        values |= {"grouped": f"{amount:,.2f}", "cents": f"{amount * 100:.0f}", "rounded": f"{round(amount, -2):,.0f}"}
    return task, values


def _lists(names):
    return {
        "all": ", ".join(names),
        "all_hyphen": ", ".join(names).replace("-", "\u2011"),
        "some": ", ".join(names[1:]),
        "lines": "\n".join(names),
        "bullets": "\n".join(f"- `{name}`" for name in names),
    }


def _wrong(asks, right, state):
    match asks:
        case "carrier":
            names = [order.carrier for order in state.shop.orders]
        case "product" | "customer":
            names = [each.name for each in getattr(state.shop, f"{asks}s")]
        case "service":
            names = list(state.outage.calls)[1:]
        case "host":
            names = [f"{state.outage.service}-{number}" for number in (1, 2)]
        case "change":
            names = [change.id for change in state.outage.changes]
        case _:
            names = [str(Decimal(right) + 11)]
    return next(name for name in names if name != right)
