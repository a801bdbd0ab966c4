"""What a recorded run says of its own server and workload, so that it can be simulated again."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec

from loadgen.analysis.run.server_counters import acceptance_by_position
from loadgen.analysis.run.spoilt_figures import TOLERANCE
from loadgen.analysis.run.unsolved import wrong_parser
from loadgen.core.errors import InputError
from loadgen.core.records import FITTED, Run, ServerInfo, SolveRate
from loadgen.core.run_folder import read_run
from loadgen.core.shape import Segment, StepShape, TaskShape
from loadgen.core.vllm.draft_methods import method_named
from loadgen.core.vllm.flags import Flags, foreign_flags
from loadgen.core.vllm.releases.release import Release, choose_release, nearest_release, version_by_labels
from loadgen.core.vllm.server_settings import SPECULATION_FLAGS, speculative_config
from loadgen.core.warnings import Caveat, Kind
from loadgen.sim.acceptance.rates import DraftRates
from loadgen.sim.setup import Setup
from loadgen.sim.sizing.cards import Card, find_card
from loadgen.sim.sizing.model import shape_model
from loadgen.sim.sizing.model_config import ModelConfig, load_model
from loadgen.sim.sizing.presets import MODELS
from loadgen.sim.sizing.server import Server, draft_server
from loadgen.sim.timing.profile import Hardware, ModelIdentity
from loadgen.workload.load import Load
from loadgen.workload.replay import Provenance, ReplayWorkload

# The labels of vllm:cache_config_info that repeat a flag.
_CACHE_LABELS = {"cache_dtype": "kv-cache-dtype"} | {
    label: label.replace("_", "-")
    for label in """mamba_cache_dtype mamba_ssm_cache_dtype enable_prefix_caching enable_mamba_shared_prefix_checkpoint
    prefix_match_unit prefix_cache_retention_interval use_replayssm replayssm_buffer_len gpu_memory_utilization
    kv_cache_memory_bytes num_gpu_blocks_override kv_offloading_size""".split()  # noqa: SIM905
}
_POOL_FLAGS = ("num-gpu-blocks-override", "kv-cache-memory-bytes", "gpu-memory-utilization")  # strongest first
# Where a run recorded no flags, these among the new ones are taken to say how it ran, as no metric does.
_UNSEEN_FLAGS = (
    "tensor-parallel-size",
    "pipeline-parallel-size",
    "enable-expert-parallel",
    "quantization",
    "language-model-only",
    "max-num-seqs",
    "max-num-batched-tokens",
    "enforce-eager",
    "compilation-config",
    "hf-overrides",
)


class UnknownModelError(InputError):
    """A run's server went by a name that leads to no config."""


