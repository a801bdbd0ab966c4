"""The work in one step of one server, by operator, before the fitted terms put a time on it."""

from bisect import bisect_left
from collections.abc import Mapping
from math import inf
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from loadgen.sim.engine.batch import Batch
from loadgen.sim.sizing.drafter import Drafter
from loadgen.sim.sizing.graphs import Graphs
from loadgen.sim.sizing.server import Server
from loadgen.sim.timing.operators import Kernels
from loadgen.sim.timing.terms import Curve
from loadgen.sim.timing.thread_blocks import Queries, walkers

Amount = TypeVar("Amount", float, NDArray[np.float64])  # of one step, or of many at once

LOGIT_BYTES = 4


class FixedWork(Struct, frozen=True):
    """What is the same in every step. Seconds, here and in `Work`, are at the speeds of the kernels' curves."""

    read_s: float  # the matrices that every token passes
    packed_token_s: float  # one token through those whose weights must be unpacked
    expert_read_s: float  # if every expert is picked
    expert_tile_s: float
    imbalance: float
    floors_s: float
    layers: int  # the model's, and those of each draft pass after its first
    expert_layers: int
    state_layers: int
    draft_passes: int
    drafts: bool
    compiled: bool
    fused: bool
    synchronous: bool  # the GPU waits while the host plans


class Work(Struct, Generic[Amount], frozen=True, gc=False):
    """A step on one GPU."""

    requests: Amount
    tokens: Amount  # padded to a graph's size
    multiply_s: Amount  # but for the packed matrices
    reread_s: Amount  # the heads, and the drafter after its first pass: too few tokens for the arithmetic to count
    picks: Amount  # of each expert
    expert_multiply_s: Amount
    kv_read_s: Amount
    decode_attention_s: Amount
    prefill_attention_s: Amount
    walk_s: Amount  # the least that attention takes, where its kernel leaves multiprocessors idle
    states_s: Amount
    scan_s: Amount
    activations_s: Amount
    logits_s: Amount
    link_s: Amount
    flops_s: Amount  # all products at the rated speed
    busy: Amount  # the share of the step in which this GPU has work, which is less than 1 in a pipeline
    ungraphed: Amount  # these two are shares of the layers, and the next two 1 or 0
    piecewise: Amount
    prefills: Amount
    mixes: Amount


class Drafting(NamedTuple):
    """What a drafter runs at one depth for each request, beyond its pass over all of the step's tokens."""

    passes: int  # through its layers
    later: int  # those of them that have only a few queries for each request
    queries: int
    layers: int  # of all passes
    later_layers: int
    floors_s: float
    read_s: float  # its heads, and its matrices in the later passes
    request_s: float  # their arithmetic
    experts_s: float  # to read them all
    picks_a_request: float
    kv_reads: tuple[tuple[float, float], ...]  # a span, and the seconds for each token within it

    def launch_shares(self, drafter: Drafter, graphs: Graphs, model_layers: int) -> tuple[float, float]:
        """Of a step's layers: those that never have a graph, and those that have a whole one in any step.

        A pass that makes all drafts at once has a whole graph or none. A pass in a graph takes one layer's launch.
        """
        every = model_layers + self.layers
        if not drafter.kind.has_graphs or (drafter.kind.drafts_at_once and not graphs.whole_decodes):
            return self.layers / every, 0
        return 0, graphs.whole_decodes * (self.later_layers - self.later) / every


def _drafting(drafter: Drafter, depth: int, kernels: Kernels) -> Drafting:
    """One pass and one reading of the head give a draft, or all of them at once, however many are then verified."""
    stack, head = kernels.stack(drafter.stack), kernels.head(drafter.weights.lm_head)
    correction = kernels.head(drafter.weights.correction)
    drafts = bool(drafter.stack) * (depth if drafter.kind.follows_depth else drafter.tokens)
    if drafter.kind.drafts_at_once:
        passes = later = heads = min(1, drafts)
        queries, drafts = drafter.lookahead_tokens, passes * drafter.tokens
    else:
        passes, later, heads, queries = drafts, max(0, drafts - 1), drafts, 1
    return Drafting(
        passes=passes,
        later=later,
        queries=queries,
        layers=passes * stack.layers,
        later_layers=later * stack.layers,
        floors_s=later * stack.floors_s + drafts * correction.floors_s,
        read_s=heads * head.read_s + later * stack.read_s + drafts * correction.read_s,
        request_s=drafts * (head.token_s + correction.token_s)
        + later * queries * (stack.token_s + stack.packed_token_s),
        experts_s=later * stack.expert_read_s,
        picks_a_request=queries * stack.picks_a_token,
        kv_reads=tuple((reach.span, later * reach.read_s) for reach in stack.reaches if later),
    )


