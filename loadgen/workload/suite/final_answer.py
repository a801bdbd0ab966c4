"""What a model's last reply gives as its answer, apart from its reasoning, its drafts and what it only quotes."""

import re

from loadgen.core.vllm.tool_parsers import written_call

# Where no reasoning parser is on, reasoning stays in the text. Its opening tag may have been part of the prompt.
_THINK = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_REASONING_ENDS = re.compile(
    rf"</{_THINK}>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>|assistantfinal"
    r"|(?=<\|channel\|>commentary)|(?=assistantcommentary)"
)
_REASONING_BEGINS = re.compile(rf"<{_THINK}>|\[THINK\]|<\|channel>|<\|channel\|>analysis|\Aanalysis(?=[A-Z])")
_ECHOED_RESULT = re.compile(r"<(tool_response|tool_result)>.*?(</\1>|\Z)", re.DOTALL)
_END_TOKEN = re.compile(r"<\|(?:return|end|im_end|eot_id|endoftext)\|>|</s>")

_NOT_SAID = re.compile(r"~~.{1,200}?~~|answer: <value>|</?(?:b|i|em|strong|code|p)>|^> ", re.IGNORECASE | re.MULTILINE)
_FENCED = re.compile(r"^[ \t]*```(?P<language>.*)\n(?P<code>(?s:.*?))^[ \t]*```", re.MULTILINE)
_ANSWER_KEY = re.compile(r"""["'](?:final.?)?answer["']\s*:\s*("[^"]*"|'[^']*'|\[[^]]*\]|[^\s,}]*)""", re.IGNORECASE)
_CONCLUSION = re.compile(
    r"^[#* ]{0,8}(?:conclusion|verdict|(?:final )?result)[*: ]{0,4}(?:$|:)", re.IGNORECASE | re.MULTILINE
)
_SENTENCE_ENDS = re.compile(r"(?<=[.!?])\s+(?=\D)|(?<=。)|\n+")
_ANSWER = r"(?:answer|antwort|réponse|respuesta|resposta|risposta|ответ|答案|回答|答え|정답)"
_LABEL = re.compile(
    rf"(?<![a-z]){_ANSWER}(?: finale?)?[*_ ]{{0,4}}[:\uff1a=](?:[*_]{{2}}(?=\s))?"
    rf"|^[#*_ ]{{0,8}}(?:final )?{_ANSWER}[*_ ]{{0,4}}(?:$|[-\u2013—] )"
    rf"|\|[* ]{{0,4}}(?:final )?{_ANSWER}[* ]{{0,4}}\|(?= *[^\s|])"
    r"|<answer>|(?=\\boxed\{)",
    re.IGNORECASE | re.MULTILINE,
)
_LATEX = re.compile(r"\\(?:boxed|text\w*|math\w+)\{((?:[^{}]|\{,\})*)\}")

_NOT_FINAL = re.compile(
    r"(?i)\b(?:alternat\w+|backup|other|rejected|wrong|incorrect|previous|earlier|initial|preliminary|tentative) \Z"
)
_WITHDRAWN = re.compile(
    r"\b(?:that|this)(?: answer)?(?:(?: is|'s) (?:wrong|incorrect)|(?: is|'s| does| can)(?: not|n?'t) (?:\w+ )?"
    r"(?:right|correct))|\b(?:scratch|ignore) that\b|\b(?:correction|edit|update)\**:"
    r"|\bon (?:reflection|second thought)"
    r"|\bI (?:was wrong|meant|take that back)\b|\bthe correct(?:ed)? (?:answer|value|result|count|total|number|one) is"
    r"|(?:^|(?<=[.!?] ))[*_(]*(?:but )?(?:wait|actually|hmm+|no(?=[,.!])|oops|sorry|hold on)\b.{0,120}?\b(?:wrong"
    r"|incorrect|mistake|misread|miscounted|forgot|missed|no(?=[,.])|(?:should|must) be"
    r"|(?:it|answer|result)(?: is|'s)(?! (?:right|correct|worth)))\b",
    re.IGNORECASE | re.MULTILINE,
)
_SECOND_GUESS = re.compile(
    r"^\W*(?:or|alternat\w+)\b|\b(?:could|might|may) (?:also |well |equally |instead )?be\b|\bor (?:maybe|perhaps)\b",
    re.IGNORECASE,
)
_GOES_ON = re.compile(
    r"\b(?:let me(?! know)|let's|I(?:'ll| will| need to| am going to|'m going to)) (?:\w+ ){0,2}?(?:check|verify|run"
    r"|look|query|search|confirm|read|start|begin|call|inspect|examine|find|list|count|try|see|investigate|re-?check)\b",
    re.IGNORECASE,
)
_OFFER = re.compile(r"\b(?:anything|if (?:you|needed|necessary)|happy to|glad to|your)\b", re.IGNORECASE)
_GIVES_UP = re.compile(
    r"(?:\bcannot|n't|\bnot|\bunable to)(?: able to| be| really)? (?:determine|tell|confirm|say|decide|know|sure)"
    r"|\bnot enough\b|\binconclusive\b|(?:\bno|\bnot have|n't have) access\b"
    r"|\A\W*(?:none|unknown|unclear|n/a|error:)|\A(?:which|did you|could you|can you) .*\?"
    r"|\b(?:the|an|to|of|whether|because|and|that|if|but)\Z",  # or breaks off
    re.IGNORECASE,
)


