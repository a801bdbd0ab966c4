"""Finding a model's config.json, and reading the keys that the simulator needs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from loadgen.core.errors import InputError, suggest
from loadgen.core.files import decode_json, read_text
from loadgen.core.hub import download
from loadgen.sim.sizing.presets import MODELS, Config

Size = Annotated[int, Meta(ge=1, le=2**31)]
Amount = Annotated[int, Meta(ge=0, le=2**31)]
Layers = Annotated[int, Meta(ge=0, le=1000)]

_SYNONYMS = {
    "torch_dtype": "dtype",
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "top_k_experts": "num_experts_per_tok",
    "interleave_moe_layer_step": "decoder_sparse_step",
    "num_nextn_predict_layers": "mtp_num_hidden_layers",
    "compression_config": "quantization_config",
}
_NOT_MODELLED = {
    "Mamba layers": ("mamba_d_state", "ssm_state_size", "state_size", "hybrid_override_pattern", "layers_block_type"),
    "linear attention other than GatedDeltaNet": ("linear_attn_config",),
    "an encoder and a decoder": ("is_encoder_decoder",),
    "layers that share one KV cache": ("num_kv_shared_layers",),
    "compressed attention": ("compress_ratios",),
    "layers of several shapes": ("block_configs",),
}
_GEMMA_3_DEFAULTS = {  # its published configs leave these out
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
}


@dataclass(frozen=True)
class ModelConfig:
    name: str
    content: Config


class VisionTower(Struct, kw_only=True, frozen=True):
    depth: Amount = 0
    num_hidden_layers: Amount = 0
    embed_dim: Amount = 0
    hidden_size: Amount = 0
    intermediate_size: Amount = 0

    @property
    def parameters(self) -> int:
        """Those of its transformer blocks, which are nearly all."""
        width = self.embed_dim or self.hidden_size
        return (self.depth or self.num_hidden_layers) * width * (4 * width + 2 * (self.intermediate_size or 4 * width))


class Rope(Struct, kw_only=True, frozen=True):
    rope_type: str | None = None
    type: str | None = None  # its older name
    factor: Annotated[float, Meta(gt=0, le=2**20)] | None = None

    @property
    def kind(self) -> str | None:
        return self.rope_type or self.type


class Architecture(Struct, kw_only=True, frozen=True):
    """The language model's keys, named as Hugging Face names them."""

    model_type: str = ""
    dtype: str = "bfloat16"
    num_hidden_layers: Annotated[int, Meta(ge=1, le=1000)]
    hidden_size: Size
    intermediate_size: Amount = 0
    vocab_size: Size
    max_position_embeddings: Size = 2048
    original_max_position_embeddings: Size | None = None
    tie_word_embeddings: bool = False
    rope_scaling: Rope | None = None
    rope_parameters: Rope = Rope()
    quantization_config: dict[str, Any] = {}
    vision_config: VisionTower = VisionTower()
    mtp_num_hidden_layers: Layers | None = None

    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    sliding_window: Amount = 0
    use_sliding_window: bool = True
    attention_chunk_size: Amount = 0
    index_topk: Amount = 0  # sparse attention

    kv_lora_rank: Amount = 0  # multi-head latent attention
    q_lora_rank: Amount = 0
    qk_rope_head_dim: Amount = 0
    qk_nope_head_dim: Amount = 0
    v_head_dim: Amount = 0

    layer_types: list[str] = []  # GatedDeltaNet hybrids
    full_attention_interval: Size = 4
    linear_num_key_heads: Amount = 0
    linear_num_value_heads: Amount = 0
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4
    mamba_ssm_dtype: str | None = None

    num_experts: Amount = 0
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Amount = 0
    shared_expert_intermediate_size: Amount = 0
    n_shared_experts: Amount = 0
    first_k_dense_replace: Amount = 0
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] = []


def load_model(name: str | Path) -> ModelConfig:
    """A preset, a config.json, its folder or a Hugging Face id."""
    name = str(name)
    if name.lower() in MODELS:
        return ModelConfig(name.lower(), MODELS[name.lower()])
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and path.suffix != ".json":
        if name.count("/") != 1 or name.startswith(("/", ".", "~")):
            raise InputError(f"--model {name} is no preset, file, folder or Hugging Face id. {suggest(name, MODELS)}")
        path = download("--model", name, "config.json")
    return ModelConfig(name, decode_json(read_text(path), Config, str(path)))


def read_architecture(model: ModelConfig, overrides: Config) -> Architecture:
    """`overrides` is --hf-overrides. A multimodal model keeps its language model's keys in `text_config`."""
    content: Config = {}
    for source in (model.content, overrides):
        for level in (source, source.get("text_config")):
            if isinstance(level, dict):
                content |= {_SYNONYMS.get(key, key): value for key, value in level.items() if value is not None}
    for feature, keys in _NOT_MODELLED.items():
        for key in filter(content.get, keys):
            raise InputError(f"{model.name} has {feature} ({key} in its config), which the simulator does not model.")
    if not content.get("num_experts"):
        for key in filter(content.get, ("moe_intermediate_size", "moe_num_experts", "num_experts_per_tok")):
            raise InputError(f"{model.name} has experts ({key} in its config) in a form that is not modelled.")
    try:
        return msgspec.convert(_with_family_rules(content), Architecture, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{model.name} is not the config of a decoder that can be simulated: {error}.") from error


def _with_family_rules(content: Config) -> Config:
    """Add what a family's code knows and its configs do not say."""
    family, inner = str(content.get("model_type")), content.get("intermediate_size", 0)
    if family.startswith("gemma"):
        content = {"tie_word_embeddings": True} | (_GEMMA_3_DEFAULTS if "gemma3" in family else {}) | content
    if family.startswith(("gemma4", "llama4")):
        content = content | {"shared_expert_intermediate_size": inner}
    if family.startswith("llama4"):
        content |= {"moe_intermediate_size": inner, "intermediate_size": content.get("intermediate_size_mlp", inner)}
    return content
