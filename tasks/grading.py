"""Holding a final answer against the right one: formatting is forgiven, a second candidate is not."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from decimal import Decimal
from typing import NamedTuple

from loadgen import final_answer

ANSWER_FORMAT = (
    "When you know the result, reply without calling a tool. Explain it in a sentence or two, then end with a line of "
    "the form `Answer: <value>` that holds the one value asked for and nothing else."
)

_MARKUP = str.maketrans("‐‑−\u202f\u2009", "---''", "`\\")  # noqa: RUF001
_NO_QUANTITY = re.compile(r"\d{4}-\d\d-\d\d|\d\d?:\d\d(?::\d\d)?|^\d\d?[.)] (?=\S)", re.MULTILINE)
_NUMBER = re.compile(
    r"(?<![a-z0-9.])(?<![a-z0-9]-)(?P<sign>-?)\$?"
    r"(?:(?P<continental>[0-9]{1,3}(?:[. ']?[0-9]{3}){0,4},[0-9]{1,2})|[0-9]+(?:[,'][0-9]{3})*(?:\.[0-9]+)?)"
    r"(?!(?!usd)[a-z0-9%]|\.[0-9]| (?:thousand|[mb]illion))"
)

# What stands just before a value, and just after it.
_REACH = 60
_LEAD = r"[ *$(\"]*(?:the |in |it )*[*$\"]*$"
_OFFERED = re.compile(
    r"(?:\b(?:or|either|between|alternat\w+(?: answer:)?|also be|maybe|perhaps|possibly|otherwise)|或者?),?" + _LEAD
)
_ONE_OF_TWO = re.compile(r"[*\"]*(?:[, (]*(?:or\b|或)|[-\u2013]\$?[0-9]| to \$?[0-9]|\+|\?)")
_SET_ASIDE = re.compile(
    r"(?:\b(?:not|never|nor|than|at least|at most|over|under|unlike|excluding|followed by|compared (?:to|with)|vs\.?"
    r"|(?:instead|out|ahead) of|ruled? out|anything but|except|for example:?|nicht"
    r"|(?:first|initially) (?:got|suspected))|n't|不是|[<>≤≥]=?)(?: be)?" + _LEAD
)
_REJECTED = re.compile(
    r"[*\"]*(?: \w+)?(?: (?:is|was|are|were)(?: not|n't| ruled out| fine| healthy| wrong| (?:\w+ ){0,3}symptom)"
    r"| can(?:not|'t) be|,? (?:but|which) [^.\n]{0,30}(?:ruled|wrong|mistake|incorrect))"
    r"|[-+*/\u00d7\u00f7$0-9.,() ]*(?:cents )?= ?[*$]*[0-9]"  # a term of a sum
)
_CONCLUDES = re.compile(
    r"\b(?:so|therefore|thus|hence|in (?:all|total)|(?:answer|result|(?:right|correct|actual|real|true) \w+|but it) is"
    r"|should be|turned out|leaves)\b[^.\n]*$"
)


class _Mention(NamedTuple):
    value: Decimal | str
    before: str
    after: str


def gives_number(reply: str, right: Decimal, question: str) -> bool:
    """Numbers that the question itself used are no candidates."""
    text = _NO_QUANTITY.sub("", _plain(final_answer(reply)))
    found = [_mention(_value(match), match) for match in _NUMBER.finditer(text)]
    return _meant(found, numbers(question)) == right


def gives_name(reply: str, right: str, candidates: Iterable[str], question: str) -> bool:
    text = _plain(final_answer(reply))
    found = [_mention(name, match) for name in candidates for match in re.finditer(_spelling(name), text)]
    return _meant(found, {each.value for each in found if mentions(question, str(each.value))}) == right


def reports_all(reply: str, names: Iterable[str]) -> bool:
    report = final_answer(reply, whole=True)
    return all(mentions(report, name) for name in names)


def mentions(text: str, name: str) -> bool:
    return re.search(_spelling(name), _plain(text).replace("*", "")) is not None


def numbers(text: str) -> set[Decimal]:
    return set(map(_value, _NUMBER.finditer(_plain(text))))


def _meant(found: list[_Mention], given: Collection[object]) -> Decimal | str | None:
    """The one value that is asserted. Among several, it is the one that the text sets apart from all the others."""
    found = [each for each in found if each.value not in given]
    if any(_OFFERED.search(each.before[-_REACH:]) or _ONE_OF_TWO.match(each.after) for each in found):
        return None
    found = [each for each in found if not (_SET_ASIDE.search(each.before[-_REACH:]) or _REJECTED.match(each.after))]
    for stands_out in (bool, _is_alone_on_its_line, _is_bold, _is_no_aside, _is_concluded):
        if len(values := {each.value for each in found if stands_out(each)}) == 1:
            return values.pop()
    return None


def _is_alone_on_its_line(mention: _Mention) -> bool:
    return not (mention.before.rpartition("\n")[2] + mention.after.partition("\n")[0]).strip("*#. ")


def _is_bold(mention: _Mention) -> bool:
    return mention.before.rpartition("\n")[2].count("**") % 2 == 1


def _is_no_aside(mention: _Mention) -> bool:
    line = mention.before.rpartition("\n")[2]
    return not re.search(r"\([^)]*$|\w\W{0,2}(?: [-\u2013] |—|, (?:with|which|since|as|because|after|from) )", line)


def _is_concluded(mention: _Mention) -> bool:
    return bool(_CONCLUDES.search(mention.before))


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text.translate(_MARKUP)).casefold()
    return "\n".join(line.strip() for line in text.splitlines())


def _spelling(name: str) -> str:
    words = r"[\s_-]+".join(map(re.escape, re.split(r"[ _-]", name.casefold())))
    return rf"(?<![a-z0-9]){words}(?![a-z0-9])"


def _mention(value: Decimal | str, match: re.Match[str]) -> _Mention:
    text, (start, end) = match.string, match.span()
    return _Mention(value, text[max(0, start - 5 * _REACH) : start], text[end : end + _REACH])


def _value(match: re.Match[str]) -> Decimal:
    digits = re.sub(r"[. ']", "", match["continental"]).replace(",", ".") if match["continental"] else match[0]
    return Decimal(match["sign"] + re.sub(r"[^0-9.]", "", digits))
