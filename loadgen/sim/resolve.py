"""From what the user typed for --model, --card, --profile and vLLM's flags to a `Setup`, once, as a command starts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import choose_release
from loadgen.core.vllm.server_settings import with_config_file
from loadgen.core.warnings import Caveat, Kind
from loadgen.sim.logged_memory import with_logged_memory
from loadgen.sim.recorded_run import RecordedRun, UnknownModelError
from loadgen.sim.resolve_names import preset_for, require_same_model
from loadgen.sim.setup import Setup
from loadgen.sim.sizing.cards import load_card
from loadgen.sim.sizing.model_config import ModelConfig, load_model
from loadgen.sim.timing.profile import Hardware, load_profile

Name = Path | str | None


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
