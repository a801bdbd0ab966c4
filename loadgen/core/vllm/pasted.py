"""From whatever was pasted, such as a script, a manifest or a line of the log, to vLLM's own words.

Of the pasted commands, one must start vLLM, and nothing that might hold a flag may be left over.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from os import environ
from pathlib import Path
from typing import NamedTuple

from loadgen.core.errors import InputError
from loadgen.core.files import numbered_lines, read_text
from loadgen.core.vllm.manifests import commands_of, dot_env_variables, flags_in, is_manifest, without_comments
from loadgen.core.vllm.releases.flag_table import KNOWN, SWITCHES, long_name
from loadgen.core.vllm.shell import (
    ASSIGNMENT,
    ENGINE_VARIABLE,
    FLAG,
    OPERATOR,
    UNKNOWN,
    Command,
    Shell,
    assignments,
    spelt_out,
    split_words,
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
_STARTS_VLLM = re.compile(
    r"(?<![^\s/!])vllm[\s\\]+serve\b|-m\s+vllm\.|\b(?:docker|podman|nerdctl) +(?:container +)?run "
)
_FLAG_AND_MORE = re.compile(r"[\s\\]*--?[A-Za-z][^\s=]*\s|[\s\\]+--[a-z]|--?[^\s=]+=[^\s{]*\s+--[a-z]")
_SHELL = re.compile(r"(.*/)?(ba|z|da)?sh")
_RUNS_TEXT = re.compile(r"(.*/)?(eval|ssh|su|tmux|screen|sbatch)")
_PROGRAM = re.compile(r"(.*/)?(python[\d.]*|(ba|z)?sh|docker|vllm|ray|sleep|tail|curl|echo|uv|helm|srun|.*\.(sh|py))")
_ONLY_VLLMS = re.compile(r"max-model-len|max-num-|gpu-memory-util|tensor-parallel-size|kv-cache-|prefix-caching")
_CHANGES_NO_FIGURE = re.compile(
    r"(.*-)?(host|port|address|key|token|name|dir|path|\w*file|template|parser|log-level|tokenizer)"
)
_SUGGESTS_FLAGS = re.compile(r"(?i)args|flags|opts|options|params|extra|[@*]")
_NAMES_A_MODEL = re.compile(r"(?i)\$(\w*(MODEL|CKPT|CHECKPOINT|WEIGHTS|REPO|PATH|DIR)\w*|M|LLM|1)")
_DOCKER_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|privileged|init|detach|interactive|tty|read-only|publish-all|quiet|replace|no-healthcheck"
    r"|oom-kill-disable|sig-proxy|disable-content-trust|use-api-socket)"
)
# An image's tag or a pinned package. Others' images have versions of their own, such as 26.01 or v0.3.10.
_NAMED_VERSION = re.compile(r"vllm[\w.-]{0,40}(?::(?:[\w.]{1,20}[_-]){0,3}?|==|@)v?(0\.\d\d(?:\.\d+)?)(?![\d])")
_TWO_SERVERS = "The pasted text starts more than one server. Give one command."
_INSTEAD = "Give the `vllm serve` line, or vLLM's start-up log."


class Pasted(NamedTuple):
    words: list[str]  # what follows `vllm serve`: perhaps the model, then the flags
    environment: dict[str, str]
    version: str | None = None  # of vLLM, where a log or an image's tag names it
    is_whole: bool = True  # a command, and not just some flags
    log: StartUpLog | None = None


def read_pasted(given: str | Iterable[object]) -> Pasted:
    """A string is read as a shell would. In a list, each item is one word, unless it plainly holds several."""
    texts, variables = _with_files_read([given] if isinstance(given, str) else list(map(str, given)))
    try:
        server = _server_in("".join(texts), variables) if isinstance(given, str) else _server_among(texts, variables)
    except RecursionError:
        raise InputError("The vLLM flags are nested too deeply. Give them as `vllm serve` takes them.") from None
    _refuse_unknown_words(server.words)
    if not server.words:  # only variables, as in a .env without the file that uses it
        is_file = bool(variables) or any("\n" in text.strip() for text in texts)
        _refuse_unused_variables(server._replace(environment=variables | server.environment), by_name=is_file)
    logs = "\n".join(
        text for text in map(without_comments, texts) if "non-default args" in text or tells_more_than_flags(text)
    )
    log = read_start_up_log(logs) if logs else None
    environment = {name: spelt_out(value) for name, value in server.environment.items()}
    handed_on = {name: value for name, value in environment.items() if value != f"${name}" or name.startswith("VLLM")}
    return Pasted(list(map(spelt_out, server.words)), handed_on, (log and log.version) or server.version, log=log)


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


def _server_among(items: list[str], variables: dict[str, str]) -> Pasted:
    """The items are joined into one line, in which a pasted text stands as the command that it holds."""
    line: list[str] = []
    version, previous = None, ""
    for item in items:
        is_value = _takes_value(previous)
        if _holds_several(item, is_value) and not re.fullmatch("-[a-z]*c|-e|--env", previous):
            part = _server_in(item, variables)
            variables, version = variables | part.environment, part.version or version
            if part.is_whole:  # the other variables before it were only there to be filled in
                line = [word for word in line if ENGINE_VARIABLE.match(word) or not ASSIGNMENT.match(word)]
            words = [*map("=".join, part.environment.items()), *["vllm", "serve"] * part.is_whole, *part.words]
            line += map(_quoted, words)
        elif is_value or item.strip() not in ("", "\\"):
            line.append(item if OPERATOR.fullmatch(item) and item not in "()" else _quoted(item))
            variables = variables | assignments([item])
        previous = item
    server = _the_server(_commands_in(" ".join(line), {}))
    return server._replace(version=version or server.version)


def _quoted(word: str) -> str:
    return f"{match[1]}={shlex.quote(match[2])}" if (match := ASSIGNMENT.fullmatch(word)) else shlex.quote(word)


def _server_in(text: str, variables: Mapping[str, str]) -> Pasted:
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
                f"The pasted settings hold no command, as Helm values do not without their chart. {_INSTEAD}"
            )
        return _the_server(commands)
    first, _, rest = text.lstrip().partition("\n")
    if _STARTS_VLLM.search(first) and not _STARTS_VLLM.search(rest):
        text = re.sub(r"\A\s*[$#%>] ", "", text)  # a prompt
    return _the_server(_commands_in(text, variables))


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
    if _FLAG_AND_MORE.match(word) or (_STARTS_VLLM.search(outside_braces) and not word.startswith("--wrap")):
        return True
    holds_flag = bool(re.search(r"\s-", outside_braces) and flags_in(outside_braces))
    is_assignment = re.fullmatch(r"\w+=(?!.*\s[A-Z]\w*=)[^'\"\n]*", word)
    is_text = "\n" in word or word.startswith(("$", "\ufeff")) or re.match(r"[A-Z]\w*=\S*\s+[A-Z]\w*=", word)
    is_json = word.startswith("{") and not re.search('"(kind|services|command|args)"', word)
    return not (is_value or is_assignment) and bool(
        holds_flag or is_start_up_log(word) or (not is_json and (is_text or is_manifest(word)))
    )


def named_version(command: str) -> str | None:
    return match[1] if (match := _NAMED_VERSION.search(command)) else None


def _the_server(commands: list[Command]) -> Pasted:
    servers = list(_servers(commands))
    if any(server != servers[0] for server in servers):
        raise InputError(_TWO_SERVERS)
    server = servers[0] if servers else _only_flags(commands)
    server = server._replace(words=list(_unpacked(server.words)))
    if servers or commands[0].image is not None:
        _refuse_unused_variables(server, by_name=False)
    return server


def _refuse_unused_variables(server: Pasted, *, by_name: bool) -> None:
    """Scripts and others' images turn variables into flags, such as VLLM_ARGS or, `by_name`, MAX_MODEL_LEN."""
    given = flags_in(" ".join(server.words))
    for name, value in server.environment.items():
        named = re.sub(r"^(sm-)?vllm-|^option-", "", name.lower().replace("_", "-"))
        held = [named] if by_name and named in KNOWN and _ONLY_VLLMS.search(named) else flags_in(value)
        for flag in (flag for flag in held if flag not in given):
            raise InputError(f"{name} holds --{flag}, which no pasted command uses. {_INSTEAD}")


