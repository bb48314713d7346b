"""Runs copima, a python-gitlab script and Perceval against one server, and prints their costs and record counts.

python benchmarks/compare.py                           the bundled fake GitLab
GITLAB_TOKEN=… python benchmarks/compare.py --url URL   any server, with no client-side rate limit

With --steps-1-to-3, no tool reads repositories. Server CPU time is shown for a server that reports it at /-/stats.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import yaml
from server_load import ServerLoad, measure_server_load

from copima.demo import SIZES, USER_TOKEN
from copima.storage.reader import open_mirror

COPIMA_COMMANDS = {"copima": "crawl", "copima-sync": "sync"}
TOOLS = (*COPIMA_COMMANDS, "python-gitlab", "perceval")


@dataclass
class ResourceUsage:
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float
    server_load: ServerLoad


@dataclass
class BenchmarkResult:
    tool: str
    request_count: int
    usage: ResourceUsage
    record_counts: Counter[str]


@contextmanager
def start_fake_gitlab(size: str, seed: int) -> Iterator[str]:
    options = f"--size {size} --seed {seed} --request-ms 30 --row-ms 1".split()
    with subprocess.Popen([sys.executable, "-m", "copima.demo", *options], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().strip()
        finally:
            server.kill()


@dataclass
class Benchmark:
    url: str
    token: str
    home_directory: Path
    includes_repositories: bool

    def measure_process(self, arguments: list[str]) -> ResourceUsage:
        """Run Python with `arguments`."""
        environment = os.environ | {"GITLAB_TOKEN": self.token, "XDG_CONFIG_HOME": str(self.home_directory)}
        log_path, command = self.home_directory / "log", [sys.executable, *arguments]
        with measure_server_load(self.url, self.token) as server_load, log_path.open("w") as log:
            start_time = time.monotonic()
            process = subprocess.Popen(command, env=environment, cwd=self.home_directory, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            wall_seconds = time.monotonic() - start_time
        if status:
            sys.exit(log_path.read_text()[-2000:])
        megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return ResourceUsage(wall_seconds, usage.ru_utime + usage.ru_stime, megabytes, server_load)

    def run_tool(self, tool: str) -> BenchmarkResult:
        return self._run_copima(tool) if tool in COPIMA_COMMANDS else self._run_peer(tool)

    def _run_copima(self, tool: str) -> BenchmarkResult:
        output_directory = self.home_directory / "mirror"
        options = ["--host", self.url, "--output", str(output_directory), "--rate-limit", "0"]
        options += [] if self.includes_repositories else ["--steps", "areas,users,resources"]
        usage = self.measure_process(["-m", "copima", COPIMA_COMMANDS[tool], *options])
        request_count = yaml.safe_load((output_directory / "progress.yaml").read_text())["requests"]
        return BenchmarkResult(tool, request_count, usage, open_mirror(output_directory).state.count_records())

    def _run_peer(self, tool: str) -> BenchmarkResult:
        script, output_directory = Path(__file__).absolute().with_name("peers.py"), self.home_directory / tool
        flags = ["--repositories"] if self.includes_repositories else []
        usage = self.measure_process([str(script), tool, self.url, str(output_directory), *flags])
        counts = Counter({file.stem: file.read_bytes().count(b"\n") for file in output_directory.glob("*.jsonl")})
        return BenchmarkResult(tool, int((output_directory / "requests.txt").read_text()), usage, counts)


MEASURES: dict[str, Callable[[BenchmarkResult], float]] = {
    "requests": lambda result: result.request_count,
    "wall seconds": lambda result: result.usage.wall_seconds,
    "records per second": lambda result: result.record_counts.total() / result.usage.wall_seconds,
    "server CPU seconds": lambda result: result.usage.server_load.cpu_seconds,
    "server CPU ms per record": lambda r: 1000 * r.usage.server_load.cpu_seconds / r.record_counts.total(),
    "bystander ms, median": lambda result: 1000 * median(result.usage.server_load.bystander_seconds),
    "bystander ms, maximum": lambda result: 1000 * max(result.usage.server_load.bystander_seconds),
    "client CPU seconds": lambda result: result.usage.cpu_seconds,
    "client peak MB": lambda result: result.usage.peak_megabytes,
    "records": lambda result: result.record_counts.total(),
}


def print_results(results: list[BenchmarkResult]) -> None:
    print(f"{'':<26}" + "".join(f"{result.tool:>22}" for result in results))
    for name, get_value in MEASURES.items():
        if (values := [get_value(result) for result in results])[0]:
            print(f"{name:<26}" + "".join(f"{value:>13,.1f} ({value / values[0]:5.2f}x)" for value in values))
    for name in dict.fromkeys(name for result in results for name in result.record_counts):
        print(f"  {name:<24}" + "".join(f"{result.record_counts[name]:>11,}{'':11}" for result in results))


def draw_chart(results: list[BenchmarkResult], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.1), layout="constrained")
    titles = ("requests", "server CPU ms per record", "records per second")
    results = [result for result in results if result.tool != "copima-sync"]
    for axes, title in zip(figure.subplots(1, 3, sharey=True), titles, strict=True):
        colours = ["#1f6feb" if result.tool == "copima" else "#9aa4af" for result in results]
        bars = axes.barh([result.tool for result in results], list(map(MEASURES[title], results)), color=colours)
        axes.bar_label(bars, fmt=lambda value: f"{value:,.1f}".removesuffix(".0"), padding=3)
        axes.set(title=title, xticks=[], xmargin=0.3, ylim=(len(results) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url")
    parser.add_argument("--size", choices=SIZES, default="small", help="the size of the fake GitLab")
    parser.add_argument("--seed", type=int, default=1, help="the random seed of the fake GitLab")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--steps-1-to-3", action="store_true", help="leave out branches, tags, commits and trees")
    parser.add_argument("--chart", type=Path, help="also write a chart of the results to this image file")
    arguments = parser.parse_args()
    if arguments.url and not os.environ.get("GITLAB_TOKEN"):
        parser.error("--url needs GITLAB_TOKEN")

    def run_tools(url: str, token: str) -> list[BenchmarkResult]:
        with TemporaryDirectory() as directory:
            benchmark = Benchmark(url, token, Path(directory), includes_repositories=not arguments.steps_1_to_3)
            return list(map(benchmark.run_tool, arguments.tools))

    if arguments.url:
        results = run_tools(arguments.url.rstrip("/"), os.environ["GITLAB_TOKEN"])
    else:
        with start_fake_gitlab(arguments.size, arguments.seed) as url:
            results = run_tools(url, USER_TOKEN)
    print_results(results)
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
