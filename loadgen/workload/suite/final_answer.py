"""What a model's last reply gives as its answer: where that stands, and whether it commits to one value."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import dropwhile, pairwise

from loadgen.core.vllm.tool_parsers import written_call

Values = Callable[[str], Iterable[str]]
_words = partial(re.compile, flags=re.IGNORECASE | re.MULTILINE)

# What is not said to the user. Without a reasoning parser, reasoning stays in the text, and may open in the prompt.
_THINK = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_REASONING_ENDS = re.compile(
    rf"</{_THINK}>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>|assistantfinal"
    r"|(?=<\|channel\|>commentary)|(?=assistantcommentary)"
)
_REASONING_BEGINS = re.compile(rf"<{_THINK}>|\[THINK\]|<\|channel>|<\|channel\|>analysis|\Aanalysis(?=[A-Z])")
_ECHOED_RESULT = re.compile(r"<(tool_response|tool_result)>.*?(</\1>|\Z)", re.DOTALL)
_END_TOKEN = re.compile(r"<\|(?:return|end|\w+_end|eot_id|endoftext|\w+_of_box)\|>|</s>")
_MARKUP = _words(r"~~.{1,200}?~~|answer: <value>|</?(?:b|i|em|strong|code|p)>|^> |\$\$|\\[][(),]|\\(?=\W)")
_LATEX = re.compile(r"\\(?:text\w*|math\w+)\{([^{}]*)\}|\{(,)\}")

# Where the answer stands. Any other word before the label, such as "preliminary", makes it ordinary prose.
_ANSWER = r"(?:answer|antwort|réponse|respuesta|resposta|risposta|ответ|答案|回答|答え|정답)"
_LABEL = _words(
    rf"(?:\b(?:final|correct|corrected|revised|short) |(?<![a-z] )(?<![a-z])){_ANSWER}(?: finale?)?[*_ ]{{0,4}}"
    rf"[:\uff1a=→|](?:[*_]{{2}}(?=\s))?|^[^\w\n]{{0,8}}(?:final )?{_ANSWER}[*_ ]{{0,4}}(?:$|[-–—] )|<answer>|\\boxed"
)
_ANSWER_KEY = _words(r"""["'](?:final.?)?answer["']\s*:\s*("[^"]*"|'[^']*'|[\[{][^][{}]*\]?|[^\s,}]*)""")
_LIST = re.compile(r"(?:\n*(?:[-*]|\d+\.) .*)+")
_ONE_LINE = re.compile(r"(?:(?![.!?] ).)*\n?")
_SENTENCE_ENDS = re.compile(r"(?<=[.!?])(?<!^\d\.)\s+|(?<=。)|\n+", re.MULTILINE)
_GOES_ON = _words(
    r"\b(?:let me(?! know)|let's|I(?:'ll| will| need to| am going to|'m going to)) (?:[\w-]+ ){0,2}?(?:re-?|double-)?"
    r"(?:check|verify|run|look|query|search|confirm|read|start|begin|call|inspect|examine|find|list|count|try|see"
    r"|investigate|dig)\b"
)
_OFFER = _words(r"\b(?:anything|if (?:you|needed|necessary)|would you|happy to|glad to|your)\b")
_DECLINES = _words(r"\W*(?:(?:none(?! of the other)|unknown|unclear|n/a)\b|error:)")
_LEFT_OPEN = _words(
    r"\A(?:which|what|did you|could you|can you) .*\?|\b(?:I(?:'ll| will| need| should)|let me(?! know))\b"
    r"|(?:\b(?:the|an|to|of|because|and|that|if|but)|\.\.\.|[…:])\Z"
)

# What a sentence does to those before it: it reopens the question, or takes the answer back.
_TURNS = _words(
    r"\W*(?:but|however|wait|actually|hmm+|oops|sorry|apolog\w+|hold on|then again|or|alternat\w+|edit|update"
    r"|no(?=[,.!]| wait)|(?:on|upon|after|let me) (?:reflect|second|closer|further|re-?(?:check|count|consid))\w*)\b"
)
_TAKES_BACK = _words(
    r"\b(?:(?:that|this|it|I|my)(?: answer)?(?:'s| is| was| does| can| made)(?:(?: an?)? (?:wrong|incorrect|mistake)"
    r"|(?: ?not|n?'t) (?:\w+ )?(?:right|correct))|I (?:mis(?:read|counted)|retract|withdraw|take \w+ back)"
    r"|correction\**:|(?:scratch|ignore|disregard|rule[ds]?) (?:that|this|it|my|the above)\b|inconclusive|never mind)"
    r"|(?:not|n't|unable)(?: \w+){0,2} (?:determined?|tell|confirm|say|decide|know|sure|find|enough)(?= ?[^\w ]|$"
    r"| (?:th(?:is|at)|it|which|whether|anything|(?:the|to) (?:answer|result)|evidence|information)\b)"
)

# A clause's role goes by the words that open it. A dismissal or a possibility also covers the subject before it.
_ROLES = {
    "doubt": r"if|tied with|unless|whether|either|maybe|perhaps|possibly|otherwise|alternat\w+",
    "possibility": r"(?:could|might|may)(?: (?!not)\w+)? be|(?:is|are)(?: \w+)? (?:possible|plausible)",
    "dismissal": r"(?:is|are|was|were|can)(?:(?: ?not|n?'t)(?= (?:be )?(?:the|an?|it|right|correct|at|to)\b|\W*$)"
    r"| (?:only|just|merely)(?! \W{0,3}\d)| (?:\w+ ){0,2}(?:fine|healthy|wrong|incorrect|ruled out|symptoms?|noise))"
    r"|(?:does|do|did)(?: not|n't) (?:fit|meet|match|qualify|hold)",
    "denial": r"not|no|\w+n't|cannot|unable|doubt|never|nor|neither|nicht|would|except|exclud\w+|rejected|anything but"
    r"|(?:rul|leav)\w+ out|for example|than|at (?:least|most)|between|(?:over|under|up to)(?= \W?\d)|followed by|unlike"
    r"|(?:instead|ahead) of|compared|initially|at first|first pass|suspected|considered|I (?:had|looked|first)",
    "aside": r"which|who|that(?= (?:was|were|had|have|did))|while|whereas|because|since|after|(?:al)?though|across"
    r"|among|out of|^of|with(?= \W{0,3}\d)|(?<=, )with",
    "alternative": r"or|vs|versus",
    "main": r"so",
}
_CLAUSE_OPENS = _words("|".join(rf"(?P<{role}>\b(?:{words})\b)" for role, words in _ROLES.items()) + r"|[);=]|,\s|\Z")
_SIGNS = {r"不是|(?<!\S)[<>≤≥]=?(?= |\$?\d[\d,.]*(?![\d,.>]))": " not ", "或": " or ", r"\(|—| [-–] (?!\d)": " which "}

# How firmly a value is put forward.
_ASIDE, _STATED, _STRESSED, _CONCLUDED = range(4)
_VALUE = r"(\S{1,80}(?-i: [A-Z]\w+)?)"
_CONCLUDES = _words(  # "it is X", a sentence about the answer itself that ends on X, or X alone
    r"\b(?:(?:answer|result|fault|cause|it|(?:correct|right|real|actual) \w+|so the(?: \w+){1,3})(?: is|'s| lies"
    rf"| (?:should|must) be)|out to be|makes? (?:it|that))(?=\W{{0,3}}(?:in |with )?(?:the )?{_VALUE})"
    r"|(?:\b(?:I(?! \w+ed\b| also| saw)|answer|above|another|correction)\b.{0,40}? |^[*#]{0,3})"
    rf"(?={_VALUE}(?: instead)?\W{{0,3}}$)"
)
_STRESSES = _words(r"(?:\A\W*(?:so|therefore|thus|hence|result|conclusion)|\btotal (?:is|of))\b(.*)|\*\*([^*]+)\*\*")


def final_answer(reply: str, *, values: Values | None = None, whole: bool = False) -> str:
    """The answer that a reply ends on, or "" if it gives none.

    That is what follows its last `Answer:`, `\\boxed` or JSON key `answer`, with any second thoughts, or else its
    prose. Reasoning, tool calls and quoted results never count. `values` lists the possible answers in a piece of
    text, as `re.compile(r"\\d+").findall` does, and the result is then the one of them that the reply commits to.
    With `whole`, it is all that the reply says to the user, for a task that asks for a report.
    """
    text = without_reasoning(reply).replace("\u2019", "'")
    if call := written_call(text):
        text = text[label.start() :] if (label := _LABEL.search(text, call.start)) else ""
    if announces_a_call(text):
        return ""
    if whole:
        return text
    labelled, prose = _parts(_without_quoted_code(_LATEX.sub(r"\1\2", _MARKUP.sub("", text))))
    if any(map(_DECLINES.match, (labelled + prose)[:1])):
        return ""
    if values:
        return _committed(labelled, prose, values)
    if labelled:
        prose = list(dropwhile(lambda sentence: not (_TURNS.match(sentence) or _TAKES_BACK.match(sentence)), prose))
    answer = "\n".join(labelled + prose)
    return "" if _TAKES_BACK.search(answer) else answer.strip("*_`|\"'<>{} \n").rstrip(".。$*_`\"'}")


def without_reasoning(reply: str) -> str:
    text = _REASONING_BEGINS.split(_REASONING_ENDS.split(reply.strip())[-1])[0]
    return "\n".join(_END_TOKEN.sub("", _ECHOED_RESULT.sub("", text)).splitlines()).strip()


def announces_a_call(text: str) -> bool:
    """Whether it ends by saying what it will do next, other than as an offer or a promise to the user."""
    return any(_GOES_ON.search(last) and not _OFFER.search(last) for last in _sentences(text)[-1:])


def _without_quoted_code(text: str) -> str:
    """A fenced block is a quotation, unless it holds a label or is one line of plain text."""
    parts = re.split(r"(?m)^[ \t]*```(?!.*`)", text)
    for index in range(1, len(parts), 2):
        language, _, code = parts[index].partition("\n")
        is_plain = language in ("", "text") and "\n" not in code.strip()
        parts[index] = code if is_plain or _LABEL.search(code) or _ANSWER_KEY.search(code) else ""
    return "".join(parts)


def _parts(text: str) -> tuple[list[str], list[str]]:
    """The sentences under the last label, and the prose after them. Without a label, all of it is prose."""
    if (keyed := _ANSWER_KEY.findall(text)) and not _LABEL.search(later := text.rpartition("}")[2]):
        return ([], []) if keyed[-1] == "null" else (keyed[-1:], _sentences(later) if "}" in text else [])
    if not (labels := list(_LABEL.finditer(text))):
        prose = _sentences(text)
        return [], [] if any(_LEFT_OPEN.search(last) and not _OFFER.search(last) for last in prose[-1:]) else prose
    label, length = labels.pop(), 1
    rest = text[label.end() :].replace("</answer>", "\n\n")
    if not rest.partition("\n")[0].strip("*_$ "):  # a heading, whose first sentence or list is the answer
        rest = rest.lstrip("*_$ ").lstrip()
        length = len(_sentences(items[0])) if (items := _LIST.match(rest)) else 1
    if labels and labels[-1][0] == label[0] and _ONE_LINE.fullmatch(rival := text[labels[-1].end() : label.start()]):
        rest = f"{rival.strip()}, {rest}"  # the same label twice in a row gives two candidates, and no correction
    sentences = _sentences(rest)
    return sentences[:length], sentences[length:]


def _committed(labelled: list[str], prose: list[str], values: Values) -> str:
    """The only value among those with the most weight. A doubt counts as one more value, the empty one."""
    leaders, named = set[str](), set[str]()
    top = least = _ASIDE
    for number, whole in enumerate(labelled + prose):
        for sentence in re.split(r"(?<!anything) (?=but |no,|wait,)", whole):
            if leaders and _TURNS.match(sentence):  # from here on, any other value is a rival
                top = least = _STATED
            if _TAKES_BACK.search(sentence) and (leaders & named or not named):  # unless it is about another value
                leaders, top = {""}, _STATED
            named = set(values(sentence))
            for value, weight in _claims(sentence, values) if named else ():
                is_labelled = number < len(labelled) and weight > _ASIDE and least == _ASIDE
                weight = _CONCLUDED if is_labelled else max(weight, least if value else top)
                if weight > top:
                    leaders, top = set(), weight
                if weight == top:
                    leaders.add(value)
        if number < len(labelled) and not leaders:  # the label holds something else, so the prose cannot stand in
            leaders, top = {""}, _STRESSED
    return leaders.pop() if len(leaders) == 1 else ""


def _claims(sentence: str, values: Values) -> Iterator[tuple[str, int]]:
    def among(*texts: str) -> set[str]:
        return set(values(" ".join(texts)))

    stressed = among(*map("".join, _STRESSES.findall(sentence)))
    concluded = among(*map("".join, _CONCLUDES.findall(sentence)))
    weights = dict.fromkeys(stressed, _STRESSED) | dict.fromkeys(concluded, _CONCLUDED)
    for (_, before), (role, words) in pairwise([("", []), *_clauses(sentence)]):
        offers_another = role == "alternative" and (among(*words[:2]) or among(*before) != among(*before[:-1]))
        if offers_another or (role in ("doubt", "possibility") and among(*words)):
            yield "", _STATED
        elif role in ("main", "aside"):
            for value in among(*words):
                yield value, weights.get(value, _STATED) if role == "main" else _ASIDE


def _clauses(sentence: str) -> Iterator[tuple[str, list[str]]]:
    """Each clause's role and words. A doubt lasts to the sentence's end, as does an aside that does not open it."""
    sentence = re.split(r"(?i)\b(?:if you|would you|let me know)\b", sentence)[0]
    for sign, word in _SIGNS.items():
        sentence = re.sub(sign, word, sentence)
    lasting = role = "doubt" if sentence.rstrip("*_").endswith("?") else "main"
    start = 0
    for opener in _CLAUSE_OPENS.finditer(sentence):
        opens = "main" if opener[0] in (")", ";") else opener.lastgroup
        covers = "dismissal" if opener[0] == "=" else opens if opens in ("dismissal", "possibility") else None
        yield covers or role, re.findall(r"[^ ]+", sentence[start : opener.start()])
        if opens in ("main", "doubt") or (opens == "aside" and lasting == "main" and opener.start()):
            lasting = opens
        role, start = opens or lasting, opener.end()


def _sentences(text: str) -> list[str]:
    return list(filter(None, map(str.strip, _SENTENCE_ENDS.split(text))))
