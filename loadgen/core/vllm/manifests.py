"""The commands that a compose file, a Kubernetes manifest, a systemd unit or a Dockerfile runs."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from loadgen.core.errors import InputError
from loadgen.core.vllm.releases.flag_table import KNOWN, long_name
from loadgen.core.vllm.shell import MAX_WORD_CHARS, TOO_LONG, Command, Shell, assignments, split_words, unknown

_YAML = re.compile(r"""\s*(?:---\s|\[(?!.*\] *(?:[$#]|&&|\|\|))|\{\s*["{]|- |["']?[\w./-]++["']?:(?:\s|$))""")
_UNIT = re.compile(r"^[ \t]*ExecStart *=", re.MULTILINE)
_DOCKERFILE = re.compile(r"^[ \t]*(?:ENTRYPOINT|CMD)[ \t\[]", re.MULTILINE)
_RUNS = ("entrypoint", "command", "args")
_ELSEWHERE = re.compile(r"metadata|status|initContainers|lifecycle|\w+Probe|healthcheck|build|x-.*|env|environment")
_CHARTS_KEYS = ("model-command", "model-url", "extra-args", "parallelism", "dtype", "quantization")
_CHART = (
    "Helm values and custom resources become flags only through their chart or operator. Paste the output of "
    "`helm template` or `kubectl get pod -o yaml`, or vLLM's start-up log."
)


def without_comments(text: str) -> str:
    return re.sub(r"^[ \t]*#.*\n?", "", text, flags=re.MULTILINE)


def is_manifest(text: str) -> bool:
    return not text.startswith("#!") and bool(
        _YAML.match(without_comments(text)) or _UNIT.search(text) or _DOCKERFILE.search(text)
    )


def commands_of(text: str, variables: Mapping[str, str]) -> list[Command]:
    """`variables` are set where the manifest is applied, as those of compose's .env are."""
    if _YAML.match(without_comments(text)) and not re.match(r"\s*\[[A-Z]\w+\]", without_comments(text)):
        return list(_yaml_commands(text, Shell(variables)))
    lines = re.sub(r"\\[ \t]*\n", " ", without_comments(text)).splitlines()
    return [_dockerfile_command(lines, variables)] if _DOCKERFILE.search(text) else _unit_commands(lines, variables)


def dot_env_variables(text: str) -> dict[str, str]:
    """Of a .env file, in which a value with spaces needs no quotes."""
    shell = Shell({})
    for name, value in re.findall(r"^(?:export +)?(\w+) *= *(.*)", text, re.MULTILINE):
        quoted = re.match(r"""(["'])(.*)\1""", value)
        plain = quoted[2].replace('\\"', '"') if quoted else value.partition(" #")[0].strip()
        shell.variables[name] = plain if value.startswith("'") else shell.interpolate(plain)
    return shell.variables


def config_words(config: Mapping[str, Any]) -> Iterator[str]:
    """The flags that a file for vLLM's --config stands for."""
    for key, value in config.items():
        if isinstance(value, bool):
            yield f"--{key}" if value else f"--no-{key}"
        elif isinstance(value, list):
            yield from [f"--{key}"] * bool(value)
            yield from (json.dumps(item) if isinstance(item, dict) else str(item) for item in value)
        else:
            yield f"--{key}={json.dumps(value) if isinstance(value, dict) else value}"


def flags_in(text: str) -> list[str]:
    """The names of those of vLLM's flags that stand anywhere in a text."""
    names = (long_name(flag)[0] for flag in re.findall(r"(?<![\w./-])(?:--[a-z][\w-]{3,60}|-tp\b)", text))
    return [name for name in names if name in KNOWN]


def _yaml_commands(text: str, outside: Shell) -> Iterator[Command]:
    from loadgen.core.user_files import parse_yaml

    text = text.replace("\t", " ")  # which JSON may be indented with
    try:
        documents = parse_yaml(text, "The pasted text", str)
    except InputError as error:
        raise InputError(f"{error} {_CHART}" if "{{" in text else str(error)) from None
    for document in documents:
        if isinstance(document, list) and not any(isinstance(item, dict) for item in document):
            yield _container({"args": document}, outside)._replace(image=None)
        elif isinstance(document, dict) and _is_config(document):
            yield Command(list(config_words(parse_yaml(text, "The pasted text")[documents.index(document)])), {})
        else:
            yield from _containers(document, (), outside)


def _is_config(document: dict[str, Any]) -> bool:
    others = [key for key in document if key.replace("_", "-").removeprefix("no-") not in KNOWN]
    if 2 * len(others) > len(document) or document.keys() & {*_RUNS, "services"}:
        return False
    if others and not all(re.fullmatch(r"[a-z\d]+([-_][a-z\d]+)+", key) for key in others):
        raise InputError(f"The pasted YAML is no file for --config, since some of its keys are not flags. {_CHART}")
    return bool(document) and not isinstance(document.get("model"), dict)


def _containers(node: object, path: tuple[str, ...], outside: Shell) -> Iterator[Command]:
    """Wherever they stand. Anything else that looks like a setting of vLLM is refused, since a chart may use it."""
    if isinstance(node, list):
        for item in node:
            yield from _containers(item, path, outside)
    elif isinstance(node, str) and "services" not in path and flags_in(node):
        raise InputError(f"The pasted YAML has --{flags_in(node)[0]} outside a container's command. {_CHART}")
    elif isinstance(node, dict) and node.get("kind") not in ("ConfigMap", "Secret", "CustomResourceDefinition"):
        in_place = len(path) < 2 or path[-1] == "containers" or path[-2] == "services"
        says_all = "vllm" in str(node.get("command")) and "serve" in str(node)
        is_container = (in_place or says_all) and any(node.get(key) for key in (*_RUNS, "extends"))
        if is_container or (in_place and isinstance(node.get("image"), str)):
            yield _container(node, outside)
        for key, value in node.items():
            names_model = key == "model" and isinstance(value, str) and len(path) < 2
            if value and "services" not in path and (names_model or _is_setting(key)):
                raise InputError(f"The pasted YAML sets {key} outside a container's command. {_CHART}")
            if not (_ELSEWHERE.fullmatch(key) or (is_container and key in _RUNS)):
                yield from _containers(value, (*path, key), outside)


def _is_setting(key: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|_", "-", key).lower()
    return ("-" in name and name in KNOWN) or name in _CHARTS_KEYS


def _container(fields: dict[str, Any], outside: Shell) -> Command:
    """Kubernetes' `command` replaces the image's entry point, and compose's follows it."""
    is_compose = not fields.keys() & {"args", "env", "envFrom", "name", "resources"}
    if "extends" in fields and "vllm" in str(fields).lower():
        raise InputError("A pasted service `extends` another. Paste the output of `docker compose config`.")
    environment = _environment(fields.get("environment") or fields.get("env") or {}, outside)

    def filled(text: str) -> str:
        text = re.sub(r"\{\{-? *(\.[\w.]+)[^{}]*\}\}", lambda field: unknown(f"{{{{{field[1]}}}}}"), text)
        return outside.interpolate(text) if is_compose else _with_references(text, environment)

    def words(key: str) -> list[str]:
        given = fields.get(key) or []
        if isinstance(given, str):
            return split_words(filled(given))
        if not isinstance(given, list) or not all(isinstance(item, str) for item in given):
            raise InputError(f"The pasted `{key}` holds more than a list of words. Put JSON values in single quotes.")
        return [filled(item) for item in given]

    program, arguments = (
        map(words, _RUNS[:2]) if is_compose else (words("entrypoint") + words("command"), words("args"))
    )
    image = outside.interpolate(str(fields.get("image") or ""))
    command = _in_image(image, program, arguments, environment, None if is_compose else outside)
    return command._replace(has_unseen_variables=bool(fields.get("env_file") or fields.get("envFrom")))


def _environment(given: object, outside: Shell) -> dict[str, str]:
    environment: dict[str, str] = {}
    for item in given.items() if isinstance(given, dict) else given if isinstance(given, list) else ():
        if isinstance(item, dict):
            name = str(item.get("name"))
            value = unknown(f"${name}") if "valueFrom" in item else str(item.get("value") or "")
            environment[name] = _with_references(value, environment)
            continue
        name, *values = item if isinstance(item, tuple) else str(item).split("=", 1)
        if values and values[0] is not None:
            environment[name] = outside.interpolate(str(values[0]))
        elif name in outside.variables:
            environment[name] = outside.variables[name]
    return environment


def _with_references(text: str, environment: Mapping[str, str]) -> str:
    """Kubernetes fills in $(NAME)."""
    filled = re.sub(r"\$\(([A-Z_][A-Z_\d]*)\)", lambda name: environment.get(name[1], unknown(f"${name[1]}")), text)
    if len(filled) > MAX_WORD_CHARS:
        raise InputError(TOO_LONG)
    return filled


def _in_image(
    image: str, program: list[str], arguments: list[str], environment: Mapping[str, str], outside: Shell | None
) -> Command:
    """Where no shell would expand a `$NAME`, the text is a template, which is filled in `outside`."""
    words = [*filter(None, program), *arguments]
    if outside and not any(re.fullmatch(r"-[a-z]*c", word) and word != "-cc" for word in words):
        words = [outside.interpolate(word) for word in words]
    return Command(words, environment, image, replaces_entry_point=any(program))


def _unit_commands(lines: list[str], variables: Mapping[str, str]) -> list[Command]:
    environment, starts, has_file = dict[str, str](), list[str](), False
    for key, _, value in (map(str.strip, line.partition("=")) for line in lines):
        if key == "Environment":
            environment |= assignments(split_words(value))
        elif key == "ExecStart":  # an empty one clears those before it
            starts = [*starts, value.lstrip("-@+!:").replace("$$", "$")] if value else []
        has_file |= key == "EnvironmentFile"
    shell = Shell(environment, has_unseen_variables=has_file)
    shell.unsettle(environment if has_file else ())  # the file's values win
    shell.variables |= variables
    return [each._replace(environment=environment) for start in starts for each in shell.commands(start)]


def _dockerfile_command(lines: list[str], variables: Mapping[str, str]) -> Command:
    build, image, environment = Shell(variables), "", dict[str, str]()
    runs = dict[str, list[str]]()
    for instruction, rest in re.findall(r"^[ \t]*([A-Za-z]+)[ \t]*(.*)", "\n".join(lines), re.MULTILINE):
        instruction = instruction.upper()
        if instruction == "FROM" and f" as {rest.partition(' ')[0]} " not in f"{image.lower()} ":
            image, environment, runs = "", {}, {}  # a stage that builds on no earlier one
        if instruction in ("FROM", "RUN"):  # either may name the release
            image += f" {build.interpolate(rest)}"
        elif instruction in ("ARG", "ENV"):
            pairs = split_words(rest) if "=" in rest.partition(" ")[0] else [re.sub(r"\s+", "=", rest, count=1)]
            values = {name: build.interpolate(value) for name, value in assignments(pairs).items()}
            build.variables |= values | dict(variables)
            environment |= values if instruction == "ENV" else {}
        elif instruction in ("ENTRYPOINT", "CMD"):
            runs[instruction] = _exec_form(instruction, rest) if rest.startswith("[") else ["sh", "-c", rest]
    return _in_image(image, runs.get("ENTRYPOINT", []), runs.get("CMD", []), environment, Shell(variables))


def _exec_form(instruction: str, text: str) -> list[str]:
    try:
        return [str(word) for word in json.loads(text)]
    except ValueError:
        raise InputError(f"The list after {instruction} is not valid JSON. Put each word in double quotes.") from None
