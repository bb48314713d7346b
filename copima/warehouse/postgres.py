"""dlt's PostgreSQL destination, with a COPY that keeps empty strings. dlt's own converts them to NULL."""

from pathlib import Path

from dlt.common.destination.client import HasFollowupJobs, LoadJob, RunnableLoadJob
from dlt.common.destination.typing import PreparedTableSchema
from dlt.destinations import postgres
from dlt.destinations.impl.postgres.postgres import PostgresClient


class _CopyJob(RunnableLoadJob, HasFollowupJobs):
    _job_client: PostgresClient

    def run(self) -> None:
        client = self._job_client.sql_client
        with Path(self._file_path).open("rb") as file, client.begin_transaction():
            columns = ", ".join(map(client.escape_column_name, file.readline().decode().strip().split(",")))
            table = client.make_qualified_table_name(self.load_table_name)
            with client.native_connection.cursor() as cursor:
                cursor.copy_expert(f"COPY {table} ({columns}) FROM STDIN (FORMAT csv, ENCODING 'utf8')", file, 2**18)


class _Client(PostgresClient):
    def create_load_job(
        self, table: PreparedTableSchema, file_path: str, load_id: str, restore: bool = False
    ) -> LoadJob:
        if file_path.endswith(".csv"):
            return _CopyJob(file_path)
        return super().create_load_job(table, file_path, load_id, restore)


class PostgresDestination(postgres):
    @property
    def client_class(self) -> type[PostgresClient]:
        return _Client
