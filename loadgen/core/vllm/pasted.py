"""From whatever was pasted, such as a script, a manifest or a line of the log, to vLLM's own words."""

import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from loadgen.core.errors import InputError
from loadgen.core.files import read_text
from loadgen.core.vllm.manifests import commands_of, dot_env_variables, flags_in, is_manifest, without_comments
from loadgen.core.vllm.server_command import (
    FLAG_AND_MORE,
    INSTEAD,
    STARTS_VLLM,
    ServerCommand,
    named_version,
    refuse_unknown_words,
    refuse_unused_variables,
    takes_value,
    the_server,
)
from loadgen.core.vllm.shell import (
    ASSIGNMENT,
    ENGINE_VARIABLE,
    OPERATOR,
    Command,
    Shell,
    assignments,
    spelt_out,
)
from loadgen.core.vllm.start_up_log import (
    StartUpLog,
    is_start_up_log,
    read_start_up_log,
    tells_more_than_flags,
    words_beside,
)

MAX_CHARS = 2**20

_FILE = re.compile(
    r"(?i)(.*\.(log|out|txt|ya?ml|env|sh|bash|sbatch|slurm|service|ps1|bat)|(.*/)?(docker|container)file[\w.-]*)"
)


class Pasted(NamedTuple):
    words: list[str]  # what follows `vllm serve`: perhaps the model, then the flags
    environment: dict[str, str]
    version: str | None = None  # of vLLM, where a log or an image's tag names it
    log: StartUpLog | None = None


def read_pasted(given: str | Iterable[object]) -> Pasted:
    """A string is read as a shell would. In a list, each item is one word, unless it plainly holds several."""
    texts, variables = _with_files_read([given] if isinstance(given, str) else list(map(str, given)))
    try:
        server = (
            _server_in("".join(texts), variables) if isinstance(given, str) else _server_among(texts, dict(variables))
        )
    except RecursionError:
        raise InputError("The vLLM flags are nested too deeply. Give them as `vllm serve` takes them.") from None
    refuse_unknown_words(server.words)
    if not server.words:  # only variables, as in a .env without the file that uses it
        is_file = bool(variables) or any("\n" in text.strip() for text in texts)
        refuse_unused_variables(server._replace(environment=variables | server.environment), by_name=is_file)
    logs = "\n".join(
        text for text in map(without_comments, texts) if "non-default args" in text or tells_more_than_flags(text)
    )
    log = read_start_up_log(logs) if logs else None
    environment = {name: spelt_out(value) for name, value in server.environment.items()}
    handed_on = {name: value for name, value in environment.items() if value != f"${name}" or name.startswith("VLLM")}
    return Pasted(list(map(spelt_out, server.words)), handed_on, (log and log.version) or server.version, log)


def _with_files_read(texts: list[str]) -> tuple[list[str], dict[str, str]]:
    """Files may be named before the flags. A .env, also one beside a compose file, gives variables to fill in."""
    read, variables = [], dict[str, str]()
    for place, name in enumerate(texts):
        path = Path(name)
        if ASSIGNMENT.match(name):
            read.append(name)
        elif len(name) > 255 or not _FILE.fullmatch(name) or (re.search(r"[\s:]|^-", name) and not path.is_file()):
            return [*read, *texts[place:]], variables
        elif name.endswith(".env"):
            variables |= dot_env_variables(read_text(path))
        else:
            if "compose" in path.name and (beside := path.with_name(".env")).is_file():
                variables = dot_env_variables(read_text(beside)) | variables
            read.append(read_text(path) + "\n")
    return read, variables


def _server_among(items: list[str], variables: dict[str, str]) -> ServerCommand:
    """The items are joined into one line, in which a pasted text stands as the command that it holds."""
    line: list[str] = []
    version, previous = None, ""
    for item in items:
        is_value = takes_value(previous)
        if _holds_several(item, is_value) and not re.fullmatch("-[a-z]*c|-e|--env", previous):
            part = _server_in(item, variables)
            variables, version = variables | part.environment, part.version or version
            if part.is_whole:  # the other variables before it were only there to be filled in
                line = [word for word in line if ENGINE_VARIABLE.match(word) or not ASSIGNMENT.match(word)]
            words = [*map("=".join, part.environment.items()), *["vllm", "serve"] * part.is_whole, *part.words]
            line += map(_quoted, words)
        elif is_value or item.strip() not in ("", "\\"):
            line.append(item if OPERATOR.fullmatch(item) and item not in "()" else _quoted(item))
            variables |= assignments([item])
        previous = item
    server = the_server(_commands_in(" ".join(line), {}))
    return server._replace(version=version or server.version)


def _quoted(word: str) -> str:
    return f"{match[1]}={shlex.quote(match[2])}" if (match := ASSIGNMENT.fullmatch(word)) else shlex.quote(word)


def _server_in(text: str, variables: Mapping[str, str]) -> ServerCommand:
    if len(text) > MAX_CHARS:
        raise InputError(
            f"The vLLM flags may hold at most {MAX_CHARS:,} characters. Of a log, paste only the start-up."
        )
    text = re.sub(r"\ufeff|^```\w*$", "", re.sub(r"\r\n?", "\n", text), flags=re.MULTILINE)
    if is_start_up_log(without_comments(text)):
        words, rest = words_beside(text)
        typed = _server_in(rest if rest.strip() != text.strip() else "", variables)
        return typed._replace(words=[*words, *typed.words], version=named_version(text), is_whole=False)
    if is_manifest(text):
        if not (commands := commands_of(text, variables)):
            raise InputError(
                f"The pasted settings hold no command, as Helm values do not without their chart. {INSTEAD}"
            )
        return the_server(commands)
    first, _, rest = text.lstrip().partition("\n")
    if STARTS_VLLM.search(first) and not STARTS_VLLM.search(rest):
        text = re.sub(r"\A\s*[$#%>] ", "", text)  # a prompt
    return the_server(_commands_in(text, variables))


def _commands_in(script: str, variables: Mapping[str, str]) -> list[Command]:
    """Outside a script file, the engine's variables on lines of their own are meant for the server, exported or not."""
    shell = Shell(variables)
    shell.exported.update(
        () if script.startswith("#!") else filter(ENGINE_VARIABLE.match, re.findall(r"\b(\w+)=", script))
    )
    return list(shell.commands(script)) or [Command([], shell.variables)]


def _holds_several(word: str, is_value: bool) -> bool:
    """A value may hold spaces, brackets and dashes too: JSON, a chat template, a folder's name."""
    outside_braces = re.sub(r"(?<!\$)\{[^{}]*\}", "", word)
    if FLAG_AND_MORE.match(word) or (STARTS_VLLM.search(outside_braces) and not word.startswith("--wrap")):
        return True
    holds_flag = bool(re.search(r"\s-", outside_braces) and flags_in(outside_braces))
    is_assignment = re.fullmatch(r"\w+=(?!.*\s[A-Z]\w*=)[^'\"\n]*", word)
    is_text = "\n" in word or word.startswith(("$", "\ufeff")) or re.match(r"[A-Z]\w*=\S*\s+[A-Z]\w*=", word)
    is_json = word.startswith("{") and not re.search('"(kind|services|command|args)"', word)
    return not (is_value or is_assignment) and bool(
        holds_flag or is_start_up_log(word) or (not is_json and (is_text or is_manifest(word)))
    )
