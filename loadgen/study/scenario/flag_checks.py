"""What can be known against a real server's flags before it has taken minutes to start."""

import re
from collections.abc import Iterator
from difflib import get_close_matches

from loadgen.core.vllm.flag_names import KNOWN
from loadgen.core.vllm.flags import Flags
from loadgen.sim.sizing.presets import MODELS
from loadgen.study.arm import Arm
from loadgen.study.scenario.scenario import Scenario

_EVERY_ADDRESS = ("0.0.0.0", "::")
_LOOPBACK = {"localhost", "127.0.0.1"}
_NOT_PLAIN_HTTP = ("uds", "ssl-certfile")
_FOR_A_SHELL = re.compile(r"\$[A-Za-z_{(]|^~/")


def why_unservable(scenario: Scenario, arm: Arm) -> str | None:
    if arm.url:
        return None
    flags, server, place = arm.flags or Flags(), scenario.keys.server, f"{scenario.path}: arms.{arm.name}"
    if name := next(filter(flags.text, _NOT_PLAIN_HTTP), None):
        return f"{place}: a study reaches its own servers by plain HTTP. Leave out --{name}, or give the arm a url."
    host = flags.text("host") or server.host
    if host not in (server.host, *_EVERY_ADDRESS) and {host, server.host} != _LOOPBACK:
        return f"{place}: with --host {host} it would not answer on {server.host}. Leave that out, or set server.host."
    if "{model}" not in server.start:
        return None
    model = flags.model or scenario.commands.model
    if model is None:
        return f"{scenario.path}: the key model is missing. Add it, or give --model."
    if model in MODELS:
        return (
            f"{model} is one of the simulator's presets, which vLLM cannot load. Give --model your checkpoint's "
            "folder or Hugging Face id, or add --simulate."
        )
    return None


def flag_warnings(scenario: Scenario) -> list[str]:
    """Only warnings, since another version of vLLM may differ."""
    return list(dict.fromkeys(text for arm in scenario.arms if not arm.url for text in _doubts(scenario, arm)))


def _doubts(scenario: Scenario, arm: Arm) -> Iterator[str]:
    flags, start, load = arm.flags or Flags(), scenario.keys.server.start, arm.load
    for name in flags.values:
        if name not in KNOWN:
            hint = "".join(f" Did you mean --{near}?" for near in get_close_matches(name, KNOWN, n=1))
            yield f"--{name} is not a flag of vLLM 0.32, which would not start with it.{hint}"
        if _FOR_A_SHELL.search(flags.text(name) or ""):
            yield f"--{name} is passed on as text, so its $ or ~ is not expanded. Write it out, or use server.start."
    if "vllm" not in start or "config" in flags or "--config" in start:
        return  # a script or a file may add more flags

    def lacks(name: str) -> bool:
        return flags.values.get(name) is not True and f"--{name}" not in start.replace("_", "-")

    if lacks("enable-auto-tool-choice") and not (load.scripted or load.plain or load.trace):
        yield (
            "Graded tasks need --enable-auto-tool-choice and the model's --tool-call-parser. Add them to `flags`, or "
            "set workload.scripted."
        )
    if lacks("enable-prompt-tokens-details") and not load.plain:
        yield "Without --enable-prompt-tokens-details the reuse buckets will be unknown. Add it to `flags`."