def final_answer(reply: str, *, whole: bool = False) -> str:
    """The answer that a reply ends on, or "" if it gives none.

    That is the value after its last `Answer:`, in `\\boxed{}` or under a JSON key `answer`, or else its prose.
    Reasoning, tool calls, quoted tool results and withdrawn answers never count. With `whole`, it is all that the
    reply says to the user, for a task that asks for a report and not for one value.
    """
    text = without_reasoning(reply).replace("\u2019", "'")
    if call := written_call(text):
        text = text[label.start() :] if (label := _LABEL.search(text, call.start)) else ""
    if whole:
        return "" if announces_a_call(text) else text
    text = _NOT_SAID.sub("", text)
    readings = (read(text) for read in (_from_json, _labelled, _prose))
    return _unwrapped(next(answer for answer in readings if answer is not None))


def without_reasoning(reply: str) -> str:
    text = _REASONING_BEGINS.split(_REASONING_ENDS.split(reply.strip())[-1])[0]
    return "\n".join(_END_TOKEN.sub("", _ECHOED_RESULT.sub("", text)).splitlines()).strip()


def announces_a_call(text: str) -> bool:
    """Whether it ends by saying what it will do next, other than as an offer or a promise to the user."""
    return any(_GOES_ON.search(last) and not _OFFER.search(last) for last in _sentences(text)[-1:])


def _from_json(text: str) -> str | None:
    if not (values := _ANSWER_KEY.findall(text)) or _LABEL.search(text.rpartition("}")[2]):
        return None
    return "" if values[-1] in ("null", "None") else str(values[-1])


def _labelled(text: str) -> str | None:
    labels = [each for each in _LABEL.finditer(text) if not _NOT_FINAL.search(text[: each.start()][-20:])]
    if not labels:
        return None
    label = labels[-1]
    line, _, later = text[label.end() :].partition("\n")
    if line.strip("*_$ "):
        value, *remarks = _sentences(line)
        later = " ".join(remarks) + "\n" + later
    else:  # the next paragraph, or the whole of a list
        below = re.sub(r"(?m)^(```.*|\$\$|\\[][])$", "", later).strip()
        value, _, later = re.sub(r"(?m)^((?:[-*]|\d+\.) .*)\n+(?=(?:[-*]|\d+\.) )", r"\1\n", below).partition("\n\n")
    if _WITHDRAWN.search(later):
        return _prose(later)
    if _GIVES_UP.search(value):
        return ""
    return "\n".join([*_rivals(label), value, *filter(_SECOND_GUESS.search, _sentences(later))])


def _rivals(label: re.Match[str]) -> list[str]:
    """The same label just before, with nothing said between them, gives a second candidate and no correction."""
    rival = rf"^{re.escape(label[0])}(.+)\n\Z" if label[0] else r"(\\boxed\{.{1,80}\}).{0,12}\Z"
    return re.findall(rival, label.string[: label.start()], re.MULTILINE)


def _prose(text: str) -> str:
    """Without a label, a block of code is a quotation, unless the reply ends on it."""
    if withdrawals := list(_WITHDRAWN.finditer(text)):
        text = text[withdrawals[-1].start() :]
    text = _FENCED.sub(lambda block: block["code"] if _is_a_closing_value(block) else "", text)
    *earlier, last = _sentences(text)[-2:] or [""]
    gives_up = _GIVES_UP.search(last) or any(_GIVES_UP.search(each) and ", but " not in each for each in earlier)
    return "" if gives_up or announces_a_call(text) else _CONCLUSION.split(text)[-1]


def _is_a_closing_value(block: re.Match[str]) -> bool:
    return block["language"].strip() in ("", "text", "json") and block.end() == len(block.string)


def _sentences(text: str) -> list[str]:
    return list(filter(None, map(str.strip, _SENTENCE_ENDS.split(text))))


def _unwrapped(text: str) -> str:
    """Without the markup around it. Emphasis within a sentence stays, since it shows which value is meant."""
    text = _LATEX.sub(r"\1", _LATEX.sub(r"\1", text.partition("</answer>")[0]))
    text = re.sub(r"\{,\}", ",", re.sub(r"\$\$|\\[][(),]|\\(?=\W)", "", text)).strip().rstrip(".。")
    text = re.sub(r"\A<([^<>]*)>\Z", r"\1", text)
    bare = text.strip("*_`|\"' \n").rstrip(".。$")
    return text if "**" in bare else bare
