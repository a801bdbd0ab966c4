"""What can be known against an arm's flags and its release of vLLM, before a server has taken minutes to start."""

import re
from collections.abc import Iterator
from contextlib import suppress
from shutil import which
from sysconfig import get_path

from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags, foreign_flags
from loadgen.core.vllm.pasted import named_version
from loadgen.core.vllm.releases.release import Release, installed_version, nearest_release
from loadgen.core.warnings import Caveat, Kind
from loadgen.sim.sizing.model_config import is_preset
from loadgen.study.arms import Arm
from loadgen.study.controls import BLOCKS_FLAG
from loadgen.study.scenario import Scenario
from loadgen.workload.long_shapes import LONG_SHAPES

_EVERY_ADDRESS = ("0.0.0.0", "::")
_LOOPBACK = {"localhost", "127.0.0.1"}
_NOT_PLAIN_HTTP = ("uds", "ssl-certfile")
_FOR_A_SHELL = re.compile(r"\$[A-Za-z_{(]|~/")
_VLLM_ITSELF = re.compile(r"vllm serve|vllm-openai|vllm\.entrypoints")
_CONTAINER = re.compile(r"\b(docker|podman) run\b")


def why_unservable(scenario: Scenario, arm: Arm) -> str | None:
    if arm.url:
        return None
    problem = next(_problems(scenario, arm), None)
    return why_misspelt(scenario, arm) or (problem and f"{scenario.path}: {problem}")


def why_misspelt(scenario: Scenario, arm: Arm) -> str | None:
    slip = next(iter(_unvouched(scenario, arm).misspelt(arm.release.asked_for)), None)
    way_out = "If your vLLM has it, set vllm_version to its release, or list the flag under server.other_flags."
    return slip and f"{scenario.path}: arms.{arm.name}: {slip} {way_out}"


def version_started(scenario: Scenario, arm: Arm) -> str | None:
    """That of the arm's real server, where its start command gives it away."""
    commands = scenario.commands_of(arm)
    is_ours = commands.program()[:2] == ["vllm", "serve"] and which("vllm") == which("vllm", path=get_path("scripts"))
    return named_version(commands.keys.start) or (installed_version() if is_ours else None)


def flag_warnings(scenario: Scenario) -> list[Caveat]:
    return list(dict.fromkeys(text for arm in scenario.arms if not arm.url for text in _doubts(scenario, arm)))


def _problems(scenario: Scenario, arm: Arm) -> Iterator[str]:
    flags, commands, load = arm.flags or Flags(), scenario.commands_of(arm), arm.load
    server, place = commands.keys, f"arms.{arm.name}"
    version = arm.stated_version or version_started(scenario, arm)
    if version and (problem := why_not_on(nearest_release(version), scenario, arm)):
        yield f"{place}: {problem}"
    if arm.deployment.replicas > 1:
        yield (
            f"{place}: a study starts one real server at a time, not {arm.deployment.replicas} replicas. Add "
            "--simulate; or start the replicas and their router yourself, and give the arm the router's url."
        )
    for name in filter(flags.text, _NOT_PLAIN_HTTP):
        yield f"{place}: a study reaches its own servers by plain HTTP. Leave out --{name}, or give the arm a url."
    host = flags.text("host") or server.host
    if host not in (server.host, *_EVERY_ADDRESS) and {host, server.host} != _LOOPBACK:
        yield f"{place}: with --host {host} it would not answer on {server.host}. Leave that out, or set server.host."
    for name in flags.values:
        if _FOR_A_SHELL.match(flags.text(name) or ""):
            yield f"{place}: --{name} is passed on as text, so its $ or ~ is not expanded. Write it out."
    for name in flags.environment if _CONTAINER.search(server.start) else ():
        if name not in server.start:
            yield f"{place}: {name} would not reach the container. Add `--env {name}` to the start command."
    model = flags.model or commands.model
    if "{model}" in server.start and model is None:
        yield "the key model is missing. Add it, or give --model."
    if "{model}" in server.start and model and is_preset(model):
        yield (
            f"{model} is one of the simulator's presets, which vLLM cannot load. Give --model your checkpoint's "
            "folder or Hugging Face id, or add --simulate."
        )
    graded = not (load.scripted or load.plain or load.trace or load.tasks in LONG_SHAPES)
    if (
        graded
        and "tool_choice" not in scenario.sampling.extra_body
        and _lacks(scenario, arm, "enable-auto-tool-choice")
    ):
        yield (
            f"{place}: graded tasks need --enable-auto-tool-choice and the model's --tool-call-parser. Add them to "
            "`flags`, or set workload.scripted."
        )


