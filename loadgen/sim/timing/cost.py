"""What a step costs: the work in it at the card's rated speeds, and a few terms for how near a server comes to them."""

from bisect import bisect_left
from typing import Annotated, Generic, Literal, TypeVar

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from loadgen.sim.engine.batch import Batch, Price
from loadgen.sim.sizing.model import Weights
from loadgen.sim.sizing.server import Server

Amount = TypeVar("Amount", float, NDArray[np.float64])  # of one step, or of many at once
Term = Annotated[float, Meta(ge=1e-9, le=100)]
Launch = Literal["whole graph", "piecewise graph", "no graph"]

UNFUSED_KERNELS = 3.5  # how many times more small kernels a layer runs without torch.compile
ALL_REDUCE_S = 15e-6
HOST_SHARPNESS = 8  # of the corner between a step that waits for the GPU and one that waits for the host
CONTEXT_STEP = 256  # decode steps whose contexts differ by less are priced once


class Terms(Struct, kw_only=True, frozen=True):
    """All that a calibration fits. The defaults are the data-sheet model."""

    bandwidth_share: Term = 0.9  # of the card's, in reading weights and KV
    state_bandwidth_share: Term = 0.6  # in updating recurrent states
    arithmetic_share: Term = 0.85  # of a large BF16 matrix product's rate
    overlap: Annotated[float, Meta(ge=0.5, le=32)] = 2  # of reading weights and multiplying: at 1 their times add up
    layer_s: Term = 35e-6  # the GPU's time in a layer's small kernels, whatever the batch
    draft_pass_s: Term = 0.5e-3  # and in those of one draft pass
    launch_s: Term = 0.4e-3  # the host's time to launch a layer without a graph
    mixing_share: Term = 0.3  # how much more for a recurrent layer that both prefills and decodes
    draft_mixing: Term = 1.5  # times that with drafts, which are gathered from the batch and scattered back
    piecewise_share: Term = 0.5  # how much of the launching a piecewise graph leaves
    schedule_s: Term = 2e-3  # the host's time to plan a step and read its output
    request_s: Term = 5e-3  # from the client to the scheduler
    idle_power: Term = 0.15  # shares of the card's power limit: with nothing to do,
    memory_power: Term = 0.7  # more while memory is read at the rated speed,
    arithmetic_power: Term = 1.3  # and more while multiplying at the rated speed


class Work(Struct, Generic[Amount], frozen=True):
    """A step on one GPU. Seconds are at the card's rated speeds."""

    weights_s: Amount
    matrices_s: Amount
    traffic_s: Amount  # KV, activations, the head and the drafter's weights
    states_s: Amount
    attention_s: Amount
    link_s: Amount
    layers: Amount
    draft_passes: Amount
    launches: Amount  # in layers
    mixed_launches: Amount
    mixed_draft_launches: Amount
    piecewise: Amount  # 1 in a piecewise graph
    synchronous: Amount  # 1 where the GPU waits while the host plans


class Demand(Struct, Generic[Amount], frozen=True):
    """What a step asks of the GPU and of the host, which work side by side."""

    gpu_s: Amount
    host_s: Amount
    apart_s: Amount  # the host's time that nothing overlaps
    energy_s: Amount  # beyond idling, in seconds at the card's power limit


def demand_of(work: Work[Amount], terms: Terms) -> Demand[Amount]:
    gpu_s = (
        _larger(work.weights_s / terms.bandwidth_share, work.matrices_s / terms.arithmetic_share, terms.overlap)
        + work.traffic_s / terms.bandwidth_share
        + work.states_s / terms.state_bandwidth_share
        + work.attention_s / terms.arithmetic_share
        + work.link_s
        + work.layers * terms.layer_s
        + work.draft_passes * terms.draft_pass_s
    )
    mixed = work.mixed_launches + work.mixed_draft_launches * terms.draft_mixing
    launches = work.launches + mixed * terms.mixing_share
    launch_s = launches * terms.launch_s * (1 - work.piecewise * (1 - terms.piecewise_share))
    apart_s = work.synchronous * terms.schedule_s
    memory = (work.weights_s + work.traffic_s + work.states_s) * terms.memory_power
    arithmetic = (work.matrices_s + work.attention_s) * terms.arithmetic_power
    return Demand(gpu_s, launch_s + terms.schedule_s - apart_s, apart_s, memory + arithmetic)


def step_seconds(demand: Demand[Amount], backlog_s: Amount) -> tuple[Amount, Amount]:
    """From the last step's end to the end of this one's launch, and to its own. The backlog hides the launch."""
    late_s = (demand.host_s - backlog_s) * (demand.host_s > backlog_s)
    return late_s, _larger(demand.gpu_s, late_s, HOST_SHARPNESS) + demand.apart_s


def power_share(demand: Demand[Amount], terms: Terms, seconds: Amount) -> Amount:
    """Each byte and each operation takes a fixed energy, until the card reaches its power limit."""
    wanted = terms.idle_power + demand.energy_s / seconds
    return wanted / _larger(wanted, wanted**0, sharpness=16)


def _larger(first: Amount, second: Amount, sharpness: float) -> Amount:
    """A maximum with a rounded corner: real work overlaps imperfectly, and a fit needs a slope on both sides."""
    larger: Amount = (first**sharpness + second**sharpness) ** (1 / sharpness)
    return larger


