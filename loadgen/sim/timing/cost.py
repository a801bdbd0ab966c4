"""What a step costs. The same functions price one step for the engine, and arrays of recorded steps for a fit."""

from typing import Generic

from msgspec import Struct

from loadgen.sim.engine.batch import Batch, Price
from loadgen.sim.sizing.server import Server
from loadgen.sim.timing.frontend import request_seconds
from loadgen.sim.timing.terms import Terms
from loadgen.sim.timing.work import Amount, Fixed, Work, Workshop

CONTEXT_STEP_BITS = 7  # decode steps are priced once if their contexts agree in so many leading bits, or within 256
POWER_SHARPNESS = 16


class Demand(Struct, Generic[Amount], frozen=True, gc=False):
    """What a step asks of the GPU and of the host, which work side by side."""

    gpu_s: Amount
    host_s: Amount
    apart_s: Amount  # the host's time that nothing overlaps
    energy_s: Amount  # beyond idling, in seconds at the card's power limit
    weights_s: Amount  # these four are parts of `gpu_s`
    attention_s: Amount
    experts_s: Amount
    collectives_s: Amount


def demand_of(fixed: Fixed, work: Work[Amount], terms: Terms) -> Demand[Amount]:
    reading, multiplying, overlap = terms.bandwidth_share, terms.arithmetic_share, terms.overlap
    multiply_s = (work.multiply_s + work.tokens * fixed.packed_token_s / terms.unpack_share) / multiplying
    unpack_s = terms.unpack_rows * fixed.packed_token_s / multiplying
    weights_s = ((fixed.read_s / reading) ** overlap + unpack_s**overlap + multiply_s**overlap) ** (1 / overlap)
    weights_s += work.reread_s / reading

    attending = multiplying * terms.attention_share
    attention_s = (
        _longer(work.kv_read_s / (reading * terms.kv_bandwidth_share), work.decode_attention_s / attending, overlap)
        + work.prefill_attention_s / attending
        + work.states_s / terms.state_bandwidth_share
        + work.scan_s * terms.scan_passes
    )

    experts_s = picked = work.picks
    if fixed.expert_layers:
        picked = 1 - (1 + terms.expert_skew * work.picks) ** (-1 / terms.expert_skew)
        busiest = picked + fixed.imbalance * (picked * (1 - picked)) ** 0.5
        experts_s = _longer(
            busiest * fixed.expert_read_s / (reading * terms.expert_bandwidth_share),
            (busiest * fixed.expert_tile_s + work.expert_multiply_s) / (multiplying * terms.expert_arithmetic_share),
            overlap,
        )

    passes = terms.activation_passes * (1 if fixed.compiled else terms.unfused_passes)
    traffic_s = work.activations_s * passes + work.logits_s * terms.logit_passes
    small_s = (fixed.layers + fixed.draft_passes) * terms.layer_s + fixed.expert_layers * terms.router_s
    steady_s = (
        fixed.floors_s * terms.floor_scale
        + small_s * (1 if fixed.compiled else terms.unfused_kernels)
        + fixed.draft_passes * terms.draft_pass_s
    )
    collectives_s = work.link_s / terms.link_share
    gpu_s = weights_s + attention_s + experts_s + collectives_s + traffic_s / reading + steady_s

    read_s = fixed.read_s + work.reread_s + picked * fixed.expert_read_s + work.kv_read_s + work.states_s + traffic_s
    energy_s = work.busy * (read_s * terms.memory_power + work.flops_s * terms.arithmetic_power)
    planning_s = terms.schedule_s + work.requests * terms.sequence_s + work.prefills * terms.prefill_s
    apart_s = planning_s * fixed.synchronous
    host_s = _launches(fixed, work, terms) * terms.launch_s + planning_s - apart_s
    return Demand(gpu_s, host_s, apart_s, energy_s, weights_s, attention_s, experts_s, collectives_s)


def _launches(fixed: Fixed, work: Work[Amount], terms: Terms) -> Amount:
    """In layers. A recurrent layer's prefill is a long chain of kernels, and beside decodes it splits the batch."""
    layers = fixed.layers + fixed.draft_passes
    whole = layers * (1 if fixed.compiled else terms.unfused_launch) + fixed.expert_layers * terms.expert_launch
    launches = work.ungraphed * whole + work.piecewise * layers * terms.piecewise_share
    if not fixed.state_layers:
        return launches
    mixing = terms.mixing_share * (terms.draft_mixing if fixed.drafts else 1)
    states = fixed.state_layers * (work.prefills * terms.state_launch + work.mixes * mixing)
    return launches + states * (work.ungraphed + work.piecewise * terms.state_piecewise_share)