def _doubts(scenario: Scenario, arm: Arm) -> Iterator[Caveat]:
    for name in () if why_misspelt(scenario, arm) else _unvouched(scenario, arm).values:
        if not (arm.release.takes(name) or arm.release.stands_for):
            yield Caveat(
                Kind.MAY_NOT_START,
                f"--{name} is not a flag of {arm.release}. It is passed on, in case your version has it.",
            )
    if _lacks(scenario, arm, "enable-prompt-tokens-details") and not arm.load.plain:
        yield Caveat(
            Kind.UNKNOWN_FIGURE,
            "Without --enable-prompt-tokens-details, prefix reuse will be unknown.",
            "Add it to `flags`.",
        )


def _unvouched(scenario: Scenario, arm: Arm) -> Flags:
    return (arm.flags or Flags()).without(*scenario.other_flags)


def _lacks(scenario: Scenario, arm: Arm, switch: str) -> bool:
    """False where a script or a file may add more flags."""
    flags, start = arm.flags or Flags(), scenario.commands_of(arm).keys.start.replace("_", "-")
    all_in_view = _VLLM_ITSELF.search(start) and "config" not in flags and not re.search(r"--config|\$\{?\w*ARG", start)
    return bool(all_in_view) and flags.values.get(switch) is not True and f"--{switch}" not in start


def why_not_on(release: Release, scenario: Scenario, arm: Arm) -> str | None:
    return next(_release_problems(release, scenario, arm), None)


def why_not_on_server(version: str | None, scenario: Scenario, arm: Arm) -> str | None:
    """A scenario for one release can be measured on any. One that compares releases needs each of them."""
    if version is None:
        return None
    release, compares = nearest_release(version), len({each.stated_version for each in scenario.arms}) > 1
    if compares and arm.stated_version not in (None, release.asked_for):
        cure = "a url where that release runs" if arm.url else "a `start` of its own that runs that release"
        return f"It is for vLLM {arm.stated_version}, and its server is {release.asked_for}. Give the arm {cure}."
    return None if arm.url else why_not_on(release, scenario, arm)


def _release_problems(release: Release, scenario: Scenario, arm: Arm) -> Iterator[str]:
    flags = arm.flags or Flags()
    if not release.stands_for:
        foreign = foreign_flags(flags.without(*scenario.other_flags), release, "set vllm_version to")
        yield from (sentence for _, sentence in foreign)
    written_for = nearest_release(arm.written_for)
    if flags.text(BLOCKS_FLAG) and not arm.most_kv_tokens and written_for != release:
        before, now = (_block_size(scenario, flags, each) for each in (written_for, release))
        if before != now:
            yield (
                f"--{BLOCKS_FLAG} counts blocks, and they have another size on {release} than on {written_for}, which "
                f"the scenario is taken to be written for. Set `vllm_version: {written_for.version}` to stay on that "
                f"release, or `vllm_version: {release.version}` if the count is right for this one. "
                "--kv-cache-memory-bytes means the same on both."
            )


def _block_size(scenario: Scenario, flags: Flags, release: Release) -> object:
    """Where the model cannot be sized, only the default is known."""
    with suppress(InputError):
        return scenario.simulated_server.setup(flags, release).draft().engine.block_size
    return flags.text("block-size") or release.table.default_block_size