class StepCost:
    """The `Cost` of one server. It remembers what kinds of step it was asked about."""

    def __init__(self, server: Server, terms: Terms) -> None:
        self.launches: set[Launch] = set()
        self.largest_batch = 0
        self.limit_watts = server.card.watts * server.model.gpus
        self.idle_watts = self.limit_watts * terms.idle_power
        self._server, self._terms = server, terms
        self._decodes: dict[tuple[int, int, int], tuple[Demand[float], float, Price]] = {}

        model, card = server.model, server.card
        self._bandwidth, self._flops = card.bandwidth_gb_s * 1e9, card.tflops * 1e12
        eight_bit = model.quantization and model.quantization.eight_bit_math and card.fp8
        self._matrix_flops = self._flops * (1.6 if eight_bit else 1)  # twice the rate, less quantising the inputs
        self._layers, self._state_layers = len(model.layer_kinds), model.state_layers
        self._kv_layers = model.attention_layers + server.drafter.layers
        self._state_bytes = model.state_layers * model.state_bytes(0)

    def frontend_s(self, prompt_tokens: int) -> float:
        return self._terms.request_s * request_size(prompt_tokens)

    def price(self, batch: Batch, backlog_s: float) -> Price:
        if batch.prefill_requests:
            return self._price(demand_of(self.work(batch), self._terms), backlog_s)
        if not batch.decode_requests:
            return 0.0, 0.0, 0.0
        key = (batch.decode_requests, batch.decode_tokens, batch.decode_context // CONTEXT_STEP)
        if (known := self._decodes.get(key)) is None:
            demand = demand_of(self.work(Batch(key[0], key[1], int((key[2] + 0.5) * CONTEXT_STEP))), self._terms)
            ample_s = demand.host_s if self._server.engine.async_scheduling else 0.0
            known = self._decodes[key] = demand, ample_s, self._price(demand, ample_s)
        demand, ample_s, usual = known  # more backlog than hides the host changes nothing
        return usual if backlog_s >= ample_s else self._price(demand, backlog_s)

    def _price(self, demand: Demand[float], backlog_s: float) -> Price:
        late_s, seconds = step_seconds(demand, backlog_s)
        return late_s, seconds - late_s, self.limit_watts * power_share(demand, self._terms, seconds)

    def work(self, batch: Batch) -> Work[float]:
        model, drafter = self._server.model, self._server.drafter
        requests = batch.decode_requests + batch.prefill_requests
        launch, tokens = self._launch(batch)
        self.launches.add(launch)
        self.largest_batch = max(self.largest_batch, requests)

        passes = drafter.tokens if drafter.layers else 0
        context = batch.decode_context + batch.prefill_context
        traffic = (
            context * model.kv_bytes * (model.attention_layers + passes)
            + 2 * tokens * model.activation_bytes * self._layers
            + (1 + passes) * model.head.bytes
            + passes * self._bytes_read(drafter.layer, requests)
        )
        sampled = batch.decode_tokens + batch.prefill_requests + passes * requests
        products = (
            tokens * model.body.active_parameters
            + (tokens + max(0, passes - 1) * requests) * drafter.layer.active_parameters
            + sampled * model.head.active_parameters
        )
        # A state is read once, and written for each token that may turn out to be the last accepted.
        state_copies = requests + batch.decode_tokens + batch.prefill_requests
        # A recurrent layer's prefill is a long chain of kernels, and beside decodes it also splits the batch.
        prefilling = self._state_layers if batch.prefill_requests else 0
        mixing = prefilling if batch.decode_requests else 0
        return Work(
            weights_s=self._bytes_read(model.body, tokens) / self._bandwidth,
            matrices_s=2 * products / self._matrix_flops,
            traffic_s=traffic / self._bandwidth,
            states_s=state_copies * self._state_bytes / self._bandwidth,
            attention_s=batch.prefill_attention * model.attention_flops * self._kv_layers / self._flops,
            link_s=self._link_s(tokens),
            layers=self._layers * (1 if self._server.graphs.compiled else UNFUSED_KERNELS),
            draft_passes=passes,
            launches=0 if launch == "whole graph" else self._layers + passes + prefilling,
            mixed_launches=0 if drafter.tokens else mixing,
            mixed_draft_launches=mixing if drafter.tokens else 0,
            piecewise=launch == "piecewise graph",
            synchronous=not self._server.engine.async_scheduling,
        )

    def _launch(self, batch: Batch) -> tuple[Launch, int]:
        """How the step is launched, and its tokens once they are padded to a graph's size."""
        graphs, tokens = self._server.graphs, batch.decode_tokens + batch.prefill_tokens
        place = bisect_left(graphs.sizes, tokens)
        if place < len(graphs.sizes):
            if graphs.whole_decodes and not batch.prefill_requests:
                return "whole graph", graphs.sizes[place]
            if graphs.piecewise:
                return "piecewise graph", graphs.sizes[place]
        return "no graph", tokens

    def _bytes_read(self, weights: Weights, tokens: int) -> float:
        """Each token picks its experts independently of the others."""
        untouched = (1 - self._server.model.routed_share) ** tokens
        return weights.shared_bytes + weights.expert_bytes * (1 - untouched)

    def _link_s(self, tokens: int) -> float:
        """Two ring all-reduces a layer."""
        model = self._server.model
        if model.gpus == 1:
            return 0
        sent = 2 * (1 - 1 / model.gpus) * tokens * model.keys.hidden_size * model.value_bytes
        return 2 * self._layers * (ALL_REDUCE_S + sent / (self._server.card.link_gb_s * 1e9))


def request_size(prompt_tokens: int) -> float:
    """A request's handling, in units of `request_s`: parsing, tokenising and hashing grow with the prompt."""
    return 1 + prompt_tokens / 4000
