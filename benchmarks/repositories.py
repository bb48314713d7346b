"""Measures step 4 on local repositories, which the bundled fake GitLab serves over HTTP.

python benchmarks/repositories.py PATH...                copima, plain Git, Perceval and PyDriller
python benchmarks/repositories.py --agreement PATH...    the records from REST that differ from those from Git
python benchmarks/repositories.py --generate 500000      a generated history, for copima's peak memory

PyDriller needs Git 2.46 or later.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from copima.demo import USER_TOKEN, FakeGitLab, adopt_repository

PROJECT_PATH = "benchmark/repository"
# Each tool is a Python program that takes the URL of the repository, and writes every commit's changed files.
# The first reports its own peak memory, without that of the Git processes.
COPIMA = """
import atexit, pathlib, resource
atexit.register(lambda: pathlib.Path("memory").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)))
from copima.cli.app import main
main()
"""
PEERS = {
    "git": """
import subprocess, sys
subprocess.run(["git", "clone", "--quiet", "--bare", sys.argv[1], "clone"], check=True)
subprocess.run(["git", "-C", "clone", "log", "--all", "--numstat"], stdout=open("commits", "w"), check=True)
""",
    "git-merges": """
import subprocess, sys
subprocess.run(["git", "clone", "--quiet", "--bare", sys.argv[1], "clone"], check=True)
command = ["git", "-C", "clone", "log", "--all", "--numstat", "--diff-merges=first-parent"]
subprocess.run(command, stdout=open("commits", "w"), check=True)
""",
    "perceval": """
import json, sys
from perceval.backends.core.git import Git
with open("commits", "w") as file:
    for item in Git(sys.argv[1], "clone").fetch():
        print(json.dumps(item["data"]), file=file)
""",
    "pydriller": """
import json, sys
from pydriller import Repository
with open("commits", "w") as file:
    repository = Repository(sys.argv[1], clone_repo_to=".", include_refs=True, include_remotes=True)
    for commit in repository.traverse_commits():
        files = [(each.new_path, each.old_path, each.added_lines, each.deleted_lines) for each in commit.modified_files]
        print(json.dumps([commit.hash, commit.author.email, commit.msg, files]), file=file)