@dataclass(frozen=True)
class RecordedRun:
    folder: Path
    run: Run

    @cached_property
    def reported(self) -> ServerInfo:
        """One engine of the run's first server."""
        info = self.run.info
        first = info.replicas[0].server if info.replicas else info.server
        blocks, tokens = (size and size // first.engines for size in (first.blocks, first.kv_cache_tokens))
        return msgspec.structs.replace(first, blocks=blocks, kv_cache_tokens=tokens)

    @cached_property
    def version(self) -> str | None:
        """Of vLLM. A gateway hides /version, and the metrics then tell."""
        return self.reported.vllm_version or version_by_labels(self.reported.cache_config)

    @property
    def replicas(self) -> int:
        """A server with --data-parallel-size counts as one."""
        engines_each = self._own_flags.text("data-parallel-size") or "1"
        return max(1, self.run.info.server.engines // int(engines_each)) if engines_each.isdecimal() else 1

    @cached_property
    def tasks(self) -> list[TaskShape]:
        """Of a task that did not complete, only the beginning is known."""
        if self.run.info.window:
            return _as_counted(self.run)
        completed = {task.task for task in self.run.tasks if task.outcome == "completed"}
        return [shape for shape in self.run.workload if shape.task in completed]

    @property
    def tasks_left_out(self) -> int:
        return 0 if self.run.info.window else len(self.run.tasks) - len(self.tasks)

    def filled_in(self, load: Load) -> Load:
        """With the run's agents or people, unless `load` has its own."""
        info = self.run.info
        as_recorded = load.time_scale and not info.settings.get("agents") and any(task.arrival_s for task in self.tasks)
        if load.agents or load.users or load.rate or as_recorded:
            return load
        users, think_time = (None if load.limit else info.settings.get(name) for name in ("users", "think_time"))
        think_time = think_time if load.think_time is None else load.think_time
        return replace(load, agents=None if users else info.agents, users=users, think_time=think_time)

    def workload(self, load: Load) -> ReplayWorkload:
        """Its tasks again. A steady load's sessions are measured in a window again, with their waits as they were."""
        if replace(load, tasks=Load.tasks, trace=None, scripted=False) != load or load.plain:
            raise InputError("--like replays that run's tasks. Leave out --tasks, --trace, --scripted and --plain.")
        info = self.run.info
        provenance: Provenance = "suite" if info.workload in ("graded", "scripted", "plain") else "stored"
        provenance = "steady" if info.window else "capture" if info.is_captured else provenance
        return ReplayWorkload(self.tasks, load, provenance=provenance, stored_by=info)

    @property
    def solve_rate(self) -> SolveRate | None:
        grades = [task.solved for task in self.run.tasks if task.outcome == "completed" and task.solved is not None]
        return SolveRate(value=sum(grades) / len(grades), basis="carried_over") if grades else self.run.info.solve_rate

    @property
    def if_fitted(self) -> list[Caveat]:
        if self.run.info.workload != FITTED or not self.run.workload:
            return []
        cause = (
            f"The sessions in {self.folder} are fitted to a server's metrics, which do not show how long a task is, "
            "nor every flag. Rely on the gains more than on the tasks an hour."
        )
        return [Caveat(Kind.ASSUMED, cause, "`loadgen capture` records the real sessions.")]

    @property
    def pool_flag(self) -> str | None:
        """The one that fixed the size of its KV cache."""
        return next((name for name in _POOL_FLAGS[:2] if self._own_flags.text(name)), None)

    @property
    def card(self) -> Card | None:
        return find_card(self.run.info.card or "")

    def model(self) -> ModelConfig:
        if not (name := self._own_flags.model or self.reported.model):
            raise UnknownModelError(f"{self.folder} does not name its model. Give --model.")
        try:
            return load_model(name)
        except InputError as error:
            message = f"{self.folder} calls its model {name}, which cannot be found. Give --model."
            raise UnknownModelError(message) from error

    def acceptance(self, server: Server, overrides: Flags) -> DraftRates | None:
        """The rates that the run counted, unless it assumed them or the new flags set theirs or draft otherwise."""
        theirs = (speculative_config(self._own_flags) or {}).get("method", server.drafter.method)
        same_kind = _family_of(theirs) == _family_of(server.drafter.method)
        rates = acceptance_by_position(self.run.info)
        if not rates or not same_kind or _sets_rates(overrides):
            return None
        if calibration := self.run.info.calibration:
            basis = calibration.acceptance or "assumed"
            return None if basis == "assumed" else DraftRates(tuple(rates), basis)
        return DraftRates(tuple(rates), "synthetic" if _sets_rates(self._own_flags) else "measured")

    def setup(
        self,
        model: ModelConfig,
        hardware: Hardware,
        overrides: str | Sequence[str] = (),
        release: Release | None = None,
    ) -> Setup:
        """The run's server with some flags changed. Its pool keeps its memory, unless the new flags say otherwise."""
        stated, card = Flags.parse(overrides), hardware.card
        release = release or choose_release(None, self.version, stated.version)
        own_release = nearest_release(self.version) if self.version else release
        as_it_ran = draft_server(model, card, self._guess_flags(model, card, stated, own_release), own_release)
        left_out = [name for name, _ in foreign_flags(as_it_ran.flags, release)]
        flags, warnings = _overridden(as_it_ran.flags.without(*left_out), overrides), []
        if left_out := [*self._unknown_flags, *left_out]:
            names = ", ".join(name if name.isupper() else f"--{name}" for name in left_out)
            warnings.append(
                Caveat(
                    Kind.OTHER_RELEASE,
                    f"{self.folder} ran with {names}, which {release} does not take. It is simulated without.",
                )
            )
        blocks, block_bytes = as_it_ran.model.settings.num_gpu_blocks_override, as_it_ran.layout.block_bytes
        keeps_pool = not any(name in stated for name in _POOL_FLAGS)
        if keeps_pool and self._names_another_model(as_it_ran):
            flags = flags.without(*_POOL_FLAGS[:2])
        elif blocks and keeps_pool and draft_server(model, card, flags, release).layout.block_bytes != block_bytes:
            flags = flags.without(*_POOL_FLAGS[:2]).override(f"--kv-cache-memory-bytes {blocks * block_bytes}")
            warnings.append(
                Caveat(
                    Kind.ASSUMED,
                    f"A block has another size than in the run, so the KV cache keeps the memory of its {blocks} "
                    "blocks, not their number.",
                    "--num-gpu-blocks-override sets the number.",
                )
            )
        setup = Setup(model, hardware, flags, release, self._memory_correction(as_it_ran))
        return replace(setup, warnings=(*self._doubts(as_it_ran, setup.draft()), *warnings))

    def _memory_correction(self, as_it_ran: Server) -> float | None:
        """How much more memory was free than estimated, if vLLM sized the run's pool for this card and model."""
        reported = self.reported
        if not reported.blocks or as_it_ran.pool_is_stated or self.run.info.source != "measured":
            return None
        if self.card not in (as_it_ran.card, None) or not self.may_have_run(as_it_ran):
            return None
        return (reported.blocks + 0.5) * as_it_ran.layout.block_bytes - as_it_ran.free_bytes

    def may_have_run(self, server: Server) -> bool:
        same_blocks = self.reported.block_size in (server.engine.block_size, None)
        return same_blocks and not self._names_another_model(server)

    def _names_another_model(self, server: Server) -> bool:
        """Only a preset's name tells: a server may call its model anything."""
        if (name := self.reported.model) not in MODELS:
            return False
        theirs = shape_model(load_model(str(name)), server.model.settings)
        return not ModelIdentity.of(theirs).is_like(ModelIdentity.of(server.model))

    @cached_property
    def _own_flags(self) -> Flags:
        """The flags that the run recorded, over those that the server's metrics gave away."""
        reported = self.reported
        values: dict[str, bool | tuple[str, ...]] = {}
        labels = {} if self.run.info.source == "simulated" and reported.args is not None else reported.cache_config
        defaults = choose_release(None, self.version).table.cache_labels
        for label, flag in _CACHE_LABELS.items():
            if (value := labels.get(label, defaults[label])) != defaults[label]:
                values[flag] = {"True": True, "False": False}.get(value, (value,))
        if reported.block_size and labels.get("user_specified_block_size") == "True":
            values["block-size"] = (str(reported.block_size),)
        if reported.engines > 1:
            values["data-parallel-size"] = (str(reported.engines),)
        flags = Flags(values).override(reported.args or ()).without(*self._unknown_flags)
        return flags.override(["--max-model-len", str(reported.max_model_len)]) if reported.max_model_len else flags

    @property
    def _unknown_flags(self) -> list[str]:
        """Those of a plugin, or of a vLLM whose nearest known release does not have them."""
        release = choose_release(None, self.version)
        return [name for name in Flags.parse(self.reported.args or ()).values if not release.takes(name)]

    def _guess_flags(self, model: ModelConfig, card: Card, stated: Flags, release: Release) -> Flags:
        """Where the run recorded no flags, add those that it cannot have done without."""
        flags, reported = self._own_flags, self.reported
        if reported.args is not None:
            return flags
        unseen = {name: stated.values[name] for name in _UNSEEN_FLAGS if name in stated}
        flags = replace(flags, values=unseen | dict(flags.values), environment=stated.environment)
        guess = draft_server(model, card, flags, release)
        if depth := len(acceptance_by_position(self.run.info) or ()):
            method = (speculative_config(stated) or {}).get("method") or ("mtp" if guess.model.mtp_layers else "ngram")
            flags = flags.override(["-sc.method", str(method), "-sc.num_speculative_tokens", str(depth)])
        if guess.layout.state_groups and reported.blocks and reported.blocks < guess.max_num_seqs:
            flags = flags.override(f"--max-num-seqs {min(reported.blocks, max(16, self.run.info.agents))}")
        return flags

    def _doubts(self, as_it_ran: Server, server: Server) -> Iterator[Caveat]:
        reported, engine = self.reported, as_it_ran.engine
        if self.version and self.version != server.release.asked_for:
            yield Caveat(
                Kind.OTHER_RELEASE,
                f"{self.folder} ran on vLLM {self.version}, and is simulated by the rules of {server.release}.",
            )
        yield from self.if_fitted
        if reported.args is None and not self.run.info.is_diagnosis:
            method = as_it_ran.drafter.method
            yield Caveat(
                Kind.ASSUMED,
                f"{self.folder} did not record its vLLM flags. Its cache settings come from its metrics, and these "
                f"are assumed: {f'drafts by {method}, ' if method else ''}{server.engine.token_budget:,} tokens "
                f"and {server.max_num_seqs} sequences a step, default CUDA graphs.",
                "Give the real flags after `--`.",
            )
        if reported.block_size not in (engine.block_size, None):
            yield Caveat(
                Kind.ASSUMED,
                f"{self.folder} had blocks of {reported.block_size} tokens, and this model with its flags has "
                f"{engine.block_size}.",
                "Check --model, and give the flags that are missing after `--`.",
            )
        if uncounted := sum(step.prompt_tokens is None and not step.error for step in self.run.steps):
            yield Caveat(
                Kind.ASSUMED,
                f"{uncounted} steps in {self.folder} came without usage, so their tokens are estimated from their "
                "text.",
                "Start vLLM with --enable-force-include-usage, and record again.",
            )
        if left_out := self.tasks_left_out:
            yield Caveat(
                Kind.LEFT_OUT, f"{left_out} of the tasks in {self.folder} did not complete there, and are left out."
            )


def open_recorded_run(folder: Path, *, several_engines: bool = False) -> RecordedRun:
    recording = RecordedRun(folder, read_run(folder, or_diagnosis=True))
    if (engines := recording.run.info.server.engines) > 1 and not several_engines:
        raise InputError(f"{folder} ran on {engines} engines, and this needs a run on one.")
    if reason := wrong_parser(recording.run):
        raise InputError(f"{folder} does not show what its tasks take. {reason}")
    if not recording.tasks:
        raise InputError(f"{folder} holds no completed task in its workload.jsonl, so there is nothing to replay.")
    return recording


def _as_counted(run: Run) -> list[TaskShape]:
    """A window's sessions were saved before any was sent, so the lengths of their texts are estimates."""
    sizes = [(step.work.prompt_tokens, step.prompt_tokens) for step in run.steps if step.work and step.prompt_tokens]
    scale = sum(counted for _, counted in sizes) / max(1, sum(planned for planned, _ in sizes))
    if not sizes or abs(scale - 1) < TOLERANCE:
        return run.workload

    def stretched(steps: Sequence[StepShape]) -> tuple[StepShape, ...]:
        return tuple(
            msgspec.structs.replace(
                step,
                prompt=tuple(Segment(name, round(tokens * scale)) for name, tokens in step.prompt),
                subagents=tuple(map(stretched, step.subagents)),
            )
            for step in steps
        )

    return [msgspec.structs.replace(shape, steps=stretched(shape.steps)) for shape in run.workload]


def _family_of(name: object) -> str | None:
    return method.family if (method := method_named(name)) else None


def _sets_rates(flags: Flags) -> bool:
    return any(key.startswith("synthetic") for key in speculative_config(flags) or ())


def _overridden(own: Flags, overrides: str | Sequence[str]) -> Flags:
    """Take away what would outrank or contradict the new flags."""
    new = Flags.parse(overrides)
    for rank, name in enumerate(_POOL_FLAGS):
        if name in new:
            own = own.without(*_POOL_FLAGS[:rank])
    if not any(name in new for name in SPECULATION_FLAGS) or not (config := speculative_config(own)):
        return own.override(overrides)
    changed = speculative_config(new) or {}
    if changed.keys() & {"method", "num_speculative_tokens"}:
        config = {key: value for key, value in config.items() if "synthetic" not in f"{key}{value}"}
    kept = {key: value for key, value in config.items() if key not in changed}
    return own.without(*SPECULATION_FLAGS).override(["-sc", json.dumps(kept)]).override(overrides)
