"""What a command line holds that one release of vLLM does not take, and other releases do."""

import re
from collections.abc import Callable, Iterator

from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import RELEASES, Release

_JSON_FLAGS = ("speculative-config", "attention-config")
_SPLIT_GRAPH_KEY = re.compile(r"(max_)?(prefill|decode)_cudagraph_capture_")
_SAME_AS_KEY = {"spec-method": "speculative-config.method"}  # some parsers leave its choices to the config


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
