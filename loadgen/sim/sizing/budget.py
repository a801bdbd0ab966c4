"""What a GPU's memory goes to besides the weights. vLLM measures it as it starts, so here it is an estimate."""

from dataclasses import dataclass

from loadgen.sim.engine.groups import StateGroup
from loadgen.sim.sizing.cache_layout import CacheLayout
from loadgen.sim.sizing.cards import Card
from loadgen.sim.sizing.graphs import Graphs
from loadgen.sim.sizing.memory import GIB, Stage
from loadgen.sim.sizing.model import Model
from loadgen.sim.sizing.state_cache import export_buffer_bytes

# The sizes are fitted to start-up logs unless marked otherwise. docs/reference/simulator.md has the errors.
RUNTIME_BYTES = 0.42 * GIB  # kernels, library workspaces and the allocator's slack
COLLECTIVE_BYTES = 1.8 * GIB  # NCCL's and the all-reduce's buffers over NVLink
PCIE_COLLECTIVE_BYTES = 0.3 * GIB  # assumed
COMPILER_SHARE = 0.85  # of the embedding, which torch.compile copies to tune its kernels on a first start

# With unified memory, vLLM measures what the whole machine has free.
HOST_BYTES = 5.7 * GIB  # assumed: taken before vLLM first looks, where idle machines showed 5.1 and 6.8
HOST_PROCESS_BYTES = 2.2 * GIB  # by which its own processes then grow

# For releases without an extensible cache. The logs are public ones, most of them from vLLM 0.19.
LOGIT_BYTES = 14  # the logits, and the copies that the sampler makes of them
GRAPH_POOL_BYTES = 0.1 * GIB  # which later releases still take without torch.compile
GRAPH_LAYER_BYTES = 2**16  # each layer in each captured size
DRAFT_TOKEN_BYTES = 0.06 * GIB  # buffers to verify each drafted position
DRAFT_MODEL_BYTES = 0.06 * GIB  # a draft layer's own buffers and graphs

# For releases with one, whose logs give each part. Ours are of vLLM 0.36 on an H100, with Triton's recurrent prefill.
CONTEXT_BYTES = 0.5 * GIB  # assumed: CUDA's own, which is gone before vLLM first looks
H100_CONTEXT_BYTES, H100_RUNTIME_BYTES = 0.77 * GIB, 1.13 * GIB  # measured, and fitted. Both grow with the card
WARM_LOGIT_BYTES = 6.6
CHUNKED_PREFILL_SHARE = 15 / 8  # a recurrence's prefill holds 15 copies of its values at its peak, not 8
WARM_GRAPH_LAYER_BYTES = 384 * 2**10
WARM_GRAPH_PART_BYTES = 80 * 2**10  # more for a recurrence, and for experts

# vLLM's own.
_USUAL_UTILIZATION = 0.92
_LEAST_MARGIN_BYTES, _MARGIN_SHARE = GIB, 0.75  # the latter of the peak
_PROMPT_LOGPROBS_CHUNK = 1024  # tokens


def is_extensible(model: Model) -> bool:
    """Whether vLLM sizes the cache after warm-up, from the memory that is then free."""
    settings = model.settings
    wanted = model.release.sizing.extensible_cache and settings.enable_extensible_kv_cache is not False
    stated = settings.kv_cache_memory_bytes or settings.num_gpu_blocks_override
    return wanted and not stated and settings.kv_connector != "LMCacheMPConnector"


def utilization(model: Model) -> float:
    default = model.release.table.flags["gpu-memory-utilization"].default
    return model.settings.gpu_memory_utilization or float(
        default or (1 if is_extensible(model) else _USUAL_UTILIZATION)
    )


@dataclass(frozen=True)
class Budget:
    """How one GPU's share of its memory is spent, in bytes."""

    weights: float
    overhead: float
    free: float  # for the KV cache
    given_up: float = 0  # by which warm-up trims an extensible cache's first size


