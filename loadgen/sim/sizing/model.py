"""A model as vLLM would load it with some flags: its layers, head and towers, each as one GPU holds it."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

from loadgen.core.errors import InputError
from loadgen.core.vllm.releases.release import NEWEST, Release
from loadgen.core.vllm.server_settings import ServerSettings
from loadgen.sim.sizing.architecture import Architecture, Rope
from loadgen.sim.sizing.cards import Generation
from loadgen.sim.sizing.families import Family, family_of, layer_keys
from loadgen.sim.sizing.layer_builder import Formats, LayerBuilder
from loadgen.sim.sizing.layers import Layer, Matrix, Parallelism
from loadgen.sim.sizing.model_config import ModelConfig, read_architecture
from loadgen.sim.sizing.quantization import checkpoint_kv_dtype, read_quantization, settle_kv_dtype

_PLAUSIBLE_INDEX = (0.55, 1.8)  # some quantised checkpoints keep the total of their 16-bit original


@dataclass(frozen=True)
class Model:
    name: str
    keys: Architecture
    settings: ServerSettings  # with the KV cache's dtype as the checkpoint and the card settle it
    builder: LayerBuilder
    layers: tuple[Layer, ...]  # of all pipeline stages
    release: Release
    stored_share: float = 1  # what the layers' tensors take in the checkpoint, over what its config makes of them

    @property
    def family(self) -> Family:
        return self.builder.family

    @property
    def parallelism(self) -> Parallelism:
        return self.builder.parallelism

    @property
    def gpus(self) -> int:
        """Of one engine."""
        return self.parallelism.tensor * self.parallelism.pipeline

    @property
    def hidden_size(self) -> int:
        return self.keys.hidden_size

    @property
    def value_bytes(self) -> int:
        return self.builder.formats.value_bytes

    @cached_property
    def layer_counts(self) -> Counter[Layer]:
        return Counter(self.layers)

    @cached_property
    def lm_head(self) -> Matrix:
        return self.builder.matrix("", ("lm_head", self.hidden_size, self.builder.split(self.keys.vocab_size)))

    @property
    def embedding_bytes(self) -> float:
        """Gemma's small models have a second embedding, with a part for each layer."""
        keys = self.keys
        per_layer = keys.hidden_size_per_layer_input * len(self.layers)
        second = per_layer * (self.builder.split(keys.vocab_size_per_layer_input) + 3 * self.hidden_size)
        return (self.lm_head.parameters + second) * self.value_bytes

    @property
    def takes_images(self) -> bool:
        """vLLM leaves the tower unloaded when no image or video is allowed."""
        stated = self.settings.limit_mm_per_prompt
        limits = {kind: each.get("count") if isinstance(each, dict) else each for kind, each in stated.items()}
        banned = limits.get("image") == 0 and limits.get("video", 0 if not self.family.largest_image else 1) == 0
        return bool(self.keys.vision_config.width) and not (self.settings.language_model_only or banned)

    @property
    def tower_bytes(self) -> float:
        """Their transformer or conformer blocks, and the projection into the language model."""
        vision, audio, settings = self.keys.vision_config, self.keys.audio_config, self.settings
        blocks = vision.num_hidden_layers * vision.width * (4 * vision.width + 2 * vision.inner)
        parameters = (blocks + 4 * vision.width * (4 * vision.width + self.hidden_size)) * self.takes_images
        if not settings.language_model_only and settings.limit_mm_per_prompt.get("audio") != 0:
            parameters += audio.num_hidden_layers * 23 * audio.width**2
        return parameters * self.value_bytes / (1 if settings.mm_encoder_tp_mode == "data" else self.parallelism.tensor)

    @cached_property
    def activation_bytes(self) -> float:
        """What one token makes in the widest layer, between the matrices."""
        return (4 * self.hidden_size + max(map(_inner_width, self.layer_counts))) * self.value_bytes

    @cached_property
    def recurrence_bytes(self) -> float:
        """A recurrence's part of that."""
        return max(map(_recurrence_width, self.layer_counts)) * self.value_bytes

    @property
    def common_window(self) -> int | None:
        """The sliding window, if every layer has it. vLLM then gives it to a drafter too."""
        windowed = all(layer.attention and layer.attention.kind == "window" for layer in self.layer_counts)
        return self.keys.window if windowed else None

    @property
    def mtp_layers(self) -> int:
        return self.keys.mtp_num_hidden_layers

    @cached_property
    def mtp_stack(self) -> tuple[Layer, ...]:
        """Like the model's last layer with attention, behind a matrix that joins a hidden state to an embedding."""
        keys, module = self.keys, self.family.mtp_module or f"layers.{len(self.layers)}"
        if self.builder.family is family_of("nemotron_h"):
            pattern = keys.mtp_hybrid_override_pattern
            changes = {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern), "layer_types": []}
            first, *others = layer_keys(self.name, msgspec.structs.replace(keys, **changes))
        else:
            last = next(
                layer for layer in layer_keys(self.name, keys)[::-1] if layer.mixer in ("full", "window", "chunked")
            )
            ratios = keys.compress_ratios and [0]
            first, others = msgspec.structs.replace(last, compress_ratios=ratios, index_n_heads=keys.index_n_heads), []
        joiner = ("eh_proj", 2 * self.hidden_size, self.hidden_size)
        return self.builder.build(first, module, (joiner,)), *(self.builder.build(each, module) for each in others)

    @property
    def longest_context(self) -> int:
        """vLLM takes the lengths of Gemma 3, and of YaRN and its like, to be scaled already."""
        length = self.keys.max_position_embeddings
        if self.settings.disable_sliding_window and self.keys.window:
            length = min(length, self.keys.window)
        if self._rope.kind in ("linear", "dynamic") and "gemma3" not in self.keys.model_type:
            return int(length * (self._rope.factor or 1))
        return length

    @property
    def default_context(self) -> int:
        short = self.keys.original_max_position_embeddings if self._rope.kind in ("longrope", "su") else None
        return short or self.longest_context

    @property
    def _rope(self) -> Rope:
        return self.keys.rope_scaling or self.keys.rope_parameters