""",
}


class Measurement(NamedTuple):
    wall_seconds: float
    # Of the tool and its child processes. The server's are not included.
    cpu_seconds: float


def run_git(directory: Path, *arguments: str | Path) -> None:
    subprocess.run(["git", "-C", directory, *arguments], check=True)


def copy_repository(source: Path, target: Path) -> None:
    """Copy the branches and tags. The fake applies the .gitattributes files in the work tree."""
    head = subprocess.check_output(["git", "-C", source, "symbolic-ref", "--short", "HEAD"], text=True).strip()
    run_git(target, "init", "--quiet", f"--initial-branch={head}")
    run_git(target, "fetch", "--quiet", "--update-head-ok", source.absolute(), "refs/heads/*:refs/heads/*", "--tags")
    run_git(target, "reset", "--quiet", "--hard")


def generate_repository(commit_count: int, target: Path) -> None:
    """Generate a repository in `target` with `commit_count` commits, each of which rewrites one of 400 files."""
    run_git(target, "init", "--quiet", "--initial-branch=main")
    with subprocess.Popen(["git", "-C", target, "fast-import", "--quiet"], stdin=subprocess.PIPE, text=True) as git:
        assert git.stdin
        git.stdin.writelines(
            f"commit refs/heads/main\ncommitter Author <author{number % 50}@example.org> {10**9 + number} +0000\n"
            f"data <<END\nChange {number}\nEND\n"
            f"M 644 inline d{number % 20}/f{number % 400}\ndata <<END\n{number}\nEND\n"
            for number in range(commit_count)
        )


@contextmanager
def serve_repository(path: Path) -> Iterator[str]:
    with FakeGitLab(serves_git=True, diff_max_bytes=2**30, diff_max_files=2**30) as gitlab:
        adopt_repository(gitlab.world.ensure_project(PROJECT_PATH, visibility="public"), path)
        yield gitlab.url


def measure_program(program: str, arguments: list[str], directory: Path) -> Measurement:
    directory.mkdir()
    environment = os.environ | {"GITLAB_TOKEN": USER_TOKEN, "HOME": str(directory), "XDG_CONFIG_HOME": str(directory)}
    command, start_time = [sys.executable, "-c", program, *arguments], time.monotonic()
    with (directory / "log").open("w") as log:
        process = subprocess.Popen(command, env=environment, cwd=directory, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((directory / "log").read_text()[-2000:])
    return Measurement(time.monotonic() - start_time, usage.ru_utime + usage.ru_stime)


def run_copima(url: str, directory: Path, mode: str, resources: str = "commit_files") -> Measurement:
    options = ["--host", url, "--rate-limit", "0", "--git", mode, "--with", resources]
    return measure_program(COPIMA, ["repository", *options], directory)


def compare_speed(url: str, directory: Path, peers: list[str], round_count: int) -> None:
    """Run the tools alternately for `round_count` rounds, and report each tool's fastest round."""
    results: dict[str, list[Measurement]] = {name: [] for name in ("copima", *peers)}
    for number in range(round_count):
        results["copima"].append(run_copima(url, directory / f"copima{number}", "always"))
        for name in peers:
            arguments = [f"{url}/{PROJECT_PATH}.git"]
            results[name].append(measure_program(PEERS[name], arguments, directory / f"{name}{number}"))
    print(f"{'':<12}{'wall seconds':>20}{'CPU seconds':>20}")
    for name, measurements in results.items():
        pairs = zip(min(measurements), min(results["copima"]), strict=True)
        print(f"{name:<12}" + "".join(f"{value:>11.1f} ({value / ours:5.2f}x)" for value, ours in pairs))
    megabytes = int((directory / "copima0/memory").read_text()) / (2**20 if sys.platform == "darwin" else 2**10)
    with (directory / "copima0/output" / PROJECT_PATH / "commits.jsonl").open("rb") as commits:
        print(f"copima stored {sum(1 for _ in commits):,} commits, with a peak of {megabytes:.0f} MB")


def compare_records(url: str, directory: Path) -> bool:
    """Return True if both transports have written the same lines."""
    lines: dict[str, set[tuple[str, bytes]]] = {}
    for mode in ("never", "always"):
        run_copima(url, directory / mode, mode, "commit_files,commit_diffs,files")
        paths = (directory / mode / "output" / PROJECT_PATH).glob("*.jsonl")
        lines[mode] = {(path.stem, line) for path in paths for line in path.read_bytes().splitlines()}
    rest_lines, git_lines = lines["never"], lines["always"]
    counts = [Counter(name for name, _ in each) for each in (git_lines, rest_lines - git_lines, git_lines - rest_lines)]
    print(f"{'':<14}{'records':>12}{'only REST':>12}{'only Git':>12}")
    for name in sorted(counts[0] | counts[1]):
        print(f"{name:<14}" + "".join(f"{count[name]:>12,}" for count in counts))
    for name, line in sorted(rest_lines ^ git_lines)[:10]:
        print("REST" if (name, line) in rest_lines else "Git ", name, line[:300])
    return rest_lines == git_lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--agreement", action="store_true")
    parser.add_argument("--generate", type=int, metavar="COMMIT_COUNT")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=1)
    options, is_equal = parser.parse_args(), True
    for source in [*options.paths, *filter(None, [options.generate])]:
        with TemporaryDirectory() as name:
            print(source, flush=True)
            (repository := Path(name, "server")).mkdir()
            copy_repository(source, repository) if isinstance(source, Path) else generate_repository(source, repository)
            with serve_repository(repository) as url:
                if options.agreement:
                    is_equal &= compare_records(url, Path(name))
                else:
                    compare_speed(url, Path(name), options.peers, options.rounds)
    sys.exit(not is_equal)


if __name__ == "__main__":
    main()
