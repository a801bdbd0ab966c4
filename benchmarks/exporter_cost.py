"""What --metrics-port costs the client: CPU for each request, beside writing its record, and for each scrape."""

import tempfile
from pathlib import Path
from time import process_time

from prometheus_client import generate_latest

from loadgen.core.observer import Observer
from loadgen.core.records import RunInfo, ServerInfo, StepRecord, TaskRecord
from loadgen.core.run_folder import RunWriter
from loadgen.live.telemetry.exporter import Exporter

TASKS, STEPS, SCRAPES = 5000, 6, 100
INFO = RunInfo(source="measured", agents=4, server=ServerInfo(block_size=16), joules=1.0)


def records():
    for task in range(TASKS):
        for step in range(STEPS):
            sizes = {"prompt_tokens": 2000 + 500 * step, "cached_tokens": 1500 + 500 * step, "output_tokens": 80}
            yield StepRecord(task=task, step=step, start_s=task + step, ttft_s=0.3, latency_s=2.0, **sizes)
        yield TaskRecord(task=task, arrival_s=task, end_s=task + 12, outcome="completed", solved=True)


def cpu_s(work, items):
    start = process_time()
    for item in items:
        work(item)
    return process_time() - start


def main():
    all_records = list(records())
    exporter = Exporter(9464)  # never entered, so nothing listens
    for arm in range(1, 9):
        observer = exporter.observer(f"arm {arm}", Observer())
        observer.describe(INFO)
        counting_s = cpu_s(observer.add, all_records)
        observer.end(INFO)
        if arm in (1, 8):
            scrape_s = cpu_s(generate_latest, [exporter] * SCRAPES) / SCRAPES
            print(f"A scrape with {arm} arm(s): {scrape_s * 1e3:.1f} ms")
    with tempfile.TemporaryDirectory() as folder, RunWriter(Path(folder), INFO) as writer:
        writing_s = cpu_s(writer.add, all_records)
    each_us = counting_s / (TASKS * STEPS) * 1e6
    print(f"Counting a request: {each_us:.0f} µs, {counting_s / writing_s:.1f} times what writing its record takes")


if __name__ == "__main__":
    main()