def _servers(commands: list[Command]) -> Iterator[Pasted]:
    version = None
    for place, outer in enumerate(commands):
        command = _inside_container(outer)
        named = named_version(" ".join([command.image or "", *command.words]))
        version = named or (version if command.image is None else None)  # as after `pip install vllm==0.36`
        if place and command.image is None and FLAG.match(command.words[0]):
            raise _parted(command.words[0])
        for server in _started_by(command):
            if command.image is None and commands[place + 1 :]:
                _refuse_lost_line(commands[place + 1].words)
            yield server._replace(version=server.version or version)


def _started_by(command: Command) -> Iterator[Pasted]:
    words, environment = command.words, dict(command.environment)
    if words[:1] in (["echo"], ["printf"], ["pkill"], ["pgrep"], ["grep"]):
        return
    start = _after_vllm(words)
    if (place := _script_among(words[: start or None])) is not None:
        shell = Shell(environment | assignments(words[:place]), has_unseen_variables=command.has_unseen_variables)
        for flag in flags_in(" ".join(words[place + 1 :])):
            raise InputError(f"--{flag} stands after the script of `sh -c`, and would not reach vLLM. Move it inside.")
        yield from _servers(list(shell.commands(words[place].removeprefix("--wrap="))))
    elif start:
        for flag in (word.partition("=")[0] for word in words[:start] if word.startswith("--")):
            if flag.removeprefix("--").replace("_", "-") in KNOWN or flag == words[0]:
                raise InputError(f"{flag} stands before the pasted command. Put it after the command.")
        if _after_vllm(words[start:]):
            raise InputError(_TWO_SERVERS)
        yield Pasted(words[start:], environment | assignments(words[:start]))
    elif command.image is not None and _has_only_arguments(command):
        is_vllms = re.search(r"vllm(?![\w/-]*(router|exporter|proxy))", command.image)
        if (is_vllms and words) or _ONLY_VLLMS.search(" ".join(words).replace("_", "-")):
            yield _image_server(command)


