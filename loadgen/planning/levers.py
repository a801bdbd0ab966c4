"""What a plan may change of the user's server, and what it may only put a price on."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import replace
from math import ceil, inf
from typing import NamedTuple

from loadgen.core.vllm.releases.release import NEWEST
from loadgen.core.vllm.server_settings import speculative_config
from loadgen.planning.candidate import (
    NO_SPECULATION,
    SPECULATION,
    USUAL_SEQUENCES,
    Candidate,
    power_of_two,
    safe_context,
)
from loadgen.planning.capacity import NEARLY_FULL, Trial
from loadgen.planning.question import Question, left_out_at
from loadgen.planning.speculations import with_speculation
from loadgen.sim.engine.groups import FullGroup
from loadgen.sim.sizing.attention_kernel import BACKENDS
from loadgen.sim.sizing.server import Server
from loadgen.sim.timing.thread_blocks import walks_from

GPUS, CACHE_TYPE, CONTEXT, SEQUENCES = "tensor-parallel-size", "kv-cache-dtype", "max-model-len", "max-num-seqs"
OFFLOAD, BACKEND, EXPERTS = "kv-offloading-size", "attention-backend", "enable-expert-parallel"
SHARED_CHECKPOINT, REPLAY = "enable-mamba-shared-prefix-checkpoint", "use-replayssm"

USUAL_WIDTHS = (1, 2, 4, 8)  # of tensor parallelism
USUAL_HOST_GIB = 64
DEEPEST_DRAFT = 5
MATCH_UNITS = (64, 16)  # some kernels can save a state from inside a prefill only at multiples of the first
TOKEN_BUDGETS = (512, 1024, 2048, 4096, 8192, 16384, 32768)
SHORT_PROMPT = 16_000
LEAST_SHORTENED = 16_384  # no agent works in less context
OTHER_ANSWERS = "if other answers are acceptable"


class Lever(NamedTuple):
    name: str
    values: tuple[str, ...]  # those worth trying from here, each as it is typed
    needs: str | None = None  # the user's consent or hardware, without which it is only priced
    suits_drafts: bool = False  # drafts may lose without its first value, and it may gain nothing without them
    large: bool = False  # the answer says what it is worth, even where that is nothing


class Offer(NamedTuple):
    """A change to the advised server that is priced, and not made."""

    lever: str
    candidate: Candidate
    needs: str | None


def moves_from(at: Trial, question: Question) -> Iterator[Candidate]:
    """One change away. A line without speculation gets none here."""
    candidate = at.candidate
    for lever in levers_at(at, question):
        if lever.needs is None:
            yield from (turned(candidate, lever.name, value) for value in lever.values)
    yield from (candidate.without(name) for name in candidate.changes if name != SPECULATION)
    drafter = candidate.server.drafter
    if drafter.tokens and SPECULATION in candidate.changes:
        others = {name.partition("-")[0]: name for name in question.speculations if name != NO_SPECULATION}
        names = [name for method, name in others.items() if method != drafter.method]
        depths = question.sweep.speculation or [f"{drafter.method}-{each + 1}" for each in range(DEEPEST_DRAFT)]
        near = [f"{drafter.method}-{depth}" for depth in (drafter.tokens - 1, drafter.tokens + 1)]
        names += [name for name in near if name in depths and not drafter.kind.is_lookup]
        yield from (with_speculation(candidate, name) for name in names)
        if near[-1] in names:  # the deeper the drafts, the more those flags are worth
            yield helped(with_speculation(candidate, near[-1]), at, question)


def helped(drafting: Candidate, at: Trial, question: Question) -> Candidate:
    """With every flag that suits drafts, and that vLLM takes beside the others."""
    for lever in levers_at(at, question):
        if lever.suits_drafts and lever.name not in drafting.changes:
            other = turned(drafting, lever.name, lever.values[0])
            drafting = drafting if other.refusal and not drafting.refusal else other
    return drafting


def turned(candidate: Candidate, lever: str, value: str) -> Candidate:
    """Offload fails an assertion of vLLM's own beside a shared checkpoint, and is not modelled beside ReplaySSM."""
    if lever == OFFLOAD:
        candidate = candidate.without(SHARED_CHECKPOINT).without(REPLAY)
    return candidate.changed(lever, value)


def levers_at(at: Trial, question: Question) -> Iterator[Lever]:
    """Those that can matter to this server at this load, and that the user left unsaid."""
    yield from named_levers(question)
    own = at.candidate.setup
    for lever in _levers(at, question) if question.sweep.search else ():
        is_open = lever.name not in own.flags and own.release.takes(lever.name)
        if is_open and lever.values:
            yield lever._replace(needs=None) if lever.needs == OTHER_ANSWERS and question.sweep.allow_lossy else lever


