"""The commands behind a run, rebuilt from its run.json."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import fields
from itertools import takewhile
from typing import Any

from loadgen.analysis.run.captured import is_captured
from loadgen.core.records import RunInfo
from loadgen.core.secrets import mask_arguments
from loadgen.live.settings import Fleet, Sampling
from loadgen.workload.load import Load


def run_commands(info: RunInfo) -> list[tuple[str, str]]:
    """Each command's label and text. What the run did not record is left out."""
    model, flags = info.server.model or "MODEL", info.server.args
    load = [("The load", load_command(info))] if "url" in info.settings else []
    if is_captured(info):
        load = [("The capture", _joined(["loadgen", "capture", *_options(info.settings)]))]
    if info.source == "measured":
        variables = list(takewhile(lambda word: not word.startswith("-"), flags or ()))
        server = [*variables, "vllm", "serve", model, *(flags or [])[len(variables) :]]
        return load if flags is None else [("The server", _joined(server)), *load]
    profile = info.calibration.profile if info.calibration else None
    card, version = None if profile else info.card, info.server.vllm_version
    machine = _options({"model": model, "profile": profile, "card": card, "vllm_version": version})
    passed_on = ["--", *flags] if flags else []
    if load:
        return [("The stand-in server", _joined(["loadgen", "serve", *machine, *passed_on])), *load]
    words = [*machine, *_options({"like": info.settings.get("like")}), *_load_options(info), *_assumptions(info)]
    return [("The simulation", _joined(["loadgen", "simulate", *words, *passed_on]))]


def load_command(info: RunInfo) -> str:
    """The `loadgen run` that puts this run's load on a server."""
    settings = info.settings
    urls = [replica.url for replica in info.replicas] or [settings.get("url", "URL")]
    words = [
        *(word for url in urls for word in ("--url", str(url))),
        *_options({"model": settings.get("model")}),
        *_load_options(info),
        *_changed(Sampling, settings),
        *_changed(Fleet, settings),
        *["--no-warm-up"] * (settings.get("warm_up") is False),
    ]
    return _joined(["loadgen", "run", *words])


def _load_options(info: RunInfo) -> Iterator[str]:
    return _changed(Load, info.settings | {"agents": info.agents})


def _assumptions(info: RunInfo) -> Iterator[str]:
    if info.calibration and info.calibration.acceptance in ("given", "logged"):
        yield from ("--acceptance", ",".join(map(str, info.settings.get("acceptance", ()))))
    if info.calibration and info.calibration.spread:
        yield from ("--seeds", str(info.calibration.spread.seeds))
    if info.solve_rate and info.solve_rate.basis == "assumed":
        yield from ("--solve-rate", str(info.solve_rate.value))


def _changed(kind: type[Load | Sampling | Fleet], settings: Mapping[str, Any]) -> Iterator[str]:
    """Each field of `kind` is the flag of the same name."""
    defaults = {field.name: field.default for field in fields(kind)}
    if kind is Sampling:
        defaults["temperature"] = Sampling(thinking=bool(settings.get("thinking"))).temperature
    return _options({name: settings.get(name) for name, default in defaults.items() if settings.get(name) != default})


def _options(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if value is not None and value != {}:
            yield f"--{name.replace('_', '-')}"
            if value is not True:
                yield json.dumps(value) if isinstance(value, dict) else str(value)


def _joined(words: list[str]) -> str:
    return shlex.join(mask_arguments(words))
