"""A model's shape: what its weights, its KV and its recurrent state take on one GPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.core.errors import InputError
from loadgen.core.vllm.server_settings import ServerSettings
from loadgen.sim.sizing.model_config import Architecture, ModelConfig, Rope, read_architecture
from loadgen.sim.sizing.quantization import Quantization, checkpoint_kv_dtype, read_quantization

RECURRENT = "linear_attention"
ATTENTION = "full_attention"
_WINDOWED = ("sliding_attention", "chunked_attention")
_CHECKED_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "phi3", "gemma", "glm4", "deepseek_v", "gpt_oss")
_VALUE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}


class Weights(NamedTuple):
    """The matrices of some layers, on one GPU."""

    active_parameters: float = 0  # that each token is multiplied by
    shared_bytes: float = 0  # read in every step
    expert_bytes: float = 0  # read as far as tokens are routed to them

    @property
    def bytes(self) -> float:
        return self.shared_bytes + self.expert_bytes


@dataclass(frozen=True)
class Model:
    name: str
    keys: Architecture
    settings: ServerSettings
    quantization: Quantization | None

    @cached_property
    def gpus(self) -> int:
        return self.settings.tensor_parallel_size

    @property
    def value_bytes(self) -> int:
        """vLLM serves a float32 checkpoint in 16 bits, unless told otherwise."""
        return 4 if self.settings.dtype in ("float", "float32") else 2

    @cached_property
    def layer_kinds(self) -> list[str]:
        keys = self.keys
        if keys.layer_types:
            return [ATTENTION if kind in _WINDOWED else kind for kind in keys.layer_types]
        interval = keys.full_attention_interval if keys.linear_num_value_heads else 1
        return [RECURRENT if (index + 1) % interval else ATTENTION for index in range(keys.num_hidden_layers)]

    @property
    def state_layers(self) -> int:
        return self.layer_kinds.count(RECURRENT)

    @cached_property
    def attention_layers(self) -> int:
        return self.layer_kinds.count(ATTENTION)

    @property
    def mtp_layers(self) -> int:
        stated = self.keys.mtp_num_hidden_layers
        return int(self.state_layers > 0) if stated is None else stated  # Qwen's hybrids have one without saying so

    @property
    def head_dim(self) -> int:
        return self.keys.head_dim or self.keys.hidden_size // self.keys.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.keys.num_key_value_heads or self.keys.num_attention_heads

    @cached_property
    def routed_share(self) -> float:
        return min(1, self.keys.num_experts_per_tok / self.keys.num_experts) if self.keys.num_experts else 0

    @property
    def longest_context(self) -> int:
        """vLLM takes the lengths of Gemma 3, and of YaRN and its like, to be scaled already."""
        length = self.keys.max_position_embeddings
        if self.settings.disable_sliding_window and self.window:
            length = min(length, self.window)
        if self._rope.kind in ("linear", "dynamic") and "gemma3" not in self.keys.model_type:
            return int(length * (self._rope.factor or 1))
        return length

    @property
    def default_context(self) -> int:
        short = self.keys.original_max_position_embeddings if self._rope.kind in ("longrope", "su") else None
        return short or self.longest_context

    @property
    def window(self) -> int:
        return self.keys.sliding_window if self.keys.use_sliding_window else 0

    @cached_property
    def kv_bytes(self) -> int:
        """A token in one attention layer. A latent vector is not split over GPUs."""
        size = _VALUE_BYTES.get(self.settings.kv_cache_dtype, self.value_bytes)
        if self.keys.kv_lora_rank:
            return (self.keys.kv_lora_rank + self.keys.qk_rope_head_dim) * size
        return 2 * max(1, self.kv_heads // self.gpus) * self.head_dim * size

    @cached_property
    def attention_flops(self) -> float:
        """For one token to attend to another, in one layer."""
        keys = self.keys
        latent_width = keys.qk_nope_head_dim + keys.qk_rope_head_dim + keys.v_head_dim
        return 2 * keys.num_attention_heads * (latent_width if keys.kv_lora_rank else 2 * self.head_dim) / self.gpus

    def state_bytes(self, draft_tokens: int) -> int:
        """A request in one recurrent layer: the convolution's last inputs, one more for each draft, and the matrix."""
        keys, settings = self.keys, self.settings
        conv_size = _VALUE_BYTES.get(settings.mamba_cache_dtype, self.value_bytes)
        matrix_type = (
            keys.mamba_ssm_dtype if settings.mamba_ssm_cache_dtype == "auto" else settings.mamba_ssm_cache_dtype
        )
        conv = (2 * self._state_keys + self._state_values) * (keys.linear_conv_kernel_dim - 1 + draft_tokens)
        matrix = self._state_values * keys.linear_key_head_dim
        return (conv * conv_size + matrix * _VALUE_BYTES.get(matrix_type or "", conv_size)) // self.gpus

    @cached_property
    def activation_bytes(self) -> float:
        """What one token makes in one layer, between the matrices."""
        keys = self.keys
        experts = keys.num_experts_per_tok * (keys.moe_intermediate_size or keys.intermediate_size)
        inner = 3 * (experts if keys.num_experts else keys.intermediate_size) + 8 * self._state_values
        return (4 * keys.hidden_size + inner / self.gpus) * self.value_bytes

    @cached_property
    def body(self) -> Weights:
        layers = enumerate(self.layer_kinds)
        return self._weigh(
            (f"model.layers.{index}.{name}", size)
            for index, kind in layers
            for name, size in self._matrices(kind, self._is_sparse(index))
        )

    def draft_layer(self, method: str) -> Weights:
        """One layer like the model's own, behind a matrix that joins a hidden state to an embedding."""
        joiner = ("fc", 2 * self.keys.hidden_size**2)
        matrices = [joiner, *self._matrices(ATTENTION, sparse=self.keys.num_experts > 0 and method == "mtp")]
        if method == "mtp":
            return self._weigh((f"mtp.layers.0.{name}", size) for name, size in matrices)
        parameters = sum(size for _, size in matrices) / self.gpus
        return Weights(parameters, parameters * self.value_bytes)

    @cached_property
    def head(self) -> Weights:
        parameters = self.keys.vocab_size * self.keys.hidden_size / self.gpus
        return Weights(parameters, parameters * self.value_bytes)

    @property
    def weight_bytes(self) -> float:
        embedding = 0 if self.keys.tie_word_embeddings else self.head.bytes
        return self.body.bytes + self.head.bytes + embedding + self.vision_bytes

    @property
    def vision_bytes(self) -> float:
        """The tower is left unloaded when no image or video is allowed."""
        limits = self.settings.limit_mm_per_prompt
        if self.settings.language_model_only or (limits.get("image") == 0 and limits.get("video", 0) == 0):
            return 0
        return self.keys.vision_config.parameters * self.value_bytes / self.gpus

    @property
    def _rope(self) -> Rope:
        return self.keys.rope_scaling or self.keys.rope_parameters

    @property
    def _state_keys(self) -> int:
        return self.keys.linear_num_key_heads * self.keys.linear_key_head_dim

    @property
    def _state_values(self) -> int:
        return self.keys.linear_num_value_heads * self.keys.linear_value_head_dim

    def _is_sparse(self, index: int) -> bool:
        keys = self.keys
        dense = index < keys.first_k_dense_replace or index in keys.mlp_only_layers
        return keys.num_experts > 0 and not dense and (index + 1) % keys.decoder_sparse_step == 0

    def _matrices(self, kind: str, sparse: bool) -> Iterator[tuple[str, int]]:
        """A layer's matrices: the name by which a quantiser may have skipped each, and its parameters."""
        keys, hidden = self.keys, self.keys.hidden_size
        if kind == RECURRENT:
            yield "linear_attn.in_proj_qkv", hidden * 2 * (self._state_keys + self._state_values)
            yield "linear_attn.in_proj_a", hidden * 2 * keys.linear_num_value_heads
            yield "linear_attn.out_proj", hidden * self._state_values
        else:
            yield "self_attn.q_proj", self._attention_parameters()
        if not sparse:
            yield "mlp.down_proj", 3 * hidden * keys.intermediate_size
            return
        expert = keys.moe_intermediate_size or keys.intermediate_size
        shared = keys.shared_expert_intermediate_size or keys.n_shared_experts * expert
        yield "mlp.gate", hidden * keys.num_experts
        yield "mlp.shared_expert.down_proj", 3 * hidden * shared
        yield "mlp.experts.0.down_proj", 3 * hidden * expert * keys.num_experts

    def _attention_parameters(self) -> int:
        keys, hidden, heads = self.keys, self.keys.hidden_size, self.keys.num_attention_heads
        if not keys.kv_lora_rank:
            output_gate = heads if self.state_layers else 0
            return hidden * self.head_dim * (2 * heads + 2 * self.kv_heads + output_gate)
        width = heads * (keys.qk_nope_head_dim + keys.qk_rope_head_dim)
        query = keys.q_lora_rank * (hidden + width) or hidden * width
        latent = keys.kv_lora_rank * (hidden + heads * (keys.qk_nope_head_dim + keys.v_head_dim))
        return query + latent + hidden * (keys.qk_rope_head_dim + heads * keys.v_head_dim)

    def _weigh(self, matrices: Iterator[tuple[str, int]]) -> Weights:
        scheme = self.quantization
        active = shared = experts = 0.0
        for name, parameters in matrices:
            size = parameters * (scheme.bits / 8 if scheme and scheme.covers(name) else self.value_bytes)
            if ".experts." in name:
                active, experts = active + parameters * self.routed_share, experts + size
            else:
                active, shared = active + parameters, shared + size
        return Weights(active / self.gpus, shared / self.gpus, experts / self.gpus)


