"""Controls: a server started again with another's KV size, so that memory can be told from everything else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

from loadgen.core.records import ServerInfo
from loadgen.core.vllm.draft_methods import method_named
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.kv_pool import KvPool
from loadgen.core.vllm.server_settings import read_settings, speculative_config
from loadgen.core.warnings import Caveat, Kind
from loadgen.study.arms import CONTROL_PREFIXES, Arm
from loadgen.study.results import Role

BLOCKS_FLAG = "num-gpu-blocks-override"
SEQUENCES_FLAG = "max-num-seqs"
DEFAULT_SEQUENCES = (256, 1024)  # vLLM chooses by the card
SMALLEST_CUT = 0.01  # two launches of one server can differ by less
# Only these are read, since a real server may have others whose values the simulator would refuse.
_IN_FLIGHT_FLAGS = ("max-num-batched-tokens", "pipeline-parallel-size", "async-scheduling", "async-scheduling-depth")


@dataclass
class Controls:
    arms: list[Arm] = field(default_factory=list)  # identical ones stand once
    names: dict[tuple[str, Role], str] = field(default_factory=dict)  # by candidate and role
    warnings: list[Caveat] = field(default_factory=list)

    def forgo(self, cause: str, cure: str = "") -> None:
        self.warnings.append(Caveat(Kind.NO_CONTROL, cause, cure))

    def add(self, candidate: Arm, control: Arm, existing: Sequence[Arm]) -> None:
        twins = (arm for arm in (*existing, *self.arms) if arm.work == control.work)
        if (twin := next(twins, None)) is None:
            self.arms.append(twin := control)
        self.names[candidate.name, control.role] = twin.name


def plan_controls(arms: Sequence[Arm], servers: Mapping[str, ServerInfo], *, cut: bool, reverse: bool) -> Controls:
    """`servers` is what each arm's server reported, for those that started."""
    controls, by_name = Controls(), {arm.name: arm for arm in arms}
    for candidate in arms:
        if not (cut or reverse) or candidate.name not in servers or candidate.baseline not in servers:
            continue
        baseline = by_name[str(candidate.baseline)]
        if candidate.deployment != baseline.deployment:
            continue
        ours, theirs = KvPool.reported_by(servers[baseline.name]), KvPool.reported_by(servers[candidate.name])
        if ours is None or theirs is None:
            controls.forgo(f"{candidate.name} has no control: a server's metrics did not give its KV size.")
            continue
        if ours.has_several_groups and candidate.release != baseline.release:
            continue  # two releases count the tokens of such a cache in different ways
        if ours.has_several_groups and not ours.has_states and _in_flight(baseline) != _in_flight(candidate):
            controls.forgo(
                f"{candidate.name} has no control: vLLM's KV size for a sliding-window model depends on the tokens in "
                f"flight, and {baseline.name} has other ones.",
                "Give both the same --max-num-batched-tokens and --no-async-scheduling.",
            )
            continue
        large, small = ours.at_context(theirs.context).tokens, theirs.tokens
        if small > (1 - SMALLEST_CUT) * large:
            continue
        kinds: list[tuple[Role, Arm, KvPool, int]] = [
            ("control", baseline, ours, small),
            ("reverse_control", candidate, theirs, large),
        ]
        for role, model, pool, tokens in compress(kinds, (cut, reverse)):
            if model.url:
                controls.forgo(
                    f"{candidate.name} has no {role.replace('_', ' ')}: {model.name} was already up, so it cannot be "
                    "started again with another KV size.",
                    "Give it flags in place of its url.",
                )
            else:
                controls.add(candidate, _control(candidate, role, model, pool, theirs.context, tokens), arms)
    return controls


def resized(control: Arm, reported: ServerInfo) -> Arm | None:
    """The control with the right block count, if its server's own report shows that it has another."""
    if control.most_kv_tokens is None or control.flags is None or (pool := KvPool.reported_by(reported)) is None:
        return None
    blocks = pool.most_blocks_within(control.most_kv_tokens)
    return None if blocks == pool.blocks else replace(control, flags=_with_blocks(control.flags, pool, blocks))


def _in_flight(arm: Arm) -> tuple[int | None, int]:
    """The tokens of a step, and how many steps are scheduled and not yet done."""
    flags = arm.flags or Flags()
    method = method_named((speculative_config(flags) or {}).get("method"), arm.release)
    settings = read_settings(Flags({name: flags.values[name] for name in _IN_FLIGHT_FLAGS if name in flags}))
    return settings.max_num_batched_tokens, settings.steps_in_flight(method)


def _control(candidate: Arm, role: Role, model: Arm, pool: KvPool, context: int, tokens: int) -> Arm:
    flags = model.flags or Flags()
    if context != pool.context:
        flags = flags.override(["--max-model-len", str(context)])
    return replace(
        model,
        name=CONTROL_PREFIXES[role] + candidate.name,
        label=f"{role.replace('_', ' ')} for {candidate.label}",
        role=role,
        baseline=None,
        flags=_with_blocks(flags, pool, pool.at_context(context).most_blocks_within(tokens)),
        most_kv_tokens=tokens,
    )


def _with_blocks(flags: Flags, pool: KvPool, blocks: int) -> Flags:
    """A hybrid does not start with more sequences than blocks, and could never run that many. `pool` did start."""
    stated = flags.text(SEQUENCES_FLAG) or ""
    possible = [int(stated)] if stated.isdecimal() else DEFAULT_SEQUENCES
    if pool.has_states and any(blocks < sequences <= pool.blocks for sequences in possible):
        flags = flags.override([f"--{SEQUENCES_FLAG}", str(blocks)])
    return flags.override([f"--{BLOCKS_FLAG}", str(blocks)])