def _script_among(words: list[str]) -> int | None:
    """The place of the word that `sh -c`, `ssh` or the like runs."""
    has_shell = has_runner = False
    for place, word in enumerate(words):
        follows_c = has_shell and re.fullmatch(r"-[a-z]*c|--", words[place - 1]) and not word.startswith("-")
        if follows_c or (has_runner and _STARTS_VLLM.search(word.removeprefix("--wrap="))):
            return place
        has_shell = bool(_SHELL.fullmatch(word)) or (has_shell and not _PROGRAM.fullmatch(word))
        has_runner |= bool(_RUNS_TEXT.fullmatch(word))
    return None


def _has_only_arguments(command: Command) -> bool:
    first = "".join(command.words[:1])
    return first.startswith("-") or not (command.replaces_entry_point or _PROGRAM.fullmatch(first))


def _image_server(command: Command) -> Pasted:
    words, image = command.words, command.image or ""
    server = Pasted(words[words[:1] == ["serve"] :], dict(command.environment), named_version(image), bool(image))
    _refuse_unused_variables(server, by_name="vllm/vllm-openai" not in image)
    return server


def _only_flags(commands: list[Command]) -> Pasted:
    """No command names vLLM, so the first must be its arguments."""
    command, *others = map(_inside_container, commands)
    for flag in (flag for other in others for flag in flags_in(" ".join(other.words))):
        if command.image is None and any(map(FLAG.match, command.words)):
            raise _parted(f"--{flag}")
        raise InputError(f"The pasted text does not start vLLM, though it has --{flag}. {_INSTEAD}")
    start = next((place for place, word in enumerate(command.words) if not ASSIGNMENT.match(word)), len(command.words))
    words = command.words[start:]
    if not _has_only_arguments(command._replace(words=words)):
        program = spelt_out(Path(words[0]).name) if _PROGRAM.fullmatch(words[0]) else "entry point"
        raise InputError(f"The pasted {program} command does not start vLLM itself. {_INSTEAD}")
    if others and not (command.image is None and flags_in(" ".join(words))):
        last = [word for word in others[-1].words if word not in ("exec", "eval", "nohup")]
        _refuse_unknown_words(["", *last[:1]])
        raise InputError(f"The pasted text does not start vLLM. {_INSTEAD}")
    if command.image is not None:
        if not words and len(commands[0].words) < 2:
            raise InputError(f"The pasted container has no command, so its flags are those of its image. {_INSTEAD}")
        return _image_server(command)
    environment = {**command.environment, **assignments(command.words[:start])}
    return Pasted(words[words[:1] == ["serve"] :], environment, is_whole=False)


def _refuse_lost_line(words: list[str]) -> None:
    """The line after the server's command, where the one before it lacks its backslash."""
    if UNKNOWN.fullmatch(words[0]) and _SUGGESTS_FLAGS.search(spelt_out(words[0])):
        _refuse_unknown_words(["", words[0]])
    for flag in () if _PROGRAM.fullmatch(words[0]) else filter(_ONLY_VLLMS.search, flags_in(" ".join(words))):
        raise _parted(f"--{flag}")


def _parted(flag: str) -> InputError:
    name = re.split(r"[^\w.-]", flag)[0]
    return InputError(f"A line break, `;`, `&` or `|` parts {name} from the other vLLM flags. Take it out.")