class WorkCounter:
    """Turns a server's batches into work."""

    def __init__(self, server: Server, curves: Mapping[str, Curve]) -> None:
        model, drafter, kernels = server.model, server.drafter, Kernels(server.card, curves)
        self._graphs, self._parallelism = server.graphs, model.parallelism
        self._token_budget = server.engine.token_budget
        first = drafter.weights.projection  # or else the drafter's first pass sees every token
        every_token = (*model.layers, *((first,) if first else drafter.stack))
        self._body = body = kernels.stack(every_token)
        self._walkers = walkers(server, every_token)
        head = kernels.head(model.lm_head)
        self._head_read_s, self._head_token_s = head.read_s, head.token_s + head.packed_token_s

        self._draft_walkers = walkers(server, drafter.stack)
        by_depth = {
            depth: _drafting(drafter, depth, kernels) for depth in {drafter.tokens, *server.engine.drafts_by_batch}
        }
        self._deepest = deepest = by_depth[drafter.tokens]
        self._by_batch = [by_depth[depth] for depth in server.engine.drafts_by_batch]
        self._uniform_decodes = drafter.kind.fills_up
        self._eager_share, self._graphed_share = deepest.launch_shares(drafter, server.graphs, len(model.layers))
        self._state_writes = 1 / model.settings.replayssm_buffer_len if model.settings.use_replayssm else 1
        self._activation_s = model.activation_bytes * len(model.layers) / kernels.bandwidth
        self._logit_s = model.lm_head.outputs * self._parallelism.tensor * LOGIT_BYTES / kernels.bandwidth
        self._link_floor_s, self._link_token_s = self._links(server, kernels, body.layers - bool(first))
        floor_s, byte_s = kernels.all_reduce(self._parallelism.tensor)
        self._layer_link_s = 2 * floor_s, 2 * byte_s * model.hidden_size * model.value_bytes
        self.fixed = FixedWork(
            read_s=body.read_s,
            packed_token_s=body.packed_token_s,
            expert_read_s=body.expert_read_s,
            expert_tile_s=body.expert_tile_s,
            imbalance=body.imbalance,
            floors_s=body.floors_s + deepest.floors_s,
            layers=len(model.layers) + deepest.layers - deepest.passes,
            expert_layers=body.expert_layers,
            state_layers=body.state_layers,
            draft_passes=deepest.passes,
            drafts=drafter.tokens > 0,
            compiled=server.graphs.compiled,
            fused=server.graphs.fused,
            synchronous=not server.engine.async_scheduling,
        )

    def _links(self, server: Server, kernels: Kernels, layers: int) -> tuple[float, float]:
        """Two all-reduces a layer. Engines that share experts gather their tokens and scatter them back, which moves
        as much as one more."""
        spread, token_bytes = self._parallelism, server.model.hidden_size * server.model.value_bytes
        floor_s, byte_s = (2 * layers * seconds for seconds in kernels.all_reduce(spread.tensor))
        if spread.data > 1:
            shared_floor_s, shared_byte_s = kernels.all_reduce(spread.data)
            floor_s += 2 * self._body.expert_layers * shared_floor_s
            byte_s += self._body.expert_layers * shared_byte_s * spread.data
        hop_floor_s, hop_byte_s = ((spread.pipeline - 1) * seconds for seconds in kernels.all_reduce(2))
        return floor_s + hop_floor_s, (byte_s + hop_byte_s) * token_bytes

    def _launch(self, tokens: float, prefills: bool) -> tuple[float, float, float]:
        """The shares of a step's layers with no graph and with a piecewise one, and its tokens after padding."""
        graphs, eager, graphed = self._graphs, self._eager_share, self._graphed_share
        place = bisect_left(graphs.sizes, tokens)
        if place < len(graphs.sizes):
            if graphs.whole_decodes and self._uniform_decodes and not prefills:
                return eager, 0, graphs.sizes[place]
            if graphs.piecewise:
                return eager, 1 - eager - graphed, graphs.sizes[place]
        return 1 - graphed, 0, tokens

    def _walk_seconds(self, batch: Batch, queries: float, draft: Drafting, draft_kv_s: float) -> float:
        decodes, _, context, prefills, tokens, prefill_context, pairs, lead = astuple(batch)
        longest = decodes and context / decodes + lead
        step = Queries(decodes, queries, context, longest, prefills, tokens, prefill_context, pairs)
        first_s = later_s = 0.0
        for walker in self._walkers:
            first_s += walker.seconds(step)
        if draft.later:
            later = Queries(decodes + prefills, draft.queries, context + prefill_context, longest)
            later_s = draft.later * sum(walker.seconds(later) for walker in self._draft_walkers)
        return first_s + max(later_s, draft_kv_s)

    def work(self, batch: Batch) -> Work[float]:
        """Under pipeline parallelism, the batch is as many smaller ones as fill the stages, side by side."""
        body, stages = self._body, self._parallelism.pipeline
        decodes, decode_tokens, decode_context, prefills, prefill_tokens, prefill_context, pairs, _ = astuple(batch)
        new_tokens, part = decode_tokens + prefill_tokens, 1.0
        if stages > 1:
            part = 1 / (stages if new_tokens >= self._token_budget else min(stages, decodes + prefills))
        requests, sampled = part * (decodes + prefills), part * (decode_tokens + prefills)
        ungraphed, piecewise, tokens = self._launch(part * new_tokens, prefills > 0)

        draft = self._by_batch[min(decodes + prefills, len(self._by_batch) - 1)] if self._by_batch else self._deepest
        draft_kv_s = 0.0
        for span, read_s in draft.kv_reads:
            draft_kv_s += read_s * min(decode_context + prefill_context, span * (decodes + prefills))
        kv_read_s = draft_kv_s
        queries, decode_s, prefill_s = decodes and decode_tokens / decodes, 0.0, 0.0
        for span, read_s, tile_s, query_s, pair_s in body.reaches:
            decoded, prefilled, reached = decode_context, prefill_context, pairs
            if span < inf:
                decoded, prefilled = min(decoded, span * decodes), min(prefilled, span * prefills + prefill_tokens)
                reached = min(pairs, span * prefill_tokens)
            kv_read_s += read_s * (decoded + prefilled)
            decode_s += (tile_s + query_s * queries) * decoded
            prefill_s += pair_s * reached

        walk_s = self._walk_seconds(batch, queries, draft, draft_kv_s) if self._walkers else 0.0
        state_writes = prefills + decode_tokens * self._state_writes  # for each token that may be the last accepted

        routed = tokens * self._parallelism.data  # as if every engine had this batch
        later_experts_s = draft.experts_s and draft.experts_s * min(1, requests * draft.picks_a_request)
        later_link_s = draft.later_layers * (self._layer_link_s[0] + requests * draft.queries * self._layer_link_s[1])
        ends_s = sampled * self._head_token_s + requests * draft.request_s
        return Work(
            requests,
            tokens,
            body.tile_s + tokens * body.token_s + ends_s,
            self._head_read_s + draft.read_s + later_experts_s,
            routed * body.picks_a_token,
            routed * body.expert_token_s,
            part * kv_read_s,
            part * decode_s,
            part * prefill_s,
            walk_s,
            (requests + part * state_writes) * body.state_s,
            part * prefill_tokens * body.scan_s,
            tokens * self._activation_s,
            sampled * self._logit_s,
            self._link_floor_s + tokens * self._link_token_s + later_link_s,
            tokens * body.token_flops_s + ends_s + part * prefill_s,
            1 / (part * stages),
            ungraphed,
            piecewise,
            prefills > 0,
            prefills > 0 and decodes > 0,
        )