@dataclass(frozen=True)
class Overhead:
    """Of one stage's GPU, with a server's graphs and batch limits."""

    stage: Stage
    card: Card
    graphs: Graphs
    max_num_seqs: int
    token_budget: int
    layout: CacheLayout

    def budget(self) -> Budget:
        model, weights = self.stage.model, self.stage.weight_bytes
        total = self.card.memory_gib * GIB
        claimed = total * utilization(model)
        terms = self._warm_terms if model.release.sizing.extensible_cache else self._profiled_terms
        held, peak, graphs = terms()
        held += HOST_PROCESS_BYTES * self.card.unified
        if not is_extensible(model):
            overhead = held + peak + graphs * model.settings.environment.memory_profiler_estimate_cudagraphs
            return Budget(weights, overhead, claimed - weights - overhead)
        profiled = claimed - weights - held - peak
        warm_peak, growth = self._warm_up_bytes(profiled)
        margin = max(_LEAST_MARGIN_BYTES, _MARGIN_SHARE * max(peak, warm_peak))
        context = HOST_BYTES if self.card.unified else H100_CONTEXT_BYTES if self._is_like_h100 else CONTEXT_BYTES
        free = min(claimed, total - context - margin) - weights - held - graphs - max(peak, warm_peak, growth)
        return Budget(weights, claimed - weights - free, free, profiled - free)

    def _profiled_terms(self) -> tuple[float, float, float]:
        """What stays, the peak of the profiling step, and the CUDA graphs."""
        stage, drafter, sizes = self.stage, self.stage.drafter, self.graphs.sizes
        drafting = drafter.tokens * DRAFT_TOKEN_BYTES + bool(drafter.stack) * DRAFT_MODEL_BYTES
        held = RUNTIME_BYTES + self._workspace_bytes + drafting * stage.is_last
        graphs = bool(sizes) * GRAPH_POOL_BYTES + len(sizes) * len(stage.span) * GRAPH_LAYER_BYTES
        return held, self._peak_bytes(stage.model.activation_bytes, LOGIT_BYTES), graphs

    def _warm_terms(self) -> tuple[float, float, float]:
        """The same three. Profiling skips attention and recurrences, so its peak is less than a real step's."""
        stage, model, graphs = self.stage, self.stage.model, self.graphs
        token_counts = 4 * self.max_num_seqs * model.keys.vocab_size * stage.is_last  # for the sampler's penalties
        exported = export_buffer_bytes(
            model, self.card.generation, self.layout.groups[0].block_size, self.max_num_seqs, self.token_budget
        )
        runtime = H100_RUNTIME_BYTES if self._is_like_h100 else RUNTIME_BYTES
        held = runtime + self._workspace_bytes + token_counts + exported + self._draft_input_bytes / 2
        parts = sum(bool(layer.recurrence) + bool(layer.experts) for layer in stage.layers)
        one_size = len(stage.span) * WARM_GRAPH_LAYER_BYTES + parts * WARM_GRAPH_PART_BYTES
        captured = len(graphs.sizes) * one_size * (graphs.whole_decodes + graphs.piecewise) / 2
        if graphs.sizes:
            captured += max(graphs.sizes) * model.activation_bytes + GRAPH_POOL_BYTES * (not graphs.compiled)
        return held, self._peak_bytes(model.activation_bytes - model.recurrence_bytes, WARM_LOGIT_BYTES), captured

    def _warm_up_bytes(self, cache_bytes: float) -> tuple[float, float]:
        """The peak of warm-up's full steps, and how far torch's allocator grows in them.

        One step has as many prompts as the cache's first size holds, each with a first and a last state. Another has
        one long prompt and its logprobs, which fit into none of the allocator's freed segments.
        """
        model, tokens = self.stage.model, self.token_budget
        step = tokens * model.activation_bytes
        blocks = sum(1 + (each.scratch_blocks if isinstance(each, StateGroup) else 0) for each in self.layout.groups)
        prompts = min(self.max_num_seqs, max(0, cache_bytes) // max(1, blocks * self.layout.block_bytes))
        spread = tokens * model.recurrence_bytes * CHUNKED_PREFILL_SHARE + prompts * self._prompt_state_bytes
        logits = min(tokens, _PROMPT_LOGPROBS_CHUNK) * model.keys.vocab_size * model.value_bytes * self.stage.is_last
        return max(step, spread, logits), step + logits + self._draft_input_bytes

    def _peak_bytes(self, token_bytes: float, logit_bytes: float) -> float:
        """The image encoder, the compiler, the forward pass and the sampler do not peak together.

        Profiling samples one token for each sequence, however many drafts a real step verifies.
        """
        stage, model = self.stage, self.stage.model
        sampled = min(self.token_budget, self.max_num_seqs) * stage.is_last
        profiles_compiler = self.graphs.compiled and model.release.sizing.compiler_in_peak
        compiles_embedding = profiles_compiler and stage.is_first and not model.takes_images
        return max(
            self.token_budget * token_bytes,
            sampled * model.keys.vocab_size * logit_bytes,
            self._encoder_bytes,
            COMPILER_SHARE * model.lm_head.parameters * model.value_bytes * compiles_embedding,
        )

    @property
    def _is_like_h100(self) -> bool:
        return self.card.generation in ("hopper", "blackwell")

    @property
    def _workspace_bytes(self) -> float:
        """The experts', and that of the links between GPUs."""
        model = self.stage.model
        per_token = max((layer.experts.per_token for layer in self.stage.layers if layer.experts), default=0)
        size: float = 2 * self.token_budget * per_token * model.hidden_size * model.value_bytes
        if model.parallelism.tensor > 1 or (per_token and model.parallelism.data > 1):
            size += COLLECTIVE_BYTES if self.card.has_nvlink else PCIE_COLLECTIVE_BYTES
        return size

    @property
    def _prompt_state_bytes(self) -> int:
        """One layer's state as it is cached, and again in float32, as a prefill kernel returns it."""
        state = next((layer.recurrence for layer in self.stage.layers if layer.recurrence), None)
        return state.matrix_bytes + 4 * state.heads * state.key_size * state.value_size if state else 0

    @property
    def _draft_input_bytes(self) -> int:
        """A draft head joins each token's hidden state to its embedding."""
        stage, model = self.stage, self.stage.model
        return (
            4 * self.token_budget * model.hidden_size * model.value_bytes * bool(stage.drafter.stack and stage.is_last)
        )

    @property
    def _encoder_bytes(self) -> float:
        """vLLM encodes as many images as fill a step, or one of the largest if that is more."""
        model, tower = self.stage.model, self.stage.model.keys.vision_config
        if not (model.takes_images and self.stage.is_first) or model.settings.skip_mm_profiling:
            return 0
        patches = max(self.token_budget, model.family.largest_image) * model.family.patches_per_token
        return patches * (5 * tower.width + 2 * tower.inner / model.parallelism.tensor) * model.value_bytes
