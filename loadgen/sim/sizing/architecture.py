"""The keys of a config.json that set a model's size, named as Hugging Face names them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Config = dict[str, Any]
Size = Annotated[int, Meta(ge=1, le=2**31)]
Amount = Annotated[int, Meta(ge=0, le=2**31)]
Depth = Annotated[int, Meta(ge=0, le=1000)]
Mixer = Literal["full", "window", "chunked", "gated-delta", "kimi-delta", "mamba2", "none"]

SYNONYMS = {
    "torch_dtype": "dtype",
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "top_k_experts": "num_experts_per_tok",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
    "dense_intermediate_size": "intermediate_size_mlp",
    "routed_expert_hidden_size": "moe_latent_size",
    "interleave_moe_layer_step": "decoder_sparse_step",
    "num_nextn_predict_layers": "mtp_num_hidden_layers",
    "mamba_ssm_cache_dtype": "mamba_ssm_dtype",
    "layers_block_type": "layer_types",
    "vt_num_hidden_layers": "num_hidden_layers",
    "vt_hidden_size": "hidden_size",
    "vt_intermediate_size": "intermediate_size",
    "conf_num_hidden_layers": "num_hidden_layers",
    "depth": "num_hidden_layers",
}


class Tower(Struct, kw_only=True, frozen=True):
    """An encoder of images or sound."""

    num_hidden_layers: Depth = 0
    embed_dim: Amount = 0
    hidden_size: Amount = 0
    intermediate_size: Amount = 0

    @property
    def width(self) -> int:
        return self.embed_dim or self.hidden_size

    @property
    def inner(self) -> int:
        return self.intermediate_size or 4 * self.width


class Rope(Struct, kw_only=True, frozen=True):
    rope_type: str | None = None
    type: str | None = None  # its older name
    factor: Annotated[float, Meta(gt=0, le=2**20)] | None = None

    @property
    def kind(self) -> str | None:
        return self.rope_type or self.type


class KimiDelta(Struct, kw_only=True, frozen=True):
    kda_layers: list[int]  # counted from 1
    num_heads: Size
    head_dim: Size
    short_conv_kernel_size: Size = 4
    use_full_rank_gate: bool = False
    gate_lower_bound: float | None = None


class SparseBlocks(Struct, kw_only=True, frozen=True):
    """MiniMax M3's attention to the best blocks."""

    sparse_attention_freq: list[int]  # 0 for a layer that attends to everything
    sparse_topk_blocks: Size = 16
    sparse_block_size: Size = 128
    sparse_index_dim: Size = 128


class SearchedPart(Struct, kw_only=True, frozen=True):
    """The attention or the MLP of one layer in the Nemotrons that were searched out of Llama."""

    no_op: bool = False
    n_heads_in_group: Size | None = None
    ffn_mult: Annotated[float, Meta(ge=0, le=1000)] | None = None
    intermediate_size: Amount | None = None


class OwnHeads(Struct, kw_only=True, frozen=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Architecture(Struct, kw_only=True, frozen=True):
    """The language model's keys. A family's rule changes some of them for each layer."""

    model_type: str = ""
    dtype: str = "bfloat16"
    num_hidden_layers: Annotated[int, Meta(ge=1, le=1000)]
    hidden_size: Size
    vocab_size: Size
    draft_vocab_size: Size | None = None  # of an EAGLE-3 head
    tie_word_embeddings: bool = False
    max_position_embeddings: Size = 2048
    original_max_position_embeddings: Size | None = None
    rope_scaling: Rope | None = None
    rope_parameters: Rope = Rope()
    vision_config: Tower = Tower()
    audio_config: Tower = Tower()
    mtp_num_hidden_layers: Depth = 0

    # What a layer is made of. No config has these three: the family's rule sets them.
    mixer: Mixer = "full"
    mlp: Literal["dense", "experts", "none"] = "dense"
    borrows_cache: bool = False

    layer_types: list[str] = []
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    attn_output_gate: bool = False
    sliding_window: Amount = 0
    use_sliding_window: bool = True
    sliding_window_pattern: Size | None = None
    max_window_layers: Amount = 0
    attention_chunk_size: Amount = 0
    no_rope_layers: list[int] = []
    no_rope_layer_interval: Size = 4

    global_head_dim: Size | None = None  # Gemma 3n and 4
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, OwnHeads] = {}  # how newer files state the two above
    attention_k_eq_v: bool = False
    use_bidirectional_attention: str | bool = False
    num_kv_shared_layers: Depth = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Amount = 0
    vocab_size_per_layer_input: Amount = 0

    kv_lora_rank: Amount = 0  # latent attention
    q_lora_rank: Amount = 0
    qk_rope_head_dim: Amount = 64
    qk_nope_head_dim: Amount = 128
    v_head_dim: Amount = 128
    mla_use_output_gate: bool = False

    index_topk: Amount = 0  # sparse attention
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk_freq: Size = 1
    index_skip_topk_offset: Amount = 2
    index_topk_pattern: str | list[str] = ""
    sparse_attention_config: SparseBlocks = SparseBlocks(sparse_attention_freq=[])

    compress_ratios: list[Literal[0, 1, 4, 128]] = []  # DeepSeek V4
    o_groups: Size = 8
    o_lora_rank: Size = 1024
    expert_dtype: str | None = None

    full_attention_interval: Size = 4  # GatedDeltaNet
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4
    mamba_ssm_dtype: str | None = None
    linear_attn_config: KimiDelta | None = None

    hybrid_override_pattern: str = ""  # Mamba 2
    mtp_hybrid_override_pattern: str = "*E"
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    ssm_state_size: Size = 128
    n_groups: Size = 8
    conv_kernel: Size = 4

    intermediate_size: Amount = 0
    intermediate_size_mlp: Amount = 0
    num_experts: Amount = 0
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Amount = 0
    moe_latent_size: Amount = 0  # the experts work on a narrower copy of the hidden state
    shared_expert_intermediate_size: Amount = 0
    n_shared_experts: Amount = 0
    first_k_dense_replace: Amount = 0
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] = []
    moe_layers: list[int] | None = None
    moe_layer_freq: int | list[int] = 1
    block_configs: list[dict[str, SearchedPart]] = []

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def window(self) -> int:
        return self.sliding_window if self.use_sliding_window else 0
