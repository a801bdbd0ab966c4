"""Which attention backend vLLM picks for a model on a card. benchmarks/attention_exact.py holds this against vLLM."""

from typing import NamedTuple

from loadgen.core.errors import InputError, suggest
from loadgen.sim.sizing.cards import Card, Generation
from loadgen.sim.sizing.model import Model

FLASH_ATTN, FLASHINFER, TRITON_ATTN = "FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"
BACKENDS = (FLASH_ATTN, FLASHINFER, TRITON_ATTN)

_TRITON_FLASH_ATTN, _TRITON_FLASHINFER = "TRITON_FLASH_ATTN", "TRITON_FLASHINFER"
_BLOCK_SIZES = {  # the smallest that each backend's kernels take
    "FLASH_ATTN": 16,
    "FLASHINFER": 16,
    "TRITON_ATTN": 16,
    "FLASH_ATTN_MLA": 16,
    "TRITON_MLA": 16,
    "FLASHINFER_MLA": 32,
    "FLASHMLA": 64,
    "CUTLASS_MLA": 128,
    "FLASH_ATTN_MLA_SPARSE": 64,
    "FLASHINFER_MLA_SPARSE": 64,
    "FLASHMLA_SPARSE": 64,
}
_COMPRESSED_BLOCK_SIZE = 256
_FLASHINFER_HEAD_SIZES = (64, 128, 256, 512)
_FA4_FP8_HEAD_SIZES = (64, 96, 128, 192, 256)
_USUAL_HEAD_SIZE = 256  # the widest that FlashAttention 2 and 3 and FlashInfer's XQA take


class AttentionKernel(NamedTuple):
    backend: str  # as --attention-backend names it
    flash_version: int | None = None
    full_graphs_with_drafts: bool = True
    fault: str | None = None  # why vLLM would not start with it


def choose_kernel(model: Model, card: Card) -> AttentionKernel:
    """The backend that the flags name, or else the first of vLLM's priorities that suits the model."""
    needs, named = _Needs.of(model, card), (model.settings.attention_backend or "auto").upper()
    if named != "AUTO" and named not in _BLOCK_SIZES and not model.keys.compress_ratios:
        backend = model.settings.attention_backend
        raise InputError(f"--attention-backend {backend} is not modelled. {suggest(named, _BLOCK_SIZES)}")
    if model.keys.kv_lora_rank or model.keys.compress_ratios:
        return _latent(model, needs, named)
    if named != "AUTO":
        return _kernel(named, model, needs)
    if needs.mixed_heads and not needs.has_fa4:
        return _kernel(TRITON_ATTN, model, needs)
    if needs.image_prefix and needs.has_fa4 and (mixed := _beside_triton(model, needs)):
        return mixed
    flashinfer_first = needs.generation == "blackwell" and not needs.image_prefix
    order = (FLASHINFER, FLASH_ATTN) if flashinfer_first else (FLASH_ATTN, FLASHINFER)
    usual_version = 3 if needs.generation == "hopper" else 2
    if needs.generation != "blackwell" and model.settings.flash_attn_version not in (None, usual_version):
        asked_for = _kernel(FLASH_ATTN, model, needs)
        if asked_for.flash_version != usual_version:  # vLLM does not pass over a version that it cannot run
            return asked_for
    kernels = (_kernel(backend, model, needs) for backend in order)
    return next((kernel for kernel in kernels if not kernel.fault), _kernel(TRITON_ATTN, model, needs))


def least_block_size(model: Model) -> int:
    """Some backend takes any multiple of it."""
    layers = [layer.attention for layer in model.layer_counts if layer.attention]
    if layers[0].kind == "window" and layers[0].latent_size:
        return _COMPRESSED_BLOCK_SIZE
    if any(layer.indexer for layer in layers):
        return 64 if layers[0].latent_size else 128
    return 16


def kernel_block_size(kernel: AttentionKernel, model: Model, generation: Generation) -> int:
    """The smallest block that this kernel takes. FlashAttention 4 has pages of one size for some heads."""
    widest = max(layer.attention.key_size for layer in model.layer_counts if layer.attention)
    size = 64 if kernel.backend == _TRITON_FLASHINFER else _BLOCK_SIZES.get(kernel.backend, 16)
    if kernel.flash_version == 4 or kernel.backend == _TRITON_FLASH_ATTN:
        if generation == "hopper" and widest == 512 and model.settings.kv_cache_dtype.startswith("fp8"):
            size = 64
        elif generation == "blackwell" and widest == _USUAL_HEAD_SIZE and model.release.sizing.fa4_fixed_page:
            size = 128
    return max(size, least_block_size(model))


