"""How much of a run's time more accepted drafts would shorten, worked out from the run itself."""

from loadgen.analysis.run.server_counters import moved
from loadgen.core.records import Run
from loadgen.core.vllm import counters
from loadgen.sim.engine.batch import Batch
from loadgen.sim.timing.cost import StepCost, StepTimes, step_seconds


class PrefillTimingCost(StepCost):
    """Also adds up the steps that hold a prefill. Those that only decode pass by it, and stay as quick."""

    prefill_s = 0.0
    decodes_beside_prefills = 0

    def times(self, batch: Batch) -> StepTimes[float]:
        times = super().times(batch)
        if batch.prefill_requests and self.work_counter.fixed.drafts:
            self.prefill_s += step_seconds(times, 0.0)[1]
            self.decodes_beside_prefills += batch.decode_requests
        return times

    def decode_share(self, run: Run, engines: int) -> float:
        """By how many percent tasks an hour rise for each percent more tokens a step. Call `step_time` first.

        An agent's time is its waits, its own prefills, and its decodes, which the others' prefills stretch.
        """
        decodes, wall_s, agents = moved(run.info, counters.DRAFTS), run.info.wall_s, run.info.agents
        if not (decodes and wall_s and (run.tasks or run.info.window)):
            return 0.0
        alone = 1 - self.decodes_beside_prefills / decodes
        decode_s = min(self._all_s, max(0.0, self._all_s - self.prefill_s) / alone) if alone > 0 else 0.0
        prefill_s, served_s = self._all_s - decode_s, sum(step.latency_s for step in run.steps)
        under_way_s = agents * wall_s if run.info.window else sum(task.end_s - task.arrival_s for task in run.tasks)
        decoding = max(0.0, min(1.0, served_s / under_way_s) - prefill_s / under_way_s)
        others_prefilling = min(0.99, prefill_s / (wall_s * engines)) * max(0.0, 1 - engines / agents)
        return decoding / (1 + decoding * others_prefilling / (1 - others_prefilling))
