"""A private PostgreSQL server for the tests, on the loopback interface."""

import os
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

PASSWORD = "warehouse-test-password"


def find_program_directory():
    """Return the directory of the PostgreSQL server's programs, which Debian does not put on the PATH."""
    candidates = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    return next((Path(path).resolve().parent for path in candidates if path), None)


@contextmanager
def start_postgres():
    """Yield the URL of the server's first database."""
    programs = find_program_directory()
    assert programs, "PostgreSQL is not installed. .ci/run installs it."
    user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with TemporaryDirectory(prefix="copima-postgres-") as directory:

        def run_program(name, *arguments):
            command = [programs / name, "--pgdata", f"{directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        Path(directory, "password").write_text(PASSWORD)
        for path in (directory, f"{directory}/password") if user else ():
            shutil.chown(path, user)
        run_program("initdb", "-Uloader", "-Ascram-sha-256", "--pwfile=password", "-EUTF8", "--locale=C", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -k {directory} -c fsync=off"
        run_program("pg_ctl", "start", "--wait", "--log", "log", "--options", options)
        try:
            yield f"postgresql://loader:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run_program("pg_ctl", "stop", "--mode", "immediate")


def execute_sql(url, sql):
    import psycopg2

    with closing(psycopg2.connect(url)) as connection, connection.cursor() as cursor:
        connection.autocommit = True
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else None
