"""How far decoding can run before the scheduler has anything to decide."""

from loadgen.sim.engine.batch import Batch
from loadgen.sim.engine.scheduler import Refusal, Scheduler


def decode_room(scheduler: Scheduler, last: Batch) -> list[int]:
    """The tokens that each running request can gain with the step after that still like the `last`; or nothing."""
    config, running = scheduler.config, scheduler.running
    width = 1 + config.draft_tokens
    if not 0 < last.decode_requests == len(running) or last.decode_tokens != width * len(running):
        return []
    if 0 < config.long_prefill_threshold < width or not _queue_stays_put(scheduler):
        return []
    spare_blocks = scheduler.cache.pool.free // (len(running) * config.attention_groups)
    rooms = []
    for request in running:
        # A state that moves on frees blocks, but attention only takes them, and then their order does not matter.
        reach = (request.attention[0].held + spare_blocks) * config.block_size - config.lookahead_tokens
        reach = min(request.quiet_until if config.state_groups else reach, config.max_model_len - 1)
        room = min(reach - request.computed - width, request.stop - request.tokens - 1 - config.async_scheduling)
        if room <= 0:
            return []
        rooms.append(room)
    return rooms if _outputs_are_private(scheduler) else []


def _queue_stays_put(scheduler: Scheduler) -> bool:
    """Decoding frees nothing, so a request that found no room will find none."""
    waiting = scheduler.waiting
    return not waiting or scheduler.refusal == Refusal(waiting[0], len(scheduler.running), scheduler.cache.pool.free)


def _outputs_are_private(scheduler: Scheduler) -> bool:
    """The moment at which output is cached matters only if another request holds the same text."""
    outputs = {request.content.nodes[-1] for request in scheduler.running}
    if len(outputs) < len(scheduler.running):
        return False
    return not scheduler.waiting or outputs.isdisjoint(scheduler.waiting[0].content.nodes)
