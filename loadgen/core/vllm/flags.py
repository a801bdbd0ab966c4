"""A `vllm serve` command line, brought to one spelling, and what a release of vLLM would not take of it."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from os.path import isdir
from typing import Any, Self

from loadgen.core.errors import InputError
from loadgen.core.secrets import MASK, mask_arguments, mask_text
from loadgen.core.vllm.manifests import flags_in
from loadgen.core.vllm.pasted import read_pasted
from loadgen.core.vllm.releases.flag_table import (
    KNOWN,
    SPELLINGS,
    SWITCHES,
    WITH_MANY_VALUES,
    WITH_ONE_VALUE,
    long_name,
)
from loadgen.core.vllm.releases.release import RELEASES, Release
from loadgen.core.vllm.releases.versions import is_version, release_name
from loadgen.core.vllm.shell import ASSIGNMENT, ENGINE_VARIABLE, FLAG
from loadgen.core.vllm.start_up_log import StartUpLog

Value = bool | tuple[str, ...]  # a switch's position, or a flag's values as they were typed

_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])")
_GIB = re.compile(r"(\d{1,6}(?:\.\d+)?) ?GiB", re.IGNORECASE)  # as vLLM logs the cache's size, but does not take it
_PERHAPS_SECRET = re.compile(  # by a word of the variable's name, or by how its value begins
    r"^(\w*_)?(KEYS?|PAT|PASS|PASSPHRASE|PWD|AUTH|CREDS?|HEADERS|COOKIE|DSN)(_\w*)?=|=(hf_|sk-|gh[ps]_|\*\*\*)", re.I
)
_SHORTEST_KEY = 12
_VARIABLE = re.compile(  # as a shell, compose and Kubernetes set one, and not as in "on an H100: ..."
    r"""((?<![\w$.-])(?!(?<=\w )\w+:)([A-Z][A-Z_\d]+)["']?(?:=|: +|[,\s]+"?value"?: +)["']?)"""
    r"""([^\s"',$*\]}-][^\s"',\]}]*)"""
)
_SECRETS_DATA = re.compile(r'^( *)("?(?:stringData|data)"?:).*(?:\n\1 +\S.*)*', re.MULTILINE)
_REPEATABLE = "middleware"  # the one flag that adds up instead of being replaced

_JSON_FLAGS = ("speculative-config", "attention-config")
_SPLIT_GRAPH_KEY = re.compile(r"(max_)?(prefill|decode)_cudagraph_capture_")
_SAME_AS_KEY = {"spec-method": "speculative-config.method"}  # some parsers leave its choices to the config


@dataclass(frozen=True)
class Flags:
    """Flags by their long names, without the dashes in front."""

    values: Mapping[str, Value] = field(default_factory=dict)
    model: str | None = None  # as a pasted command names it
    environment: Mapping[str, str] = field(default_factory=dict)  # its NAME=value prefixes, and docker's -e
    secret_environment: Mapping[str, str] = field(default_factory=dict, repr=False)  # only for a server's process
    version: str | None = field(default=None, compare=False)  # of vLLM, as a pasted log or image names it
    log: StartUpLog | None = field(default=None, compare=False)
    typed_off: Mapping[str, str] = field(default_factory=dict, compare=False)  # --disable-x, for --no-enable-x

    @classmethod
    def parse(cls, arguments: str | Sequence[str]) -> Self:
        return cls().override(arguments)

    def override(self, arguments: str | Sequence[str]) -> Self:
        """These flags, then `arguments`, of which the later win.

        A dotted key such as `--speculative-config.method` changes one key of the JSON that these flags hold.
        Within one command line vLLM drops that line's JSON for the dotted keys, and so does this.
        """
        words, variables, version, _, log = read_pasted(arguments)
        model = words.pop(0) if words and not FLAG.match(words[0]) else None
        values, typed_off = dict(self.values), dict(self.typed_off)
        dotted: dict[str, dict[str, Any]] = {}
        for spelling, given in _flags_with_values(words):
            head, *keys = spelling.split(".")
            name, switched_on = long_name(head)
            if keys:
                if name not in dotted:
                    dotted[name] = self.json(name) or {}
                _set_key(dotted[name], keys, _one_value(spelling, given))
            elif name == "model":
                model = _one_value(spelling, given)
            elif name == _REPEATABLE and isinstance(earlier := values.get(name), tuple):
                values[name] = (*earlier, _one_value(spelling, given))
            else:
                values[name] = _checked_value(name, given, switched_on)
                if head in SPELLINGS and not switched_on:
                    typed_off[name] = head
        values |= {name: (json.dumps(content, separators=(",", ":")),) for name, content in dotted.items()}
        keys = [key for name in ("api-key", "hf-token") if isinstance(held := values.get(name), tuple) for key in held]
        secret = {name: value for name, value in variables.items() if value in keys or _is_secret(name, value)}
        public = {name: value for name, value in variables.items() if name not in secret}
        return type(self)(
            values,
            _checked_model(model) if model else self.model,
            {**self.environment, **public},
            {**self.secret_environment, **secret},
            version or self.version,
            log or self.log,
            typed_off,
        )

    def without(self, *names: str) -> Self:
        """Each name is a flag's, a variable's, or a dotted key such as speculative-config.method."""
        values = {name: value for name, value in self.values.items() if name not in names}
        for flag in {name.partition(".")[0] for name in names if "." in name} & values.keys():
            kept = {key: value for key, value in (self.json(flag) or {}).items() if f"{flag}.{key}" not in names}
            values[flag] = (json.dumps(kept, separators=(",", ":")),)
        environment = {name: value for name, value in self.environment.items() if name not in names}
        return replace(self, values=values, environment=environment)

    def arguments(self, *, as_typed: bool = False) -> list[str]:
        """What to put after `vllm serve MODEL`. Every known release takes `--no-`, and an older one may not."""
        words = []
        for name, value in self.values.items():
            if isinstance(value, bool):
                words.append(f"--{name}" if value else (as_typed and self.typed_off.get(name)) or f"--no-{name}")
            elif name == _REPEATABLE:
                words += [word for item in value for word in (f"--{name}", item)]
            elif len(value) == 1 and re.match("--?[A-Za-z]", value[0]):
                words.append(f"--{name}={value[0]}")
            else:
                words += [f"--{name}", *value]
        return words

    def with_environment(self) -> list[str]:
        """The variables that are no secret, then the arguments: what to store, since `parse` reads it back."""
        return [*(f"{name}={value}" for name, value in self.environment.items()), *self.arguments()]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def text(self, name: str) -> str | None:
        """A flag's one value. vLLM reads `None` and the empty string as no value."""
        value = self.values.get(name)
        return value[0] if isinstance(value, tuple) and value and value[0] not in ("None", "") else None

    def json(self, name: str) -> dict[str, Any] | None:
        if (text := self.text(name)) is None:
            return None
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"--{name} is not valid JSON ({error}). Put the JSON in single quotes.") from None
        if not isinstance(content, dict):
            raise InputError(f"--{name} takes a JSON object, in braces.")
        return content

    def misspelt(self, version: str | None) -> list[str]:
        """A sentence for each flag that no release has, and that is a slip of the fingers from one of this release's.

        Of a release without a table, or a build between two releases, nothing can be said.
        """
        if not is_version(version) or "dev" in version or not (release := RELEASES.get(release_name(version))):
            return []
        spellings = [spelling for spelling, _ in release.table.spellings()]
        return [
            f"{release} has no flag --{name}, and would not start. Did you mean {near}?"
            for name in self.values
            if name not in KNOWN
            for near in get_close_matches(f"--{name}", spellings, n=1, cutoff=0.86)
        ]