def _unpacked(words: list[str]) -> Iterator[str]:
    """A manifest's item may hold a flag together with its value."""
    for previous, word in zip(["", *words], words, strict=False):
        if _FLAG_AND_MORE.match(word):
            yield from split_words(word)
        elif word.strip() or _takes_value(previous):
            yield word


def _takes_value(word: str) -> bool:
    return bool(FLAG.fullmatch(word)) and "=" not in word and long_name(word)[0] not in SWITCHES


def _refuse_unknown_words(words: list[str]) -> None:
    """Only the model may be left open, or a value that changes no figure or that a later flag replaces."""
    last = {long_name(word.partition("=")[0])[0]: place for place, word in enumerate(words) if FLAG.match(word)}
    for place, word in enumerate(words):
        if re.match("-?[\u2010-\u2015\u2212]", word):
            name = re.split(r"[=\s]", word)[0]
            raise InputError(f"{name} starts with a typographic dash. Type two plain dashes in its place.")
        if not (names := [spelt_out(part) for part in UNKNOWN.findall(word)]):
            continue
        before = word.partition("=")[0] if FLAG.match(word) else words[place - 1] if place else "--model"
        flag = long_name(before)[0] if _takes_value(before) and not UNKNOWN.search(before) else ""
        is_placeholder = _NAMES_A_MODEL.fullmatch(spelt_out(word)) or not UNKNOWN.search(word.rpartition("/")[2])
        is_idle = last.get(flag, 0) > place or _CHANGES_NO_FIGURE.fullmatch(flag)
        if (is_idle or (flag == "model" and is_placeholder)) and not any(map(_SUGGESTS_FLAGS.search, names)):
            continue
        where = f"in the value of --{flag}" if flag and place else "among the flags"
        raise InputError(
            f"{names[0]} stands {where}, and the pasted text does not settle its value. Write the value in its place."
        )


def _after_vllm(words: list[str]) -> int:
    """Where the words after `vllm serve` or `python -m vllm.entrypoints...` begin, or 0."""
    for index, word in enumerate(words):
        serves = words[index + 1 : index + 2] == ["serve"]
        if word.startswith("vllm.entrypoints.") or (serves and re.search(r"(^|[/\\!])vllm(\.exe)?$", word)):
            return index + 1 + serves
    return 0


def _after_docker(words: list[str]) -> int:
    for index, word in enumerate(words):
        after = words[index + 1 : index + 3]
        if re.search(r"(^|[/!])(docker|podman|nerdctl)$", word) and "run" in after and "compose" not in after:
            return words.index("run", index) + 1
    return 0


def _inside_container(command: Command) -> Command:
    """What follows the image in a `docker run`, with only the variables that the container is handed."""
    words = command.words
    if sif := next((place for place, word in enumerate(words) if word.endswith(".sif") and "run" in words[:place]), 0):
        return Command(words[sif + 1 :], {**command.environment, **assignments(words[:sif])}, words[sif])  # Apptainer
    if not (start := _after_docker(words)) or words[0] == "echo":
        return command
    variables: list[str] = []
    entry_point: list[str] = []
    remaining = iter(words[start:])
    for word in remaining:
        if UNKNOWN.fullmatch(word) and not re.search("(?i)ima?g|container", spelt_out(word)):
            _refuse_unknown_words(["", word])
        if not word.startswith("-"):
            known = {**environ, **command.environment, **assignments(words[:start])}
            handed = [f"{each}={known[each]}" if each in known else each for each in variables]
            return Command([*entry_point, *remaining], assignments(handed), word, bool(entry_point))
        option, equals, value = re.sub(r"^(-[a-z])(?<![ditq])=?(?=.)", r"\1=", word).partition("=")
        if not equals and not _DOCKER_SWITCH.fullmatch(option):
            value = next(remaining, "")
            if FLAG.match(value):
                raise InputError(f"Cannot tell the image in the `docker run` line, since {option} has no value.")
        if option in ("-e", "--env"):
            variables.append(value)
        elif option == "--env-file":
            variables += _env_file(Path(spelt_out(value)))
        elif option == "--entrypoint":
            entry_point = value.split()
    raise InputError("The `docker run` line names no image. Paste the whole line, or only the flags after the image.")


def _env_file(path: Path) -> list[str]:
    if not path.is_file():
        raise InputError(
            f"The `docker run` line reads variables from {path}, which is not here. "
            "Leave out --env-file, and give its VLLM_ variables with -e."
        )
    return [line.strip() for _, line in numbered_lines(path)]
