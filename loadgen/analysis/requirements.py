"""--require: rules on the figures of a summary, such as `cached_fraction>=0.7` or `later_ttft_s.p95<=1.1x`."""

import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from difflib import get_close_matches
from math import inf, isfinite
from statistics import fmean
from typing import NamedTuple, Self

from msgspec import inspect as types

from loadgen.analysis.run.summary import Requirement, Summary
from loadgen.core.errors import InputError, listed

Rules = str | Iterable[str] | None

_OPERATORS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
_NUMBER = r"[-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[-+]?\d\d?)?"
_RULE = re.compile(rf"([\w.]+) *({'|'.join(_OPERATORS)}) *(?:({_NUMBER}) *([x×%]?)|(true|false))", re.IGNORECASE)
_PLACE = re.compile(r"(?<=\.)[0-9]+(?=\.|$)")  # in a list, as in by_replica.0.steps
# A summary counts only the kinds that occurred, and a misspelt one must not pass for one that never did.
COUNTED_KINDS = {
    "endings": "answered step_limit output_limit unparsed_call",
    "errors": "rate_limited refused connection timeout cut_stream stream_error bad_stream http_4xx http_5xx other",
}


class Rule(NamedTuple):
    text: str
    key: str
    sign: str
    limit: float
    relative: bool  # the limit is a multiple of the baseline's figure

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _RULE.fullmatch(text.strip())):
            shell = "" if set(text) & set("<>=") else " Put it in quotes, or the shell takes < and > for redirections."
            raise InputError(
                f"--require takes a key, one of {' '.join(_OPERATORS)}, and a number without a unit, such as "
                f"'cached_fraction>=0.7' or 'later_ttft_s.p95<=1.1x', not {text!r}.{shell}"
            )
        key, sign, number, unit, truth = match.groups("")
        limit = Decimal(truth.lower() == "true" if truth else number) / (100 if unit == "%" else 1)
        return cls(text, key, sign, float(limit), unit in ("x", "X", "×"))

    def allows(self, value: float) -> bool:
        return bool(_OPERATORS[self.sign](value, self.limit))


def read_rules(texts: Rules, *, why_no_baseline: str = "") -> list[Rule]:
    """Call it before any work, so that a slip costs no run."""
    given: list[str] = listed(texts)
    rules = [Rule.parse(text) for text in dict.fromkeys(given)]
    for rule in rules:
        _check_key(rule.key)
        if rule.relative and why_no_baseline:
            raise InputError(f"--require {rule.text!r} is relative to a baseline, and {why_no_baseline}")
    return rules


def rules_for_a_run(texts: Rules) -> list[Rule]:
    why = "a single run has none. Give a plain number, or pass the rule to `loadgen compare BASELINE CANDIDATE`."
    return read_rules(texts, why_no_baseline=why)


def with_requirements(summary: Summary, rules: Iterable[Rule]) -> Summary:
    summary.requirements = [judge(rule, [summary]) for rule in rules]
    return summary


def judge(
    rule: Rule, launches: Sequence[Summary], baseline: Sequence[Summary] = (), why_unlike: str | None = None
) -> Requirement:
    """By the mean over the launches. What is not known does not pass, nor does a ratio of runs that are unlike."""
    found = Requirement(rule=rule.text, value=None, passed=False, figure=_mean(launches, rule.key))
    found.baseline = _mean(baseline, rule.key) if rule.relative else None
    if not launches:
        found.reason = "It has no result."
    elif any(summary.partial for summary in launches):
        found.reason = "The run is partial."
    elif found.figure is None:
        found.reason = f"{rule.key} was not measured."
    elif not rule.relative:
        found.value, found.passed = found.figure, rule.allows(found.figure)
    elif found.baseline is None:
        found.reason = f"The baseline's {rule.key} was not measured."
    elif why_unlike:
        found.reason = why_unlike
    else:
        ratio = _ratio(found.figure, found.baseline)
        found.value, found.passed = ratio if isfinite(ratio) else None, rule.allows(ratio)
    return found


def _ratio(figure: float, baseline: float) -> float:
    if figure == baseline:
        return 1.0
    return round(figure / baseline, 12) if baseline else inf  # so that 0.33 is 1.1 times 0.3


def _mean(launches: Sequence[Summary], key: str) -> float | None:
    figures = [_figure(summary, key) for summary in launches]
    known = [figure for figure in figures if figure is not None]
    if not known or len(known) < len(figures):
        return None
    return known[0] if len(set(known)) == 1 else fmean(known)


def _figure(summary: Summary, key: str) -> float | None:
    name, *path = key.split(".")
    found = getattr(summary, name)
    if name in COUNTED_KINDS:
        return None if name == "endings" and not found else found.get(path[0], 0)
    for part in path:
        if isinstance(found, list | tuple):
            found = found[int(part)] if int(part) < len(found) else None
        elif found is not None:
            found = found.get(part) if isinstance(found, dict) else getattr(found, part)
    return found if isinstance(found, int | float) else None


def _check_key(key: str) -> None:
    keys = list(_keys(types.type_info(Summary), ""))
    if _PLACE.sub("0", key) in keys or f"{key.rpartition('.')[0]}.NAME" in keys:
        return
    within = [each for each in keys if each.startswith(f"{key}.")]
    nearest = within or get_close_matches(key.lower(), keys, cutoff=0.5)
    advice = f"Did you mean {' or '.join(nearest)}?" if nearest else "`loadgen report RUN --json` shows them all."
    raise InputError(f"--require: the summary has no figure named {key}. {advice}")


def _keys(kind: types.Type, key: str) -> Iterator[str]:
    """The dotted keys that lead to a number, or to true or false."""
    match kind:
        case types.IntType() | types.FloatType() | types.BoolType():
            yield key
        case types.UnionType():
            yield from dict.fromkeys(found for member in kind.types for found in _keys(member, key))
        case types.StructType():
            for field in (field for field in kind.fields if field.name != "requirements"):
                yield from _keys(field.type, f"{key}.{field.name}".lstrip("."))
        case types.ListType():
            yield from _keys(kind.item_type, f"{key}.0")
        case types.TupleType():
            yield from _keys(kind.item_types[0], f"{key}.0")
        case types.DictType():
            for name in COUNTED_KINDS.get(key, "NAME").split():
                yield from _keys(kind.value_type, f"{key}.{name}")
