"""Times `copima cluster` on one scrapyd node and on two, with the same rate limit per node.

python benchmarks/two_nodes.py                      the fake GitLab
GITLAB_TOKEN=… python benchmarks/two_nodes.py --host http://127.0.0.1:8929
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from copima.demo import SIZES, USER_TOKEN, FakeGitLab, create_seeded_world

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from service.daemons import Daemon, copy_checkout


def time_command(directory: Path, *arguments: str) -> float:
    """Run copima with `arguments` in `directory`, and return its wall time in seconds."""
    start_time, environment = time.monotonic(), {"PATH": os.environ["PATH"], "HOME": str(directory)}
    command = [sys.executable, "-m", "copima", *arguments]
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return time.monotonic() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--host", help="a GitLab to crawl in place of the fake")
    parser.add_argument("--size", choices=SIZES, default="typical", help="the size of the fake GitLab")
    parser.add_argument(
        "--rate-limit", default="8", help="requests per second per node; keep it below the CPU-bound rate"
    )
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        host = options.host or stack.enter_context(FakeGitLab(create_seeded_world(options.size))).url
        token = os.environ.get("GITLAB_TOKEN", "") if options.host else USER_TOKEN
        checkout, node_options, crawl_seconds = copy_checkout(directory / "checkout"), [], []
        for node_count in (1, 2):
            daemon = Daemon(directory / f"node{node_count}", GITLAB_TOKEN=token)
            stack.callback(daemon.close)
            node_options += ["--node", daemon.start().deploy(checkout).url]
            shard_directory = directory / f"on-{node_count}"
            flags = ("--host", host, "--rate-limit", options.rate_limit, "--output", str(shard_directory))
            crawl_seconds.append(time_command(directory, "cluster", *node_options, *flags))
            request_counts = [
                yaml.safe_load(path.read_text())["requests"] for path in sorted(shard_directory.glob("*/progress.yaml"))
            ]
            print(f"{node_count} node(s): {crawl_seconds[-1]:.1f} s, requests {request_counts}", flush=True)
        merge_seconds = time_command(directory, "merge", str(shard_directory))
        print(f"merge: {merge_seconds:.1f} s")
        speedup, speedup_with_merge = (crawl_seconds[0] / (crawl_seconds[1] + extra) for extra in (0, merge_seconds))
        print(f"speed-up: {speedup:.2f}, or {speedup_with_merge:.2f} with the merge")


if __name__ == "__main__":
    main()