def expand_size(text: str) -> str:
    """Write out vLLM's sizes: 16k is 16000 and 16K is 16384. Other text comes back as it is."""
    if not (match := _SIZE.fullmatch(text.strip())):
        return text
    decimal, small, whole, capital = match.groups()
    if small:
        return str(int(float(decimal) * 1000 ** ("kmgt".index(small) + 1)))
    return str(int(whole) * 1024 ** ("KMGT".index(capital) + 1))


def mask_pasted(text: str) -> str:
    """Also what nothing but its place marks as a key: a long variable, and the data of a Kubernetes Secret."""

    def masked(variable: re.Match[str]) -> str:
        lead, name, value = variable.groups()
        is_model = re.fullmatch("MODEL(_NAME|_ID|_PATH)?", name)
        return lead + MASK if _is_secret(name, value) and not is_model else variable[0]

    if re.search(r'kind"?: *"?Secret', text):
        text = _SECRETS_DATA.sub(rf"\1\2 '{MASK}'", text)
    return _VARIABLE.sub(masked, mask_text(text))


def _is_secret(name: str, value: str) -> bool:
    """A manifest brings other programs' variables too, of which any long one may be a key."""
    assignment, may_be_key = f"{name}={value}", len(value) >= _SHORTEST_KEY and not ENGINE_VARIABLE.match(name)
    return may_be_key or mask_arguments([assignment]) != [assignment] or bool(_PERHAPS_SECRET.search(assignment))


