"""The size of a run's page, and its CPU time beside that of reading and summarising the run.

Usage: python benchmarks/page_cost.py      Exits with 1 if a page is over 500 kB, or costs over twice the reading.
"""

import random
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from loadgen.analysis.run.summarize import summarize
from loadgen.core.records import Run, RunInfo, Sample, ServerInfo, StepRecord, TaskRecord
from loadgen.core.run_folder import read_run, write_run
from loadgen.report.document import Document
from loadgen.report.html.histories import run_charts
from loadgen.report.html.page import as_page
from loadgen.report.terminal import print_table

STEPS, STEPS_A_TASK, BLOCK = 100_000, 10, 16


def noisy_run(agents: int) -> Run:
    """Each step's reuse is drawn at random, which is the worst case for the timeline's size."""
    chance, free_at = random.Random(0), [0.0] * agents
    run = Run(info=RunInfo(source="simulated", agents=agents, server=ServerInfo(block_size=BLOCK)))
    for task in range(STEPS // STEPS_A_TASK):
        agent = task % agents
        arrival_s = free_at[agent]
        for step in range(STEPS_A_TASK):
            record = StepRecord(
                task=task, step=step, agent=agent, start_s=free_at[agent], latency_s=chance.random() * 4
            )
            record.prompt_tokens, record.cached_tokens = BLOCK * (step + 1) + 1, BLOCK * chance.randint(0, step)
            run.add(record)
            free_at[agent] = record.end_s
        run.add(TaskRecord(task=task, arrival_s=arrival_s, end_s=free_at[agent], outcome="completed"))
    run.samples = [Sample(time_s=at, kv_usage=chance.random(), preemptions=at) for at in range(int(max(free_at)))]
    return run


def main() -> None:
    rows, missed = [], False
    for agents in (4, 64, 2000):
        with TemporaryDirectory() as folder:
            write_run(Path(folder), noisy_run(agents))
            start = time.process_time()
            run = read_run(Path(folder))
            summary = summarize(run)
        read = time.process_time()
        size = len(as_page(Document("run", f"{summary.steps} steps", list(run_charts(run)))).encode())
        reading_s, page_s = read - start, time.process_time() - read
        rows.append((f"{agents:,}", f"{STEPS:,}", f"{size // 1000} kB", f"{reading_s:.2f} s", f"{page_s:.2f} s"))
        missed |= size > 500_000 or page_s > 2 * reading_s
    print_table(("Agents", "Steps", "Page", "Reading", "Drawing"), rows)
    sys.exit(missed)


if __name__ == "__main__":
    main()