def shape_model(config: ModelConfig, settings: ServerSettings) -> Model:
    keys = read_architecture(config, settings.hf_overrides)
    if settings.kv_cache_dtype == "auto":
        stored = checkpoint_kv_dtype(keys.quantization_config, latent=keys.kv_lora_rank > 0)
        settings = replace(settings, kv_cache_dtype=stored)
    model = Model(config.name, keys, settings, read_quantization(keys.quantization_config, settings.quantization))
    for kind in sorted(set(model.layer_kinds) - {ATTENTION, RECURRENT}):
        raise InputError(f"{model.name} has layers of type {kind}, which the simulator does not model.")
    if not model.attention_layers or (model.state_layers and not keys.linear_num_value_heads):
        raise InputError(f"{model.name} is neither a transformer nor a GatedDeltaNet hybrid, so it is not modelled.")
    if not (keys.intermediate_size or keys.moe_intermediate_size) or not model.head_dim:
        raise InputError(f"The config of {model.name} gives no intermediate_size or head_dim, so it cannot be sized.")
    if settings.kv_cache_dtype not in ("auto", *_VALUE_BYTES):
        raise InputError(f"--kv-cache-dtype {settings.kv_cache_dtype} is not modelled. Use fp8 or bfloat16.")
    return model


def model_warnings(model: Model, max_model_len: int) -> Iterator[str]:
    keys = model.keys
    if 0 < (model.window or keys.attention_chunk_size) < max_model_len or "chunked_attention" in keys.layer_types:
        yield (
            f"Sliding-window attention is not modelled: every layer of {model.name} keeps its whole context here, "
            "so the real KV cache holds more tokens and long prompts run faster."
        )
    if not keys.model_type.startswith(_CHECKED_FAMILIES):
        yield f"The model type {keys.model_type or '(none)'} is not known, and is sized as if it were built like Llama."
    if keys.index_topk:
        yield "Sparse attention is not modelled: it is priced as full attention, and its index takes no memory here."
    if len(keys.quantization_config.get("config_groups") or ()) > 1:
        yield "Mixed-precision quantisation is not modelled: all quantised weights are taken at the fewest bits."
    if model.vision_bytes:
        yield (
            "The vision tower's weights are counted, but not what vLLM sets aside to encode images, so the real KV "
            "cache is smaller. --language-model-only frees both."
        )
