"""How long `diagnose` takes over a week of 50 replicas in a real Prometheus with its default limits.

    python -m benchmarks.diagnosis_prometheus [--replicas 50] [--days 7]

Every replica repeats one simulated server's pages, scraped every 30 s. The metric that finds the busiest hour is stored
for the whole time, and the others for the three hours around it, since no query reads more of them.
"""

import argparse
import re
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import urlopen

import loadgen
from benchmarks.diagnosis import Planted

SCRAPE_S = 30
LOAD = "vllm:e2e_request_latency_seconds_sum"
SERVER = Planted("llama-3.1-8b", "l40s", "coding", (8,), "--max-model-len 131072")


def samples_of(page, **labels):
    """Each series with further labels, and its value."""
    added = "".join(f'{name}="{value}",' for name, value in labels.items())
    for name, own, value in re.findall(r"^(vllm:\w+)\{(.*)\} (\S+)$", page, re.MULTILINE):
        if not name.endswith("_created"):
            yield f"{name}{{{added}{own}}}", float(value)


@contextmanager
def prometheus_with(samples):
    """The URL of a Prometheus on this machine that holds these samples, each a series, a value and a time."""
    with TemporaryDirectory() as name, socket.socket() as probe:
        folder = Path(name)
        with (folder / "samples").open("w") as file:
            file.writelines(f"{series} {value} {time_s:.3f}\n" for series, value, time_s in samples)
            file.write("# EOF\n")
        (folder / "config.yml").touch()
        fill = "promtool tsdb create-blocks-from openmetrics --quiet --max-block-duration 400h samples data"
        subprocess.run(fill.split(), cwd=folder, check=True)
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
        probe.close()
        start = f"prometheus --config.file config.yml --storage.tsdb.path data --web.listen-address {address}"
        with subprocess.Popen(start.split(), cwd=folder, stderr=subprocess.DEVNULL) as process:
            try:
                for _ in range(600):
                    with suppress(OSError), urlopen(f"http://{address}/-/ready", timeout=5):
                        break
                    time.sleep(0.1)
                yield f"http://{address}"
            finally:
                process.kill()


def week(replicas, days):
    pages = list(SERVER.pages(8, readings=3 * 3600 // SCRAPE_S))
    scrapes = days * 86_400 // SCRAPE_S
    began, busy_from = time.time() - scrapes * SCRAPE_S, scrapes // 3
    for replica in range(replicas):
        read = [dict(samples_of(page, instance=f"replica-{replica}")) for page in pages]
        load = next(series for series in read[0] if series.startswith(LOAD))
        for scrape in range(scrapes):
            page, time_s = read[min(max(scrape - busy_from, 0), len(read) - 1)], began + scrape * SCRAPE_S
            held = page if 0 <= scrape - busy_from < len(read) else {load: page[load]}
            yield from ((series, value, time_s) for series, value in held.items() if "seconds_bucket" not in series)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replicas", type=int, default=50)
    parser.add_argument("--days", type=int, default=7)
    given = parser.parse_args()
    with prometheus_with(week(given.replicas, given.days)) as url, TemporaryDirectory() as out:
        began = time.perf_counter()
        found = loadgen.diagnose(prometheus=url, since=f"{given.days}d", model=SERVER.model, card=SERVER.card, out=out)
        causes = [finding.cause for finding in found.findings]
        print(f"{time.perf_counter() - began:.1f} s for {found.observed.replicas} replicas: {causes}, {found.period}")


if __name__ == "__main__":
    main()
