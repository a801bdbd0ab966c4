"""What a step costs. The same functions price one step for the engine, and arrays of recorded steps for a fit."""

from typing import Generic

from msgspec import Struct

from loadgen.sim.engine.batch import Batch, Price
from loadgen.sim.sizing.server import Server
from loadgen.sim.timing.frontend import request_seconds
from loadgen.sim.timing.terms import Terms
from loadgen.sim.timing.thread_blocks import walks_from
from loadgen.sim.timing.work import Amount, FixedWork, Work, WorkCounter

POWER_SHARPNESS = 16


class StepTimes(Struct, Generic[Amount], frozen=True, gc=False):
    """What a step asks of the GPU and of the host, which work side by side."""

    gpu_s: Amount
    host_s: Amount
    apart_s: Amount  # the host's time that nothing overlaps
    energy_s: Amount  # beyond idling, in seconds at the card's power limit
    weights_s: Amount  # these four are parts of `gpu_s`
    attention_s: Amount
    experts_s: Amount
    collectives_s: Amount


class UnitCosts:
    """What each unit of a server's work costs under some terms. Pricing is the hot loop, so this is done once."""

    def __init__(self, fixed: FixedWork, terms: Terms) -> None:
        self._fixed, self._terms = fixed, terms
        self._reading, self._multiplying = reading, multiplying = terms.bandwidth_share, terms.arithmetic_share
        self._overlap, self._root = terms.overlap, 1 / terms.overlap
        unpack_s = terms.unpack_rows * fixed.packed_token_s / multiplying
        self._fetching = (fixed.read_s / reading) ** terms.overlap + unpack_s**terms.overlap
        self._packed_token_s = fixed.packed_token_s / terms.unpack_share
        self._kv_reading, self._attending = reading * terms.kv_bandwidth_share, multiplying * terms.attention_share
        self._all_experts_s = fixed.expert_read_s / (reading * terms.expert_bandwidth_share)
        self._expert_multiplying = multiplying * terms.expert_arithmetic_share

        unfused = not fixed.fused
        self._passes = terms.activation_passes * (terms.unfused_passes if unfused else 1)
        layers = fixed.layers + fixed.draft_passes
        small_s = layers * terms.layer_s + fixed.expert_layers * terms.router_s
        self._steady_s = (
            fixed.floors_s * terms.floor_scale
            + small_s * (terms.unfused_kernels if unfused else 1 if fixed.compiled else terms.hand_fused_kernels)
            + fixed.draft_passes * terms.draft_pass_s
        )

        # A recurrent layer's prefill is a long chain of kernels, and beside decodes it also splits the batch.
        launches = layers + fixed.expert_layers * terms.expert_launch
        launches *= terms.unfused_launch if unfused else 1 if fixed.compiled else terms.hand_fused_launch
        self._ungraphed_s = terms.launch_s * launches
        self._piecewise_s = terms.launch_s * layers * terms.piecewise_share
        self._state_launch_s = terms.launch_s * fixed.state_layers * terms.state_launch
        mixing = terms.mixing_share * (terms.draft_mixing if fixed.drafts else 1)
        self._mixing_s = terms.launch_s * fixed.state_layers * mixing

    def times(self, work: Work[Amount]) -> StepTimes[Amount]:
        """Reading and multiplying overlap imperfectly, so an operator takes their maximum with a rounded corner."""
        fixed, terms, overlap, root = self._fixed, self._terms, self._overlap, self._root
        multiply_s = (work.multiply_s + work.tokens * self._packed_token_s) / self._multiplying
        weights_s = (self._fetching + multiply_s**overlap) ** root + work.reread_s / self._reading
        kv_s, decode_s = work.kv_read_s / self._kv_reading, work.decode_attention_s / self._attending
        attention_s = (kv_s**overlap + decode_s**overlap) ** root + work.prefill_attention_s / self._attending
        attention_s = (attention_s + work.walk_s + abs(attention_s - work.walk_s)) / 2  # the longer, of arrays too
        traffic_s = work.activations_s * self._passes + work.logits_s * terms.logit_passes
        read_s = fixed.read_s + work.reread_s + work.kv_read_s + work.states_s + traffic_s
        launch_s = work.ungraphed * self._ungraphed_s + work.piecewise * self._piecewise_s

        if fixed.state_layers:
            attention_s = attention_s + work.states_s / terms.state_bandwidth_share + work.scan_s * terms.scan_passes
            unrecorded = work.ungraphed + work.piecewise * terms.state_piecewise_share
            launch_s = launch_s + unrecorded * (work.prefills * self._state_launch_s + work.mixes * self._mixing_s)
        experts_s = work.picks
        if fixed.expert_layers:
            picked = 1 - (1 + terms.expert_skew * work.picks) ** (-1 / terms.expert_skew)
            busiest = picked + fixed.imbalance * (picked * (1 - picked)) ** 0.5 if fixed.imbalance else picked
            multiply_s = (busiest * fixed.expert_tile_s + work.expert_multiply_s) / self._expert_multiplying
            experts_s = ((busiest * self._all_experts_s) ** overlap + multiply_s**overlap) ** root
            read_s = read_s + picked * fixed.expert_read_s

        collectives_s = work.link_s / terms.link_share
        gpu_s = weights_s + attention_s + experts_s + collectives_s + traffic_s / self._reading + self._steady_s
        energy_s = work.busy * (read_s * terms.memory_power + work.flops_s * terms.arithmetic_power)
        planning_s = terms.schedule_s + work.requests * terms.sequence_s + work.prefills * terms.prefill_s
        apart_s = planning_s * fixed.synchronous
        host_s = launch_s + planning_s - apart_s
        return StepTimes(gpu_s, host_s, apart_s, energy_s, weights_s, attention_s, experts_s, collectives_s)