def _checked_model(name: str) -> str:
    """Messages show the model, so other text must not be taken for one."""
    is_name = re.fullmatch(r"[^\s=\"']{1,1000}|[/.~][^\n\"]{1,1000}", name) and not re.search("[^/]{256}", name)
    if not (is_name or isdir(name)) or mask_text(name) != name:  # noqa: PTH112 (Path raises on a long text)
        raise InputError(
            "What stands in the model's place is neither a model's name nor a form that loadgen reads. "
            "Give the `vllm serve` line, or vLLM's start-up log."
        )
    return name


def _flags_with_values(words: list[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
    starts = [index for index, word in enumerate(words) if FLAG.match(word)]
    if words and starts[:1] != [0]:
        stray = f"{match[1]}=***" if (match := ASSIGNMENT.match(words[0])) else "the word after the model"
        raise InputError(f"Among the vLLM flags, {stray} belongs to no flag. Flags start with two plain dashes.")
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        spelling, equals, attached = re.sub(r"^-O(?=\d)", "-O=", words[start]).partition("=")
        if (name := re.split(r"[^\w.+-]", spelling)[0]) != spelling and "." not in name:
            raise InputError(f"{name} is followed by a stray character. Put a space or = between a flag and its value.")
        yield spelling, (*([attached] if equals else []), *words[start + 1 : end])


def _checked_value(name: str, given: tuple[str, ...], switched_on: bool) -> Value:
    if name in SWITCHES:
        if given:
            raise InputError(f"--{name} is a switch and takes no value. Write it alone, or --no-{name} to turn it off.")
        return switched_on
    if name == "kv-cache-memory-bytes" and (logged := _GIB.fullmatch(" ".join(given))):
        return (str(round(float(logged[1]) * 2**30)),)
    for variable in (word.partition("=")[0] for word in given if re.match(r"VLLM_\w+=", word)):
        raise InputError(f"{variable} stands after --{name}. Put variables before the flags, as in a shell.")
    if name in WITH_MANY_VALUES and not given:
        raise InputError(f"--{name} needs at least one value.")
    if name in WITH_ONE_VALUE and (given or name != "hf-token"):
        return (_one_value(f"--{name}", given),)
    for place, word in enumerate(given):
        _one_value(f"--{name}", (word,))
        if place and name != "api-key" and (template := re.match(r"#|%\w+%?|\{\{|\$\(", word)):
            raise InputError(f"{template[0]} stands after --{name}, and may hide other flags. Write out what it means.")
    return given


def _one_value(spelling: str, given: tuple[str, ...]) -> str:
    if len(given) != 1:
        advice = " Put a value that holds spaces in quotes." if given else ""
        raise InputError(f"{spelling} takes one value, and has {len(given) or 'none'}.{advice}")
    if "{" not in given[0] and (inner := flags_in(given[0][1:])):
        raise InputError(f"The value of {spelling} holds --{inner[0]}. Put all the flags in the quotes, or none.")
    if ("\n" in given[0].strip() and "{" not in given[0]) or (spelling == "--config" and "\n" in given[0]):
        raise InputError(f"The value of {spelling} holds several lines. Paste a file's text alone, after no flag.")
    return given[0]


def _set_key(content: dict[str, Any], keys: list[str], text: str) -> None:
    *parents, key = keys
    for parent in parents:
        if not isinstance(content.get(parent), dict):
            content[parent] = {}
        content = content[parent]
    if key.endswith("+"):
        earlier = content.get(key[:-1])
        content[key[:-1]] = [*(earlier if isinstance(earlier, list) else []), *text.split(",")]
        return
    try:
        content[key] = json.loads(expand_size(text))
    except (ValueError, RecursionError):
        content[key] = text


def foreign_flags(flags: Flags, release: Release, way: str = "give --vllm-version") -> Iterator[tuple[str, str]]:
    """Each such flag, dotted key or variable, with a sentence. One that no release takes is not among them.

    `way` is how the reader chooses another release.
    """
    for name, subject, is_taken in _settings(flags):
        if not is_taken(release) and any(map(is_taken, RELEASES.values())):
            yield name, _sentence(subject, is_taken, release, way)


def _choices_of(name: str, release: Release) -> tuple[str, ...]:
    """Of a flag or a dotted key. There are none where the release takes any value."""
    flag = release.table.flags.get(name)
    return (flag.choices if flag else ()) or release.table.keys.get(_SAME_AS_KEY.get(name, name), ())


def _settings(flags: Flags) -> Iterator[tuple[str, str, Callable[[Release], bool]]]:
    for name in flags.values:
        yield _setting(name, f"--{name}", flags.text(name))
    for flag in _JSON_FLAGS:
        for key, value in _content(flags, flag).items():
            yield _setting(f"{flag}.{key.replace('-', '_')}", f"{key} in --{flag}", value)
    for key in filter(_SPLIT_GRAPH_KEY.match, _content(flags, "compilation-config")):
        yield f"compilation-config.{key}", f"{key} in --compilation-config", lambda each: each.sizing.split_graph_sizes
    for name, value in flags.environment.items():
        if name == "VLLM_USE_V2_MODEL_RUNNER" and value != "1":
            yield name, f"{name}={value}", lambda release: release.sizing.model_runner_v1
        elif name == "VLLM_MARLIN_INPUT_DTYPE":
            yield name, name, lambda release: release.sizing.marlin_input_dtype


def _content(flags: Flags, name: str) -> dict[str, object]:
    try:
        return flags.json(name) or {}
    except InputError:  # whoever reads the JSON says so
        return {}


def _setting(name: str, subject: str, value: object) -> tuple[str, str, Callable[[Release], bool]]:
    """A value counts only if some release lists it and lacks it elsewhere, since plugins can add others."""
    lists = [_choices_of(name, release) for release in RELEASES.values() if release.takes(name)]
    if not any(value in choices for choices in lists) or all(value in choices or not choices for choices in lists):
        return name, subject, lambda release: release.takes(name)
    subject = f"{subject} {value}" if subject.startswith("--") else subject.replace(" in ", f" {value} in ", 1)
    return name, subject, lambda release: release.takes(name) and value in (_choices_of(name, release) or [value])


def _sentence(subject: str, is_taken: Callable[[Release], bool], release: Release, way: str) -> str:
    releases = list(RELEASES.values())
    earlier, later = releases[: releases.index(release)], releases[releases.index(release) :]
    if first := next(filter(is_taken, later), None):
        history, cure = f"came in {first.version}", first
    else:
        cure, *_ = having = [*filter(is_taken, earlier)]
        history = f"went in {releases[releases.index(having[-1]) + 1].version}"
    return f"{release} does not take {subject}, which {history}. Leave it out, or {way} {cure.version}."
