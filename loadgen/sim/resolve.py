"""From what the user typed for --model, --card, --profile and vLLM's flags to a `Setup`, once, as a command starts."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import choose_release
from loadgen.core.vllm.server_settings import read_settings, with_config_file
from loadgen.core.warnings import Caveat, Kind
from loadgen.sim.logged_memory import with_logged_memory
from loadgen.sim.recorded_run import RecordedRun, UnknownModelError
from loadgen.sim.setup import Setup
from loadgen.sim.sizing.cards import load_card
from loadgen.sim.sizing.model import shape_model
from loadgen.sim.sizing.model_config import ModelConfig, load_model, read_architecture
from loadgen.sim.sizing.presets import MODELS
from loadgen.sim.timing.profile import Hardware, ModelIdentity, load_profile

Name = Path | str | None

_FORMATS = {"awq": "int4", "gptq": "int4", "w4a16": "int4", "autoround": "int4", "4bit": "int4"}
_SAME_SIZE = {"meta", "nvidia", "instruct", "it", "chat", "base", "thinking", "hf", "quantized", "dynamic", "bf16"}
_SIZE = re.compile(r"a?\d+(?:\.\d+)?[be]\b")
_NAME_PART = re.compile(rf"(?:int|fp|bf|nvfp|mxfp)\d+|w\da\d+|\dbit|{_SIZE.pattern}|\d+(?:\.\d+)?|[a-z]+")
_PLACEHOLDER = re.compile(r"\$\W?\w+\W?|\{\w+\}|(.*/)?(m|(my|your)?[-_]?models?([-_](name|id|path|dir))?)/?", re.I)


def resolve_setup(
    model: Name,
    card: Name,
    profile: Name,
    vllm_flags: str | Sequence[str] = (),
    like: RecordedRun | None = None,
    vllm_version: str | None = None,
) -> Setup:
    """`like` gives whatever the others leave out."""
    hardware, flags = resolve_hardware(card, profile, like), Flags.parse(vllm_flags)
    release = choose_release(vllm_version, flags.version, like.version if like else None)
    config, doubts = resolve_model(model, flags, like, [hardware])
    setup = like.setup(config, hardware, vllm_flags, release) if like else Setup(config, hardware, flags, release)
    return with_logged_memory(replace(setup, warnings=(*doubts, *setup.warnings)))


def resolve_hardware(card: Name, profile: Name, like: RecordedRun | None = None) -> Hardware:
    """A profile brings its own card."""
    chosen = None if card is None else load_card(card)
    if profile is not None:
        hardware = load_profile(Path(profile))
        if chosen and chosen != hardware.card:
            raise InputError(f"{profile} was fitted on {hardware.card.name}, not on {card}. Give --profile or --card.")
        return hardware
    if (chosen := chosen or (like.card if like else None)) is None:
        raise InputError("Name the GPU: give --card, such as rtx-4090 or h100-sxm, or a --profile.")
    return Hardware(chosen)


def resolve_model(
    model: Name, flags: Flags, like: RecordedRun | None, hardware: Sequence[Hardware]
) -> tuple[ModelConfig, list[Caveat]]:
    """The model, and what was assumed to find it."""
    flags = with_config_file(flags)
    if model:
        config = load_model(model)
        require_same_model(model, flags)
        return config, []
    if flags.model:
        return _pasted_model(flags.model)
    if like is None:
        raise InputError("Give --model: a preset such as qwen3.5-27b-int4, a config.json or a Hugging Face id.")
    try:
        return like.model(), []
    except UnknownModelError:
        names = {each.profile.model.name for each in hardware if each.profile}
        if len(names) != 1:
            raise
    name = names.pop()
    return load_model(name), [
        Caveat(Kind.ASSUMED, f"The run's model cannot be found, so it is taken to be the profile's, {name}.")
    ]


def _pasted_model(name: str) -> tuple[ModelConfig, list[Caveat]]:
    """The line may come from another machine, whose folders are not here, or name a gated checkpoint."""
    try:
        return load_model(name, given_as="The name"), []
    except InputError as error:
        if preset := preset_for(name):
            return load_model(preset), [
                Caveat(Kind.ASSUMED, f"The config of {name} cannot be had, so the preset {preset} stands for it.")
            ]
        raise InputError(f"The pasted line's model cannot be read. {error}") from error


def require_same_model(model: Path | str, flags: Flags) -> None:
    """Refuse a pasted line that names another model than `model`. A placeholder, such as $MODEL, names none."""
    theirs = flags.model
    if not theirs or theirs == str(model) or _is_same(str(model), theirs, flags):
        return
    raise InputError(
        f"The model is given as {model}, but the pasted line names {theirs}. Give only one of them, or, "
        f"if they are the same model, add `--model {model}` after the line."
    )


def preset_for(checkpoint: str) -> str | None:
    """The preset that a name such as meta-llama/Llama-3.1-8B-Instruct or Qwen/Qwen3-32B-AWQ plainly stands for."""
    fitting = [preset for preset in MODELS if _stands_for(_name_parts(preset), _name_parts(checkpoint))]
    return fitting[0] if len(fitting) == 1 else None


def _stands_for(preset: set[str], checkpoint: set[str]) -> bool:
    """A folder may leave out the version, as llama-8b does, and a preset the size, as llama-4-scout does."""
    if not any(map(_SIZE.fullmatch, preset)):
        return preset == {part for part in checkpoint if not _SIZE.fullmatch(part)}
    return checkpoint in (preset, {part for part in preset if not re.fullmatch(r"[\d.]+", part)})


def _is_same(ours: str, theirs: str, flags: Flags) -> bool:
    """Configs decide where both can be had. Hugging Face is asked last, since it may be out of reach."""
    is_here = theirs.lower() in MODELS or Path(theirs).expanduser().exists()
    if not is_here and (_PLACEHOLDER.fullmatch(theirs) or _name_parts(theirs) == _name_parts(ours)):
        return True
    settings = read_settings(flags)
    with suppress(InputError):
        first, second = map(_config, (ours, theirs))
        if first.content == second.content:
            return True
        if _dimensions(first) == _dimensions(second):
            ours_sized, theirs_sized = (ModelIdentity.of(shape_model(each, settings)) for each in (first, second))
            return ours_sized.is_like(theirs_sized)
    return False


def _dimensions(config: ModelConfig) -> tuple[int | None, ...]:
    keys = read_architecture(config, {})
    return keys.num_hidden_layers, keys.hidden_size, keys.num_key_value_heads, keys.vocab_size


def _config(name: str) -> ModelConfig:
    return load_model(name if Path(name).expanduser().exists() else preset_for(name) or name)


def _name_parts(name: str) -> set[str]:
    """Qwen/Qwen3-32B-GPTQ-Int4 gives qwen, 3, 32b and int4. A release's date, such as 2507, is left out."""
    path = name.lower().removesuffix("/config.json").removesuffix(".json").rstrip("/")
    last = re.split("/|--", path.partition("/snapshots/")[0])[-1]
    parts = _NAME_PART.findall(re.sub(r"(?<=\d)_(?=\d\b)", ".", last).replace("_", "-"))
    return {_FORMATS.get(part, part) for part in parts if not re.fullmatch(r"\d{4}", part)} - _SAME_SIZE