def step_seconds(times: StepTimes[Amount], backlog_s: Amount) -> tuple[Amount, Amount]:
    """From the last step's end to the end of this one's launch, and to its own. The backlog hides the launch."""
    late_s = (times.host_s - backlog_s) * (times.host_s > backlog_s)
    return late_s, times.gpu_s + (late_s - times.gpu_s) * (late_s > times.gpu_s) + times.apart_s


def power_share(times: StepTimes[Amount], terms: Terms, seconds: Amount) -> Amount:
    """Each byte and each operation takes a fixed energy, until the card reaches its power limit."""
    wanted = terms.idle_power + times.energy_s / seconds
    share: Amount = wanted / (wanted**POWER_SHARPNESS + 1) ** (1 / POWER_SHARPNESS)
    return share


class _Decode(Struct, gc=False):
    times: StepTimes[float]
    ample_s: float  # more backlog than hides the host changes nothing
    usual: Price
    steps: int = 0  # at the usual price


class StepCost:
    """The `Cost` of one server. It remembers what it was asked about, and where the time went."""

    def __init__(self, server: Server, terms: Terms) -> None:
        self.work_counter = WorkCounter(server, terms.kernels)
        self.limit_watts = server.card.watts * server.model.gpus
        self.idle_watts = self.limit_watts * terms.idle_power
        self.launches = set[str]()
        self.largest_batch = self.holds_until = 0
        self.waits_for_longest_from = walks_from(server.kernel)
        self.terms = terms
        self._unit_costs = UnitCosts(self.work_counter.fixed, terms)
        self._decodes: dict[tuple[int, int, int, int], _Decode] = {}
        self._last: _Decode
        self._all_s = self._gpu_s = self._weights_s = self._attention_s = self._experts_s = self._collectives_s = 0.0

    def frontend_s(self, prompt_tokens: int) -> float:
        return request_seconds(prompt_tokens, self.terms)

    def price(self, batch: Batch, backlog_s: float) -> Price:
        self.holds_until = 0
        if batch.prefill_requests:
            return self._add_up(self.times(batch), backlog_s)
        context = batch.decode_context
        blur = 255 if context < 32_768 else (1 << context.bit_length() - 7) - 1  # contexts this close are priced once
        key = (batch.decode_requests, batch.decode_tokens, context | blur, batch.longest_lead & ~blur)
        if (known := self._decodes.get(key)) is None:
            if not batch.decode_requests:
                return 0.0, 0.0, 0.0
            times = self.times(Batch(key[0], key[1], key[2] - blur // 2, longest_lead=key[3]))
            known = self._decodes[key] = _Decode(times, times.host_s, self._add_up(times, times.host_s, steps=0))
        if backlog_s < known.ample_s:
            return self._add_up(known.times, backlog_s)
        known.steps += 1
        self._last, self.holds_until = known, key[2]
        return known.usual

    def count_again(self, steps: int) -> None:
        self._last.steps += steps

    def step_time(self) -> dict[str, float] | None:
        """The share of all steps' time in each kind of work. The host's is what the GPU spent waiting for it."""
        for known in self._decodes.values():
            self._add_up(known.times, known.ample_s, known.steps)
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

    def times(self, batch: Batch) -> StepTimes[float]:
        work = self.work_counter.work(batch)
        self.launches.add("no graph" if work.ungraphed else "piecewise graph" if work.piecewise else "whole graph")
        if (requests := batch.decode_requests + batch.prefill_requests) > self.largest_batch:
            self.largest_batch = requests
        return self._unit_costs.times(work)

    def _add_up(self, times: StepTimes[float], backlog_s: float, steps: int = 1) -> Price:
        late_s, seconds = step_seconds(times, backlog_s)
        self._all_s += steps * seconds
        self._gpu_s += steps * times.gpu_s
        self._weights_s += steps * times.weights_s
        self._attention_s += steps * times.attention_s
        self._experts_s += steps * times.experts_s
        self._collectives_s += steps * times.collectives_s
        return late_s, seconds - late_s, self.limit_watts * power_share(times, self.terms, seconds)
