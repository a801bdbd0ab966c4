"""What counts as the same value: case, markup, separators and the way of writing a number do not matter."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from decimal import Decimal

from loadgen import final_answer

ANSWER_FORMAT = (
    "When you know the result, reply without calling a tool. Explain it in a sentence or two, then end with a line of "
    "the form `Answer: <value>` that holds the one value asked for and nothing else."
)

_MARKUP = str.maketrans("‐‑−", "---", "`\\*")  # noqa: RUF001
_GAP = re.compile(r"[\s_-]+")
_MONTH = r"\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:\w*(?:ary|ber)|ch|il|e|y|ust)?"
_NO_QUANTITY = re.compile(rf"\d{{4}}-\d\d-\d\d|\d\d?:\d\d(?::\d\d)?|{_MONTH} \d\d?\b|^\d\d?[.)] (?=\S)")
_NUMBER = re.compile(
    r"(?<![a-z0-9.])(?<![a-z]-)(?<![0-9][,'])(?P<sign>-?)\$?"
    r"(?:(?P<continental>[0-9]{1,3}(?:[. ']?[0-9]{3}){0,4},[0-9]{1,2})|[0-9]{1,30}(?:[,'][0-9]{3}){0,9}(?:\.[0-9]+)?)"
    r"(?!(?!usd)[a-z0-9%]|\.[0-9]|\+(?![$0-9])| (?:thousand|[mb]illion))"
)


def gives_number(reply: str, right: Decimal, question: str) -> bool:
    """Numbers that the question itself used are no candidates."""
    given = numbers(question)
    answer = final_answer(reply, values=lambda text: map(str, numbers(_NO_QUANTITY.sub("", _plain(text))) - given))
    return bool(answer) and Decimal(answer) == right


def gives_name(reply: str, right: str, candidates: Iterable[str], question: str) -> bool:
    named = _finder(candidates)
    given = named(question)
    return final_answer(reply, values=lambda text: named(text) - given) == right


def reports_all(reply: str, names: Collection[str]) -> bool:
    return _finder(names)(final_answer(reply, whole=True)) == set(names)


def numbers(text: str) -> set[Decimal]:
    return set(map(_value, _NUMBER.finditer(_plain(text))))


def _finder(names: Iterable[str]) -> Callable[[str], set[str]]:
    """Finds whole names only: the host `mail-1` is neither `mail-12` nor the service `mail`."""
    spelt = {_GAP.sub(" ", _plain(name)): name for name in names}
    spellings = "|".join(_GAP.pattern.join(map(re.escape, words.split())) for words in spelt)
    pattern = re.compile(rf"(?<![a-z0-9])(?:{spellings})(?![a-z0-9]|-[0-9])")
    return lambda text: {spelt[_GAP.sub(" ", found)] for found in pattern.findall(_plain(text)) if found}


def _plain(text: str) -> str:
    text = re.sub(r"(?<=\d)[\u202f\u2009](?=\d{3})", "'", text)  # a narrow space groups digits
    return unicodedata.normalize("NFKC", text.translate(_MARKUP)).casefold()


def _value(match: re.Match[str]) -> Decimal:
    digits = re.sub(r"[. ']", "", match["continental"]).replace(",", ".") if match["continental"] else match[0]
    return Decimal(match["sign"] + re.sub(r"[^0-9.]", "", digits)).normalize()