def step_seconds(demand: Demand[Amount], backlog_s: Amount) -> tuple[Amount, Amount]:
    """From the last step's end to the end of this one's launch, and to its own. The backlog hides the launch."""
    late_s = (demand.host_s - backlog_s) * (demand.host_s > backlog_s)
    return late_s, demand.gpu_s + (late_s - demand.gpu_s) * (late_s > demand.gpu_s) + demand.apart_s


def power_share(demand: Demand[Amount], terms: Terms, seconds: Amount) -> Amount:
    """Each byte and each operation takes a fixed energy, until the card reaches its power limit."""
    wanted = terms.idle_power + demand.energy_s / seconds
    share: Amount = wanted / (wanted**POWER_SHARPNESS + 1) ** (1 / POWER_SHARPNESS)
    return share


def _longer(first: Amount, second: Amount, overlap: float) -> Amount:
    """A maximum with a rounded corner, since reading and multiplying overlap imperfectly."""
    longer: Amount = (first**overlap + second**overlap) ** (1 / overlap)
    return longer


class _Decode(Struct, gc=False):
    demand: Demand[float]
    ample_s: float  # more backlog than hides the host changes nothing
    usual: Price
    steps: int = 0  # at the usual price


class StepCost:
    """The `Cost` of one server. It remembers what it was asked about, and where the time went."""

    def __init__(self, server: Server, terms: Terms) -> None:
        self.workshop = Workshop(server, terms.kernels)
        self.limit_watts = server.card.watts * server.model.gpus
        self.idle_watts = self.limit_watts * terms.idle_power
        self.launches = set[str]()
        self.largest_batch = 0
        self.terms = terms
        self._decodes: dict[tuple[int, int, int], _Decode] = {}
        self._all_s = self._gpu_s = self._weights_s = self._attention_s = self._experts_s = self._collectives_s = 0.0

    def frontend_s(self, prompt_tokens: int) -> float:
        return request_seconds(prompt_tokens, self.terms)

    def price(self, batch: Batch, backlog_s: float) -> Price:
        if batch.prefill_requests:
            return self._spend(self._demand(batch), backlog_s)
        if not batch.decode_requests:
            return 0.0, 0.0, 0.0
        context = batch.decode_context
        shift = context.bit_length() - CONTEXT_STEP_BITS if context >> (8 + CONTEXT_STEP_BITS) else 8
        key = (batch.decode_requests, batch.decode_tokens, (2 * (context >> shift) + 1) << (shift - 1))
        if (known := self._decodes.get(key)) is None:
            demand = self._demand(Batch(*key))
            known = self._decodes[key] = _Decode(demand, demand.host_s, self._spend(demand, demand.host_s, steps=0))
        if backlog_s < known.ample_s:
            return self._spend(known.demand, backlog_s)
        known.steps += 1
        return known.usual

    def step_time(self) -> dict[str, float] | None:
        """The share of all steps' time in each kind of work. The host's is what the GPU spent waiting for it."""
        for known in self._decodes.values():
            self._spend(known.demand, known.ample_s, known.steps)
            known.steps = 0
        if not self._all_s:
            return None
        seconds = {
            "weights": self._weights_s,
            "attention": self._attention_s,
            "experts": self._experts_s,
            "collectives": self._collectives_s,
        }
        seconds |= {"small_kernels": self._gpu_s - sum(seconds.values()), "host": max(0, self._all_s - self._gpu_s)}
        return {name: round(part_s / self._all_s, 4) for name, part_s in seconds.items()}

    def _demand(self, batch: Batch) -> Demand[float]:
        work = self.workshop.work(batch)
        self.launches.add("no graph" if work.ungraphed else "piecewise graph" if work.piecewise else "whole graph")
        self.largest_batch = max(self.largest_batch, batch.decode_requests + batch.prefill_requests)
        return demand_of(self.workshop.fixed, work, self.terms)

    def _spend(self, demand: Demand[float], backlog_s: float, steps: int = 1) -> Price:
        late_s, seconds = step_seconds(demand, backlog_s)
        self._all_s += steps * seconds
        self._gpu_s += steps * demand.gpu_s
        self._weights_s += steps * demand.weights_s
        self._attention_s += steps * demand.attention_s
        self._experts_s += steps * demand.experts_s
        self._collectives_s += steps * demand.collectives_s
        return late_s, seconds - late_s, self.limit_watts * power_share(demand, self.terms, seconds)