class _Needs(NamedTuple):
    generation: str
    head_sizes: frozenset[int]
    kv_dtype: str
    sinks: bool
    soft_cap: bool
    image_prefix: bool  # an image's tokens attend to each other in both directions

    @classmethod
    def of(cls, model: Model, card: Card) -> "_Needs":
        kind = model.keys.model_type
        sizes = frozenset(layer.attention.key_size for layer in model.layer_counts if layer.attention)
        both_ways = kind.removesuffix("_text") == "gemma3" or model.keys.use_bidirectional_attention == "vision"
        dtype = model.settings.kv_cache_dtype
        return cls(card.generation, sizes, dtype, kind == "gpt_oss", kind == "gemma2", both_ways and model.takes_images)

    @property
    def fp8(self) -> bool:
        return self.kv_dtype.startswith("fp8")

    @property
    def has_fa4(self) -> bool:
        return self.generation in ("hopper", "blackwell")

    @property
    def mixed_heads(self) -> bool:
        return len(self.head_sizes) > 1

    @property
    def wide(self) -> bool:
        return max(self.head_sizes) > _USUAL_HEAD_SIZE


def _kernel(backend: str, model: Model, needs: _Needs) -> AttentionKernel:
    if backend == FLASH_ATTN:
        version = _flash_version(model, needs)
        return AttentionKernel(backend, version, fault=_flash_fault(version, needs))
    if backend == FLASHINFER:
        return _flashinfer(model, needs)
    no_fp8 = needs.fp8 and needs.generation == "ampere"
    return AttentionKernel(backend, fault="Triton's kernels read no fp8 cache on an Ampere card" if no_fp8 else None)


def _flash_version(model: Model, needs: _Needs) -> int:
    stated, rules = model.settings.flash_attn_version, model.release.sizing
    version = stated or (4 if needs.mixed_heads else {"hopper": 3, "blackwell": 4}.get(needs.generation, 2))
    if version == 3 and needs.generation.startswith("blackwell"):
        version = 4 if needs.has_fa4 else 2
    if version == 3 and needs.generation == "hopper":
        reads_fp8 = needs.fp8 and not (stated or needs.soft_cap) and max(needs.head_sizes) in _FA4_FP8_HEAD_SIZES
        return 4 if needs.wide or (reads_fp8 and rules.fa4_reads_fp8_on_hopper) else 3
    has_fixed_page = rules.fa4_fixed_page and _USUAL_HEAD_SIZE in needs.head_sizes
    falls_back = has_fixed_page and (needs.soft_cap or needs.fp8 or needs.image_prefix or needs.sinks)
    return 2 if needs.generation == "blackwell" and (needs.wide or falls_back) else version


def _flash_fault(version: int, needs: _Needs) -> str | None:
    faults = {
        f"this card has no FlashAttention {version}": version > 2 and not needs.has_fa4,
        f"FlashAttention {version} takes no heads of {max(needs.head_sizes)}": needs.wide and version < 4,
        f"FlashAttention {version} reads no {needs.kv_dtype} cache": needs.fp8
        and (version == 2 or needs.kv_dtype == "fp8_e5m2"),
        "FlashAttention 2 has no attention sinks": needs.sinks and version == 2,
        "FlashAttention cannot attend to this model's images. Add --language-model-only": needs.image_prefix
        and (version < 4 or (needs.fp8 and needs.generation == "hopper")),
    }
    return next((fault for fault, holds in faults.items() if holds), None)


def _flashinfer(model: Model, needs: _Needs) -> AttentionKernel:
    """Its own decode kernel on Ampere and Ada, trtllm-gen on B200, and XQA on the others."""
    own_kernel = needs.generation in ("ampere", "ada")
    faults = {
        "FlashInfer takes no heads of this size": not needs.head_sizes <= set(_FLASHINFER_HEAD_SIZES),
        "FlashInfer has no attention sinks on this card": needs.sinks and own_kernel,
        "FlashInfer cannot attend to this model's images. Add --language-model-only": needs.image_prefix
        and not model.release.sizing.flashinfer_image_prefix,
    }
    if own_kernel:
        full_graphs = model.release.sizing.flashinfer_verifies_in_graphs
    else:
        full_graphs = needs.generation == "blackwell" or not needs.wide
    fault = next((fault for fault, holds in faults.items() if holds), None)
    return AttentionKernel(FLASHINFER, full_graphs_with_drafts=full_graphs, fault=fault)


def _beside_triton(model: Model, needs: _Needs) -> AttentionKernel | None:
    """Triton takes the steps that hold an image, and a quicker backend the others."""
    if needs.generation == "hopper":
        return AttentionKernel(_TRITON_FLASH_ATTN, full_graphs_with_drafts=False) if needs.mixed_heads else None
    suits = needs.head_sizes <= {256, 512}
    return AttentionKernel(_TRITON_FLASHINFER, full_graphs_with_drafts=False) if suits else None


def _latent(model: Model, needs: _Needs, named: str) -> AttentionKernel:
    """All of these split the context, with drafts too."""
    if model.keys.index_topk:
        usual = "FLASHINFER_MLA_SPARSE" if needs.generation.startswith("blackwell") else "FLASHMLA_SPARSE"
    elif needs.generation == "hopper":
        usual = "FLASHMLA" if needs.fp8 else "FLASH_ATTN_MLA"
    else:
        usual = "FLASHINFER_MLA" if needs.generation == "blackwell" else "TRITON_MLA"
    backend = usual if named == "AUTO" else named
    fault = _kernel(TRITON_ATTN, model, needs).fault if backend == "TRITON_MLA" else None
    return AttentionKernel(backend, full_graphs_with_drafts=backend != "CUTLASS_MLA", fault=fault)