def shape_model(
    config: ModelConfig, settings: ServerSettings, generation: Generation = "hopper", release: Release = NEWEST
) -> Model:
    """A search over flags asks for the same few shapes thousands of times, so each is built once."""
    config = config.at_revision(settings.revision)
    key = msgspec.json.encode([generation, release.version, *(getattr(settings, name) for name in _SHAPING)])
    if key not in config.shapes:
        model = _build(config, settings, generation, release)
        config.shapes[key] = replace(model, stored_share=_stored_share(config, model))
    model = config.shapes[key]
    formats = model.builder.formats
    settled = {"kv_cache_dtype": formats.kv_cache, "mamba_ssm_cache_dtype": formats.matrix_state}
    return replace(model, settings=msgspec.structs.replace(settings, **settled))  # type: ignore[no-any-return]


_SHAPING = """dtype quantization hf_overrides tensor_parallel_size pipeline_parallel_size data_parallel_size
    enable_expert_parallel kv_cache_dtype mamba_cache_dtype mamba_ssm_cache_dtype disable_sliding_window
    attention_backend""".split()  # noqa: SIM905


def _build(config: ModelConfig, settings: ServerSettings, generation: Generation, release: Release) -> Model:
    keys = read_architecture(config, settings.hf_overrides)
    quantized = config.quantization_config(settings.hf_overrides)
    kv_dtype, matrix_dtype = settings.kv_cache_dtype, settings.mamba_ssm_cache_dtype
    if kv_dtype == "auto":
        kv_dtype = checkpoint_kv_dtype(quantized, latent=keys.kv_lora_rank > 0)
    formats = Formats(
        quantization=read_quantization(quantized, settings.quantization, keys.expert_dtype),
        value_bytes=4 if settings.dtype in ("float", "float32") else 2,  # even for a checkpoint in float32
        kv_cache=settle_kv_dtype(kv_dtype, keys, generation, settings.attention_backend),
        conv_state=settings.mamba_cache_dtype,
        matrix_state=keys.mamba_ssm_dtype or "auto" if matrix_dtype == "auto" else matrix_dtype,
    )
    parallelism = Parallelism(
        settings.tensor_parallel_size,
        settings.pipeline_parallel_size,
        settings.data_parallel_size,
        settings.enable_expert_parallel,
    )
    builder = LayerBuilder(family_of(keys.model_type) or Family(), formats, parallelism)
    unwindowed = msgspec.structs.replace(keys, sliding_window=0) if settings.disable_sliding_window else keys
    layers = tuple(
        builder.build(each, f"layers.{index}") for index, each in enumerate(layer_keys(config.name, unwindowed))
    )
    if not any(layer.attention and not layer.attention.borrows_cache for layer in layers):
        raise InputError(f"{config.name} has no attention layer with a KV cache, and such a model is not modelled.")
    return Model(config.name, keys, settings, builder, layers, release)


def _stored_share(config: ModelConfig, model: Model) -> float:
    """Flags that quantise or split a model change the stored sizes as they change the estimated ones."""
    stored, overrides = config.stored, model.settings.hf_overrides
    if stored is None or "num_hidden_layers" in repr(overrides):
        return 1
    wide = model.keys.dtype == "float32" and not stored.exact
    plain = ServerSettings(dtype="float32" if wide else "auto", kv_cache_dtype="fp8", hf_overrides=overrides)
    whole = _build(config, plain, "hopper", model.release)
    estimates = {
        "towers": whole.tower_bytes,
        "mtp": sum(layer.bytes for layer in whole.mtp_stack) if whole.mtp_layers else 0,
        "head": whole.lm_head.bytes if stored.modules or not whole.keys.tie_word_embeddings else 0,
        "embedding": whole.embedding_bytes,
    }
    share = stored.layer_bytes(len(whole.layers), estimates) / sum(layer.bytes for layer in whole.layers)
    return share if (stored.exact and share > 0) or _PLAUSIBLE_INDEX[0] < share < _PLAUSIBLE_INDEX[1] else 1


def _inner_width(layer: Layer) -> float:
    """The MLP's gate, its other half and their product."""
    widths = [3 * matrix.inputs for matrix in layer.matrices if matrix.name == "mlp.down_proj"]
    if experts := layer.experts:
        widths.append(3 * experts.per_token * experts.matrices[-1].inputs)
    return sum(widths) + _recurrence_width(layer)


def _recurrence_width(layer: Layer) -> int:
    """It keeps about eight copies of its values."""
    return 8 * layer.recurrence.heads * layer.recurrence.value_size if layer.recurrence else 0
