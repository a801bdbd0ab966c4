"""How often `diagnose` names a planted cause, and whether the cure's true gain lies in its range.

    python -m benchmarks.diagnosis [--servers 100] [--seed 0] [--traces FOLDER]

Each server is simulated under traffic that the diagnosis does not assume, and writes the stand-in's /metrics pages.
The diagnosis gets those pages, the model and the card. The true gain comes from simulating the same traffic with the
cure. A draw is kept if its planted cause costs at least 15% and no other cure gains as much; a healthy one, if no cure
gains 5%.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from random import Random
from statistics import median
from time import process_time
from types import SimpleNamespace

from msgspec.structs import replace as with_fields

from loadgen import InputError, Load
from loadgen.core.shape import Segment, first_tokens
from loadgen.diagnosis.diagnose import examine
from loadgen.diagnosis.sources import Page, Reading, engines_of
from loadgen.sim.acceptance.rates import DraftRates
from loadgen.sim.engine.engine import SchedulerStuck
from loadgen.sim.resolve import resolve_setup
from loadgen.sim.simulation import Simulation
from loadgen.sim.stand_in.metrics import Metrics
from loadgen.workload.sessions import Sessions
from loadgen.workload.sources import sessions_of

SERVERS = (
    ("llama-3.1-8b", "l40s"),
    ("llama-3.1-8b", "h100-sxm"),
    ("llama-3.1-8b", "a100-80gb"),
    ("qwen3.5-27b-int4", "h100-sxm"),
    ("qwen3.5-27b-int4", "l40s"),
    ("qwen3.5-27b-int4", "rtx-5090"),
)
CAUSES = ("evictions", "queueing", "prefix_caching_off", "changing_prompts", "speculation_loses", "uneven_replicas")
READINGS = 40
STEPS = 800


@cache
def sessions_for(traffic, changing):
    """`changing` is the number of tokens after which each prompt holds the time of day."""
    load = Load(trace=Path(traffic)) if Path(traffic).exists() else Load(tasks=traffic)
    sessions = sessions_of(load)
    if changing is None:
        return sessions

    def stamped(task, steps, name):
        for number, step in enumerate(steps):
            kept = first_tokens(step.prompt, min(changing, step.prompt_tokens - 1))
            rest = Segment(f"{task}/{name}/{number}", step.prompt_tokens - sum(part.tokens for part in kept))
            subagents = tuple(tuple(stamped(task, own, f"{name}.{number}.{n}")) for n, own in enumerate(step.subagents))
            yield with_fields(step, prompt=(*kept, rest), subagents=subagents)

    return Sessions([with_fields(shape, steps=tuple(stamped(shape.task, shape.steps, 0))) for shape in sessions.shapes])


@dataclass(frozen=True)
class Planted:
    model: str
    card: str
    traffic: str
    agents: tuple[int, ...]  # on each replica
    flags: str = ""
    changing: int | None = None
    acceptance: tuple[float, ...] = ()

    def with_flags(self, flags):
        return replace(self, flags=f"{self.flags} {flags}")

    def window(self, agents):
        setup = resolve_setup(self.model, self.card, None, self.flags)
        rates = DraftRates(self.acceptance, "measured") if self.acceptance else None
        simulation = Simulation(
            server=setup.start(), hardware=setup.hardware, agents=agents, acceptance=rates, sampled=False
        )
        return simulation, simulation.window(sessions_for(self.traffic, self.changing), seed=1)

    def rate(self):
        return sum(_summary(self, agents).tasks_per_hour for agents in self.agents)

    def pages(self, agents, readings=READINGS):
        """As long as a few hundred requests take."""
        summary = _summary(self, agents)
        gap_s = max(1.0, max(300, 8 * agents) * summary.wall_s / summary.steps / readings)
        simulation, window = self.window(agents)
        (served,), events = window._fleet.engines, window._fleet.events
        metrics = Metrics([SimpleNamespace(engine=served.engine, joules=lambda: 0)], simulation.server, "served")
        reply = served._reply

        def observed(on_reply, request, first_token_s):
            metrics.observe_tokens(0, first_token_s - request.arrival_s, first=True)
            metrics.observe_request(0, request, request.arrival_s, request.arrival_s)
            reply(on_reply, request, first_token_s)

        served._reply = observed
        for _ in range(readings):
            events.run_until(events.now_s + gap_s)
            served.catch_up()
            yield metrics.page().decode()

    def reading(self):
        pages = [
            (time_s, replace(Page.parse(text, ""), process=f"replica {replica}"))
            for replica, agents in enumerate(self.agents)
            for time_s, text in enumerate(self.pages(agents))
        ]
        return Reading(engines_of(pages), "a simulated period")

    def cured(self, cause, flags=()):
        if cause == "changing_prompts":
            return replace(self, changing=None)
        if cause == "uneven_replicas":
            return replace(self, agents=(round(sum(self.agents) / len(self.agents)),) * len(self.agents))
        usual = {
            "evictions": "--kv-offloading-size 256",
            "queueing": "--max-num-seqs 64",
            "prefix_caching_off": "--enable-prefix-caching",
            "speculation_loses": "--speculative-config None",
        }
        return self.with_flags(" ".join(flags) or usual[cause])

    def gain(self, cause, flags=()):
        return self.cured(cause, flags).rate() / self.rate() - 1


def _summary(planted, agents):
    return _measured(replace(planted, agents=()), agents)


@cache
def _measured(planted, agents):
    return planted.window(agents)[1].measure(steps=max(STEPS, 12 * agents))


def drafting(method, depth):
    return f"""--speculative-config '{{"method":"{method}","num_speculative_tokens":{depth}}}'"""


def draw(rng, cause, traffics):
    model, card = rng.choice(SERVERS)
    traffic, hybrid = rng.choice(traffics), model.startswith("qwen3.5")
    context = 16384 if traffic in ("default", "support") else 131072
    server = Planted(model, card, traffic, (1,), f"--max-model-len {context} --max-num-seqs 64")
    summary = _summary(server, 1)
    fit = summary.kv_cache_tokens / (summary.prompt_tokens / summary.steps + 3000 * hybrid)
    agents = max(2, min(48, round(fit * rng.uniform(0.2, 0.6))))
    server = replace(server, agents=(agents,))
    if cause == "evictions":
        if fit < 24:
            return replace(server, agents=(round(fit * rng.uniform(1.3, 2.5)) + 1,))
        blocks = resolve_setup(model, card, None, server.flags).start().engine.blocks
        cut = f"--num-gpu-blocks-override {round(blocks * agents / fit * rng.uniform(0.3, 0.7))}"
        return server.with_flags(cut)
    if cause == "queueing":
        return server.with_flags(f"--max-num-seqs {max(1, agents // rng.choice((2, 3, 4)))}")
    if cause == "prefix_caching_off":
        return server.with_flags("--no-enable-prefix-caching")
    if cause == "changing_prompts":
        return replace(server, changing=rng.choice((20, 20, 1000)))
    if cause == "speculation_loses":
        method, first = "mtp" if hybrid else "ngram", rng.uniform(0.05, 0.3)
        server = server.with_flags(drafting(method, 3))
        return replace(server, acceptance=(first, first**2, first**3))
    if cause == "uneven_replicas":
        return replace(server, agents=(2 * agents - 1, 1))
    if hybrid and rng.random() < 0.5:
        return replace(server.with_flags(drafting("mtp", 1)), acceptance=(0.85,))
    return replace(server, agents=(agents,) * rng.choice((1, 1, 2)))


def is_fair(server, cause):
    planted = server.gain(cause) if cause else 0.05
    if cause and planted < 0.15:
        return False
    others = {"evictions", *["speculation_loses"] * bool(server.acceptance)} - {cause}
    return all(server.gain(other) < planted for other in others)


def judge(number, seed, traffics):
    rng, cause = Random(f"{seed}/{number}"), (*CAUSES, None, None)[number % (len(CAUSES) + 2)]
    while True:
        try:
            if is_fair(server := draw(rng, cause, traffics), cause):
                break
        except (InputError, SchedulerStuck):  # vLLM would not start, or hangs
            continue
    reading, began = server.reading(), process_time()
    diagnosis, _ = examine(reading, server.model, server.card)
    first = next(iter(diagnosis.findings), None)
    result = SimpleNamespace(cause=cause, found=first and first.cause, first=first, seconds=process_time() - began)
    result.truth = server.gain(cause, first.flags) if first and first.cause == cause else None
    result.unpriced = next((each.cause for each in examine(reading, None, None)[0].findings), None)
    stated = f"{first.change} {first.change_range} {' '.join(first.flags)}" if first else diagnosis.why_unpriced or ""
    print(
        f"{number:3} {server.model} {server.card} {Path(server.traffic).name} {server.agents}: {cause} -> "
        f"{result.found} ({result.unpriced} unpriced), true {result.truth and round(result.truth, 2)}, stated {stated}",
        flush=True,
    )
    return result


def report(results):
    planted, healthy = ([each for each in results if bool(each.cause) == kind] for kind in (True, False))
    right = [each for each in planted if each.found == each.cause]
    priced = [each for each in right if each.first.change_range]
    inside = sum(each.first.change_range[0] <= each.truth <= each.first.change_range[1] for each in priced)
    widths = [
        (each.first.change_range[1] - each.first.change_range[0]) / 2 / (1 + each.first.change) for each in priced
    ]
    print(f"The first finding is right for {len(right)} of {len(planted)} planted causes.")
    print(f"Always naming one cause would be right for {max(sum(e.cause == c for e in planted) for c in CAUSES)}.")
    print(f"{sum(bool(each.found) for each in healthy)} of {len(healthy)} healthy servers get a finding.")
    print(
        f"Without model and card: {sum(each.unpriced == each.cause for each in planted)} right, and "
        f"{sum(bool(each.unpriced) for each in healthy)} false alarms."
    )
    print(f"The true gain is within the range in {inside} of {len(right)}. Its median width is ±{median(widths):.0%}.")
    seconds = [each.seconds for each in results]
    print(f"A diagnosis takes {median(seconds):.1f} s of CPU at the median, and {max(seconds):.1f} s at most.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--servers", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--traces", nargs="*", default=[], help="Logs of real sessions, beside the built-in workloads.")
    given = parser.parse_args()
    traffics = ("default", "coding", "support", *given.traces)
    with ProcessPoolExecutor(given.workers) as pool:
        report(list(pool.map(partial(judge, seed=given.seed, traffics=traffics), range(given.servers))))


if __name__ == "__main__":
    main()
