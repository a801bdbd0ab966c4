"""The `vllm serve` command for a simulated server, with all that agents need of a real one."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from loadgen.core.secrets import mask_arguments, mask_text
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.tool_parsers import tool_parser
from loadgen.core.warnings import Caveat, Kind
from loadgen.sim.sizing.presets import MODELS
from loadgen.sim.sizing.server import Server

CHECKPOINT = '"$MODEL"'
UNKNOWN_PARSER = "PARSER"

# By a pattern for the config's model_type, a space and the model's name. The first match counts.
_REASONING_PARSERS = {
    r"^qwen3(?!.*(instruct|coder))": "qwen3",
    r"^glm4_moe|^glm_moe_dsa": "glm45",
    r"^gemma4": "gemma4",
    r"^nemotron_h .*nemotron-3": "nemotron_v3",
    r"kimi-k2\.5": "kimi_k2",
    r"kimi-k3": "kimi_k3",
    r"^deepseek_v4": "deepseek_v4",
    r"deepseek-r1": "deepseek_r1",
    r"^minimax_m2": "minimax_m2",
}
_WITH_VISION = re.compile(r"qwen3\.[56]|gemma-[34]|llama-4|kimi-k(2\.5|3)")


def serve_command(server: Server) -> str:
    name = checkpoint(server)
    model = shlex.quote(mask_text(name)) if name else CHECKPOINT
    variables = "".join(f"{name}={shlex.quote(value)} " for name, value in server.flags.environment.items())
    return f"{variables}vllm serve {model} {shlex.join(mask_arguments(agent_flags(server).arguments()))}"


def checkpoint(server: Server) -> str | None:
    """What vLLM can load. A preset, or a config without its folder, gives only a size."""
    for name in filter(None, (server.flags.model, server.model.name)):
        path = Path(name)
        if path.suffix != ".json" and name.lower() not in MODELS:
            return name
        if path.name == "config.json" and any(path.parent.glob("*.safetensors")):
            return str(path.parent)
    return None


def agent_flags(server: Server) -> Flags:
    """The server's flags, and those that change nothing in a simulation."""
    model = server.model
    identity = f"{model.keys.model_type} {server.flags.model or model.name}".lower()
    words = ["--enable-prefix-caching", "--enable-prompt-tokens-details", "--enable-auto-tool-choice"]
    words += ["--tool-call-parser", tool_parser(identity) or UNKNOWN_PARSER]
    if reasoning := _first_match(_REASONING_PARSERS, identity):
        words += ["--reasoning-parser", reasoning]
    if model.name in MODELS and _WITH_VISION.match(model.name) and "vision_config" not in MODELS[model.name]:
        words.append("--language-model-only")  # its checkpoints have a vision tower, and the preset has none
    unsaid = {name: value for name, value in Flags.parse(words).values.items() if name not in server.flags}
    return replace(server.flags, values={**server.flags.values, **unsaid})


def command_warnings(server: Server) -> Iterator[Caveat]:
    flags = agent_flags(server)
    if flags.text("tool-call-parser") == UNKNOWN_PARSER:
        yield Caveat(
            Kind.MAY_NOT_START,
            f"The tool-call parser of {server.model.name} is not known, so the command says {UNKNOWN_PARSER}.",
            "Its model card names one: give --tool-call-parser among the vLLM flags.",
        )
    if mask_arguments(flags.arguments()) != flags.arguments() or flags.secret_environment:
        yield Caveat(
            Kind.LEFT_OUT, "The command and the scenario leave out your keys.", "Put them back before you use either."
        )


def _first_match(parsers: dict[str, str], identity: str) -> str | None:
    return next((parser for pattern, parser in parsers.items() if re.search(pattern, identity)), None)
