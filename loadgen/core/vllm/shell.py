"""A pasted script as its commands. Nothing is run, and only plain variables are expanded."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from loadgen.core.errors import InputError
from loadgen.core.vllm.releases.flag_table import SPELLINGS, WITH_MANY_VALUES, WITH_ONE_VALUE

MAX_WORD_CHARS = 2**17  # as on Linux
TOO_LONG = "The pasted text is too long once its variables are filled in. Give only the command."

FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=|$)")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
ENGINE_VARIABLE = re.compile(r"VLLM|NCCL|CUDA|NVIDIA|HF_|PYTORCH|TORCH|TRITON|PYTHON|OMP_|LD_|LMCACHE|RAY_|UCX_|GLOO")

# What the text does not settle is spelt in private characters, which no later quoting or expansion touches.
_PRIVATE = {code: 0xF0000 + code for code in range(128)}
_PLAIN = {private: code for code, private in _PRIVATE.items()}
UNKNOWN = re.compile("[\U000f0000-\U000f007f]+")

_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_BRACKETS = r"\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)"
_VARIABLE = rf"\$(?:[A-Za-z_]\w*|[\d@*#?!]|{_BRACES})"
_EXPANSION = rf"{_VARIABLE}|\${_BRACKETS}|`[^`\n]*`"
_CONTINUATION = r"[\\`^][ \t]*\n(?:> (?=\s*-))?"  # also PowerShell's and cmd's
_DOUBLE_QUOTED = rf'"(?:\\[\s\S]|{_EXPANSION}|[^"\\])*+"'
_REDIRECTION = r"\d?[<>]&[\d-]|&>>?|\d?>>?|<<<|<"
_SEPARATOR = r"\|\||&&|\|&|[|;&()]"
OPERATOR = re.compile(f"{_REDIRECTION}|{_SEPARATOR}")
_TOKEN = re.compile(
    rf"""{_CONTINUATION}|\\(?=\s|$)|[^\S\n]+|`\#[^`]*`|\#.*
    |(?P<newline>\n(?:[^\S\n]*+(?:\#.*)?\n)*+[^\S\n]*)
    |(?P<array>\w+)\+?={_BRACKETS}|(?P<function>\(\))|[<>]{_BRACKETS}|\d?>\ *>{_BRACKETS}
    |(?P<redirection>{_REDIRECTION})|(?P<separator>{_SEPARATOR})
    |(?P<word>(?:(?!{_CONTINUATION})(?:'[^']*'|{_DOUBLE_QUOTED}|\\.|{_EXPANSION}|(?!\$[{{(])[^\s'"\\;&|<>()]))++)
    |(?P<stray>.)""",
    re.VERBOSE,
)
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-? *['"]?([A-Za-z_]\w*)['"]?(.*)(?:\n.*)*?(?:\n\s*\1 *$|\Z)""", re.MULTILINE)
_OPENS, _CLOSES = {"if", "for", "while", "until", "case", "{"}, {"fi", "done", "esac", "}"}
_WITH_VALUES = WITH_ONE_VALUE | WITH_MANY_VALUES
_DECLARES = {"export", "declare", "local", "readonly", "set"}


class Command(NamedTuple):
    words: list[str]
    environment: Mapping[str, str]
    image: str | None = None  # of the container that is given these words
    replaces_entry_point: bool = False
    has_unseen_variables: bool = False  # from a file or a secret that was not pasted


def unknown(name: str) -> str:
    return name.translate(_PRIVATE)


def spelt_out(text: str) -> str:
    return text.translate(_PLAIN)


def assignments(words: Iterable[str]) -> dict[str, str]:
    return {match[1]: match[2] for word in words if (match := ASSIGNMENT.fullmatch(word))}


def split_words(text: str) -> list[str]:
    """As a program does that takes a command in one string, and has no shell."""
    return _split(re.sub(r"\\(?=\s|$)", "", text))


def _split(text: str) -> list[str]:
    if len(text) > MAX_WORD_CHARS:
        raise InputError(f"A word among the vLLM flags may hold at most {MAX_WORD_CHARS:,} characters.")
    try:
        return shlex.split(text)
    except ValueError:
        raise InputError("Cannot split the pasted command into words: a quote is never closed.") from None


class Shell:
    """A variable that was never set is unknown as `$NAME`, and one that may have several values as `${NAME}`."""

    def __init__(self, environment: Mapping[str, str], *, has_unseen_variables: bool = False) -> None:
        self.variables = dict(environment)
        self.exported = set(environment)
        self._has_unseen_variables = has_unseen_variables
        self._blocks: list[str] = []
        self._may_be_skipped = False
        self._exports_all = False
        self._budget = 2 * MAX_WORD_CHARS  # of expansions, which can double a text with each line

    def interpolate(self, text: str) -> str:
        """As compose does, without regard to quotes."""
        return re.sub(rf"\$\$|{_VARIABLE}", lambda match: "$" if match[0] == "$$" else self._value(match[0]), text)

    def commands(self, script: str) -> Iterator[Command]:
        """Without their redirections. The assignments are kept in `variables`."""
        script = _HERE_DOCUMENT.sub(r"\2", re.sub(r"\$env:(\w+) *= *", r"export \1=", script))
        last_set = {match[1]: match.start() for match in re.finditer(r"\b(\w+)\+?=", script)}
        for words, separator, end in self._statements(script):
            while words and words[0] in (*_OPENS, *_CLOSES, "then", "else", "elif", "do"):
                keyword = words.pop(0)
                if keyword in _CLOSES:
                    del self._blocks[-1:]
                elif keyword in _OPENS:
                    self._blocks.append(keyword)
                if keyword == "for":
                    self.unsettle(words[:1])
            if set(self._blocks) - {"if", "case"}:  # a function or a loop may run after assignments further down
                used = re.findall(r"\$\{?(\w+)", " ".join(words))
                self.unsettle(name for name in used if last_set.get(name, 0) > end)
            is_pattern = self._blocks[-1:] == ["case"] and separator in ("|", ")")
            command = None if is_pattern else self._command(words)
            if command:
                yield command
            may_fail = self._may_be_skipped or bool(command and command.words[0] not in ("cd", "source", "."))
            self._may_be_skipped = separator == "||" or (separator == "&&" and may_fail)

    def unsettle(self, names: Iterable[str]) -> None:
        self.variables |= {name: unknown(f"${{{name}}}") for name in names}

    def _statements(self, script: str) -> Iterator[tuple[list[str], str, int]]:
        """The words as they were typed, what ended them, and where."""
        words: list[str] = []
        indent, redirection = len(script) - len(script.lstrip(" \t")), None
        for token in filter(lambda token: token.lastgroup, _TOKEN.finditer(f"{script}\n")):
            kind, text = token.lastgroup, token[0]
            if kind == "stray":
                raise InputError(f"Cannot split the vLLM flags as a shell would: a {text} is never closed.")
            if redirection:
                if kind != "word" or FLAG.match(text):
                    raise InputError(
                        f"Among the vLLM flags, {redirection} has no file after it. Fill in any <placeholder>."
                    )
                redirection = None
            elif kind == "redirection":
                redirection = None if "&" in text[1:] else text
            elif kind == "word":
                words = [] if text == "{" and words[:1] == ["function"] else words
                words.append(text)
            elif kind == "array":
                self.unsettle([token["array"]])
            elif kind == "function":
                words = []
            else:
                depth = len(text.rpartition("\n")[2])
                if kind == "separator" or not _goes_on(words, script[token.end() : token.end() + 3], depth > indent):
                    if words or kind == "separator":
                        yield words, text, token.start()
                    words, indent = [], depth if kind == "newline" else indent

    def _command(self, typed: list[str]) -> Command | None:
        declares = bool(typed) and typed[0] in _DECLARES
        if declares or all(re.match(r"\w+\+?=", word) for word in typed):
            for word in typed[declares:]:
                name, equals, value = word.partition("=")
                if equals:
                    earlier = f"${{{name[:-1]}-}}" if name.endswith("+") else ""
                    self._assign(name.rstrip("+"), "".join(self._words(earlier + value, splits=False)))
            self._exports_all |= typed[:1] == ["set"] and bool({"-a", "allexport"} & set(typed))
            if self._exports_all or typed[:1] in (["export"], ["set"]) or "-x" in typed:
                self.exported.update(word.partition("=")[0] for word in typed)
            return None
        words = [each for word in typed for each in self._words(word, splits=not ASSIGNMENT.match(word))]
        if words[:1] in (["read"], ["unset"], ["mapfile"]):
            self.unsettle(words[1:])
        if words[:1] in (["source"], ["."]) and not re.search("activate|conda|bashrc|profile", " ".join(words)):
            self._has_unseen_variables = True
        environment = {name: value for name, value in self.variables.items() if name in self.exported}
        self._spend(len(self.variables) // 16)
        return Command(words, environment, has_unseen_variables=self._has_unseen_variables) if words else None

    def _assign(self, name: str, value: str) -> None:
        if self._blocks or self._may_be_skipped:
            self.unsettle([name])
        else:  # an argument of the script, or a command's output, is best known by the variable that holds it
            self.variables[name] = UNKNOWN.sub(
                lambda part: part[0] if re.match(r"\$\{?[A-Za-z_]", spelt_out(part[0])) else unknown(f"${name}"), value
            )

    def _words(self, typed: str, *, splits: bool) -> list[str]:
        """Each value is put in its variable's place, quoted so that shlex reads it as the shell would."""

        def unquoted(match: re.Match[str]) -> str:
            if match[0][0] == '"':
                return shlex.quote(re.sub(rf"\\[\n$`\"\\]|{_EXPANSION}", quoted, match[0][1:-1]))
            if match[0][0] in "'\\":
                return match[0]
            value = self._value(match[0], quotes="\"'")
            return re.sub(r"\S+", lambda part: shlex.quote(part[0]), value) if splits else shlex.quote(value)

        def quoted(match: re.Match[str]) -> str:
            return match[0][1].strip("\n") if match[0][0] == "\\" else self._value(match[0], quotes='"')

        if not re.search(r"""['"\\$`]""", typed):
            return [typed]
        return _split(re.sub(rf"'[^']*'|{_DOUBLE_QUOTED}|\\.|{_EXPANSION}", unquoted, typed))

    def _value(self, expansion: str, quotes: str = "") -> str:
        """`quotes` are those that a default may stand in."""
        if not (match := re.fullmatch(r"\$\{?(\w+|[@*#?!])(?:(:?)([-=+?])(.*))?(?(2)\}|\}?)", expansion, re.DOTALL)):
            name = "".join(re.findall(r"[A-Za-z_][\w-]{0,60}", expansion)[:1])
            return unknown(f"${{{name}}}" if expansion.startswith("${") else f"$({name} ...)")
        name, colon, operator, other = match.groups()
        value = self.variables.get(name)
        if value is None and (operator in (None, "?") or self._has_unseen_variables):
            return unknown(f"${{{name}}}" if operator and operator != "?" else f"${name}")
        is_set = bool(value) or (value is not None and not colon)
        if operator in (("+",) if is_set else ("-", "=")) and not UNKNOWN.fullmatch(value or ""):
            in_quotes = other[:1] in tuple(quotes) or (quotes and "\\" in other)
            value = " ".join(self._words(other, splits=False)) if in_quotes else self.interpolate(other)
            if operator == "=":
                self._assign(name, value)
        self._spend(len(value or ""))
        return value or ""

    def _spend(self, chars: int) -> None:
        self._budget -= chars
        if self._budget < 0:
            raise InputError(TOO_LONG)


def _goes_on(words: list[str], next_line: str, is_indented: bool) -> bool:
    """Flags are often pasted on lines of their own, without the backslashes."""
    if not (words and next_line) or words[-1] in ("in", "then", "do", "else", "{"):
        return False
    has_flags = any(word.startswith("--") or word == "serve" for word in words[-4:])
    return bool(
        re.match("--?[A-Za-z]", next_line)
        or FLAG.match(words[0])
        or words[-1] == "serve"
        or (is_indented and has_flags)
        or _awaits_value(words[-1])
    )


def _awaits_value(word: str) -> bool:
    return word.startswith("-") and SPELLINGS.get(word.replace("_", "-"), ("",))[0] in _WITH_VALUES