def named_levers(question: Question) -> list[Lever]:
    named = ((GPUS, sorted(question.sweep.tensor_parallel)), (CACHE_TYPE, question.sweep.kv_dtypes))
    return [Lever(name, _typed(name, *values)) for name, values in named if values]


def _levers(at: Trial, question: Question) -> Iterator[Lever]:
    yield from _scheduling(at)
    yield from _prefix_cache(at.candidate.server)
    yield from _memory(at, question)
    yield from _parallelism(at, question)
    server, own = at.candidate.server, at.candidate.setup.draft()
    is_stated = own.model.settings.attention_backend or own.model.settings.flash_attn_version
    if not is_stated and walks_from(own.kernel) < inf:  # FlashAttention 2 and Triton may not split a long context
        others = (name for name in BACKENDS if name not in (own.kernel.backend, server.kernel.backend))
        yield Lever(BACKEND, _typed(BACKEND, *others), suits_drafts=True, large=True)


def _scheduling(at: Trial) -> Iterator[Lever]:
    server = at.candidate.server
    agents = ceil(at.load / (server.engines * at.candidate.deployment.replicas))
    budget, sequences = server.engine.token_budget, server.max_num_seqs
    if at.counts_people and at.strain < 0.5:  # memory holds them back, and no request waits for its turn
        return
    budgets = _either_side(budget, TOKEN_BUDGETS)
    if (at.summary.prompt_tokens or 0) < SHORT_PROMPT * at.summary.steps:
        budgets.append(TOKEN_BUDGETS[0])  # keeps every step within a CUDA graph
    if at.crowded and budget > TOKEN_BUDGETS[2]:
        budgets.append(TOKEN_BUDGETS[2])  # leaves more memory to the cache
    yield Lever("max-num-batched-tokens", _typed("max-num-batched-tokens", *budgets))
    caps = [power_of_two(agents)] if at.crowded or agents > sequences else []
    is_short = at.fill > NEARLY_FULL or bool(at.summary.preemptions)
    if not is_short and sequences < USUAL_SEQUENCES:  # more of them bring larger CUDA graphs
        caps += [2 * sequences, min(8 * sequences, USUAL_SEQUENCES)]
    if is_short and not at.counts_people:
        rungs = sorted({max(1, agents * quarters // 4) for quarters in (1, 2, 3, 4)})
        caps += _either_side(sequences, rungs) if sequences <= agents else rungs[-3:]
    yield Lever(SEQUENCES, _typed(SEQUENCES, *(cap for cap in caps if cap != sequences)))
    if is_short and agents > 1 and server.engine.prefix_caching:
        yield Lever("cache-aware-admission-window", _typed("cache-aware-admission-window", agents))


def _prefix_cache(server: Server) -> Iterator[Lever]:
    engine, has_states = server.engine, server.layout.state_groups > 0
    if has_states:
        yield Lever(REPLAY, (f"--{REPLAY}",), suits_drafts=True)
    if not engine.prefix_caching:
        return
    if has_states:
        units = [unit for unit in MATCH_UNITS if engine.block_size % unit == 0 < engine.block_size - unit]
        values = _typed("prefix-match-unit", *(units if engine.export_alignment else units[-1:]))
        yield Lever("prefix-match-unit", values, suits_drafts=True)
    if has_states and server.drafter.drops_block and not server.model.settings.kv_connector:
        yield Lever(SHARED_CHECKPOINT, (f"--{SHARED_CHECKPOINT}",))
    if not all(isinstance(group, FullGroup) for group in engine.groups):
        yield Lever("prefix-cache-retention-interval", _typed("prefix-cache-retention-interval", "None"))
    if server.drafter.drops_block:
        yield Lever(
            "speculative-config.disable_eagle_block_drop", ("-sc.disable_eagle_block_drop true",), OTHER_ANSWERS
        )


def _memory(at: Trial, question: Question) -> Iterator[Lever]:
    server, sweep = at.candidate.server, question.sweep
    if "kv-transfer-config" not in server.flags and server.engine.prefix_caching:
        gib = f"{sweep.host_memory or USUAL_HOST_GIB:g}"
        needs = None if sweep.host_memory else f"with {gib} GiB of host memory"
        yield Lever(OFFLOAD, _typed(OFFLOAD, gib), needs, large=True)
    if not sweep.kv_dtypes and not server.model.settings.kv_cache_dtype.startswith("fp8") and server.card.fp8:
        yield Lever(CACHE_TYPE, _typed(CACHE_TYPE, "fp8"), OTHER_ANSWERS, large=True)
    if server.layout.state_groups:
        yield Lever("mamba-ssm-cache-dtype", _typed("mamba-ssm-cache-dtype", "bfloat16"), OTHER_ANSWERS)


def _parallelism(at: Trial, question: Question) -> Iterator[Lever]:
    server, cards = at.candidate.server, at.candidate.cards
    experts, width = (
        any(layer.experts for layer in server.model.layer_counts),
        server.model.settings.tensor_parallel_size,
    )
    if experts and cards > 1:
        yield Lever(EXPERTS, (f"--{EXPERTS}",), large=True)
    needs = f"with {2 * cards} GPUs for each server"
    if not question.sweep.tensor_parallel:
        wider = [each for each in USUAL_WIDTHS if each > width][: 1 if at.within else None]
        yield Lever(GPUS, _typed(GPUS, *wider), None if question.is_of_a_fleet and not at.within else needs, large=True)
    if server.engines == 1 and cards < USUAL_WIDTHS[-1]:
        yield Lever("data-parallel-size", ("--data-parallel-size 2" + f" --{EXPERTS}" * experts,), needs, large=True)


def offers_at(at: Trial, question: Question) -> Iterator[Offer]:
    """Every large lever that the advice does not pull, and each that needs the user's word."""
    candidate, own = at.candidate, at.candidate.setup
    for lever in levers_at(at, question):
        if (lever.needs or lever.large) and candidate.changes.get(lever.name) not in lever.values:
            roomier = lever.name in (OFFLOAD, CACHE_TYPE, GPUS)  # a cap that saved memory would then be in the way
            start = candidate.without(SEQUENCES) if roomier and at.load > candidate.server.max_num_seqs else candidate
            yield Offer(lever.name, turned(start, lever.name, lever.values[0]), lever.needs)
    if not question.sweep.search:
        return
    if own.release.version != NEWEST.version:
        yield Offer("vllm", replace(candidate, setup=replace(own, release=NEWEST)), f"on {NEWEST}")
    context = power_of_two(min(candidate.context or 0, question.sessions.longest_context)) // 2
    if context >= LEAST_SHORTENED and not left_out_at(context, question.sessions):
        needs = f"if your agents compact their history at {context:,} tokens"
        yield Offer(CONTEXT, shortened(candidate, context), needs)


def shortened(candidate: Candidate, context: int) -> Candidate:
    return replace(candidate.changed(CONTEXT, *_typed(CONTEXT, context)), context=context)


def ways_to_start(yours: Candidate, question: Question) -> Iterator[Candidate]:
    """The user's flags; or else with more GPUs; or else with as much context as fits, to which agents compact."""
    for lever in named_levers(question):
        yours = yours.changed(lever.name, lever.values[0])
    is_open = question.sweep.search and GPUS not in yours.setup.flags
    widths = sorted(question.sweep.tensor_parallel) or USUAL_WIDTHS[1:] * is_open
    wider = [yours, *(yours.changed(GPUS, value) for value in _typed(GPUS, *widths))]
    yield from wider
    yield from (
        each.changed(CACHE_TYPE, value) for value in _typed(CACHE_TYPE, *question.sweep.kv_dtypes) for each in wider
    )
    for candidate in wider if not yours.setup.flags.text(CONTEXT) else ():
        if not (least := shortened(candidate, LEAST_SHORTENED)).refusal:
            context = max(LEAST_SHORTENED, power_of_two(safe_context(least.server) + 1) // 2)
            if context < (yours.context or 0) and not left_out_at(context, question.sessions):
                yield replace(candidate, context=context)


def typed_difference(new: Candidate, old: Candidate) -> list[str]:
    """The flags that `new` adds or changes, as its command has them."""
    words = []
    for lever, value in new.changes.items():
        if value and value != old.changes.get(lever) and lever != SPECULATION and not value.startswith("-sc."):
            words += shlex.split(value)
    if (drafts := speculative_config(new.flags)) and drafts != speculative_config(old.flags):
        words[:0] = ["--speculative-config", json.dumps(drafts, separators=(",", ":"))]
    return words


def _typed(name: str, *values: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(f"--{name} {value}" for value in values))


def _either_side(value: int, rungs: list[int] | tuple[int, ...]) -> list[int]:
    return [*[rung for rung in rungs if rung < value][-1:], *[rung for rung in rungs if rung > value][:1]]
