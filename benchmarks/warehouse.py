"""Times queries, the change feed and `load` on a mirror, before and after a sync.

    DESTINATION__POSTGRES__CREDENTIALS=URL python benchmarks/warehouse.py MIRROR MIRROR_AFTER_SYNC

It copies MIRROR, and replaces the schemas copima_benchmark* in the database, which must run on this Linux machine.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg2

from copima.storage.runs import read_runs

DATASET = "copima_benchmark"
QUERIES = {
    "count": "SELECT count(*) FROM issues",
    "join": "SELECT i.state, count(*) FROM issues AS i JOIN notes AS n ON n._parent = i.id GROUP BY 1",
}
EXPORT_SCRIPT = "import duckdb, sys; duckdb.connect(sys.argv[1], read_only=True).sql(sys.argv[2]).fetchall()"
COPY_SCRIPT = """
import pathlib, psycopg2, sys
with psycopg2.connect(sys.stdin.read()) as connection:
    for path in pathlib.Path(sys.argv[1]).glob("*.csv"):
        connection.cursor().copy_expert(f'COPY {sys.argv[2]}."{path.stem}" FROM STDIN CSV', path.open("rb"), 2**18)
"""


class Benchmark:
    def __init__(self, directory: Path) -> None:
        self.directory, self.root = directory, directory / "mirror"
        self.url = os.environ["DESTINATION__POSTGRES__CREDENTIALS"]
        self.environment = os.environ | {"XDG_CACHE_HOME": str(directory / "cache"), "COPIMA_OUTPUT": str(self.root)}
        self.connection = psycopg2.connect(self.url)
        self.connection.autocommit = True
        backend_status = Path(f"/proc/{self.connection.get_backend_pid()}/stat").read_text().split()
        self.server_status_path = Path(f"/proc/{backend_status[3]}/stat")

    def execute_sql(self, sql: str) -> list[tuple[str]]:
        with self.connection.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def get_server_seconds(self) -> float:
        """Return the CPU time of the server's processes that have ended."""
        return sum(map(int, self.server_status_path.read_text().split()[15:17])) / os.sysconf("SC_CLK_TCK")

    def time_command(self, name: str, *command: object, stdin: str = "") -> None:
        start_time, server_seconds = time.monotonic(), self.get_server_seconds()
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(list(map(str, command)), env=self.environment, text=True, **options)
        with process.stdin:
            process.stdin.write(stdin)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode, wall_seconds = status, time.monotonic() - start_time
        assert status == 0, f"{name} failed with the wait status {status}"
        time.sleep(0.3)
        seconds = (wall_seconds, usage.ru_utime + usage.ru_stime, self.get_server_seconds() - server_seconds)
        print(f"| {name} |", *(f"{second:.2f} |" for second in seconds), f"{usage.ru_maxrss // 1024} |", flush=True)

    def time_copima(self, name: str, *arguments: object) -> None:
        self.time_command(name, Path(sys.executable).with_name("copima"), *arguments)

    def time_queries(self, label: str, *options: str) -> None:
        for repetition in ("first", "second"):
            for name, sql in QUERIES.items():
                self.time_copima(f"{label}: {repetition} {name}", "query", sql, *options)

    def time_bare_copy(self) -> None:
        self.execute_sql(f"CREATE SCHEMA {DATASET}_copy")
        for (table,) in self.execute_sql(f"SELECT tablename FROM pg_tables WHERE schemaname = '{DATASET}'"):
            self.execute_sql(f'CREATE TABLE {DATASET}_copy."{table}" (LIKE {DATASET}."{table}")')
            with (self.directory / f"{table}.csv").open("wb") as file, self.connection.cursor() as cursor:
                cursor.copy_expert(f'COPY {DATASET}."{table}" TO STDOUT CSV', file)
        command = sys.executable, "-c", COPY_SCRIPT, self.directory, f"{DATASET}_copy"
        self.time_command("bare COPY", *command, stdin=self.url)

    def copy_mirror(self, source: Path) -> None:
        subprocess.run(["cp", "--archive", "--update", f"{source}/.", self.root], check=True)
        time.sleep(2)  # the cache reads a file again if it is this recent

    def run_all(self, mirror: Path, later_mirror: Path) -> None:
        self.execute_sql(f"DROP SCHEMA IF EXISTS {DATASET}, {DATASET}_staging, {DATASET}_copy CASCADE")
        self.execute_sql(f"DROP SCHEMA IF EXISTS {DATASET}_2, {DATASET}_2_staging CASCADE")
        self.copy_mirror(mirror)
        last_run, load = read_runs(self.root)[-1], ("load", "postgres", "--dataset", DATASET)
        print("| Command | Wall s | CPU s | Server CPU s | MB |\n|---|---|---|---|---|")
        self.time_queries("new mirror")
        self.time_copima("first load", *load)
        self.copy_mirror(later_mirror)
        self.time_queries("after the sync")
        self.time_copima("changes of the sync", "changes", "--after", last_run.last_sequence)
        self.time_copima("load after the sync", *load)
        self.time_queries("as of before the sync", "--as-of", str(last_run.finished_at))
        self.time_copima("diff", "diff", "--since", last_run.finished_at, "--format", "csv")
        self.time_copima("load without a change", *load)
        self.time_copima("first load, with cached views", "load", "postgres", "--dataset", f"{DATASET}_2")
        self.time_bare_copy()
        self.time_copima("all changes", "changes")
        self.time_copima("export", "export", "--to", export_path := self.directory / "export.duckdb")
        for name, sql in QUERIES.items():
            self.time_command(f"DuckDB on the export: {name}", sys.executable, "-c", EXPORT_SCRIPT, export_path, sql)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mirror", type=Path)
    parser.add_argument("later_mirror", type=Path)
    arguments = parser.parse_args()
    with TemporaryDirectory(prefix="copima-benchmark-") as directory:
        benchmark = Benchmark(Path(directory))
        with closing(benchmark.connection):
            benchmark.run_all(arguments.mirror, arguments.later_mirror)


if __name__ == "__main__":
    main()
