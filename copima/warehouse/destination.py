"""Reads the state of a dataset in a dlt destination, and loads files into its tables."""

import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import dlt
import msgspec
from dlt.common.configuration.exceptions import ConfigFieldMissingException, ConfigurationException
from dlt.common.destination import Destination
from dlt.common.destination.exceptions import UnknownDestinationModule
from dlt.common.exceptions import MissingDependencyException, SignalReceivedException
from dlt.common.schema.typing import TTableSchemaColumns
from dlt.destinations.impl.filesystem.filesystem import FilesystemClient
from dlt.destinations.job_client_impl import SqlJobClientBase

from copima.analysis.rows import ROW_HASH, ROW_ID
from copima.analysis.views import MANIFEST_VIEW
from copima.exceptions import CopimaError, UsageError
from copima.warehouse.tables import FileFormat

PIPELINE_NAME = "copima"
DESTINATION_ALIASES = {"postgresql": "postgres"}
LOAD_SETTINGS = {
    # Deleted rows must not remain in the staging tables.
    "LOAD__TRUNCATE_STAGING_DATASET": "true",
    # Each worker is a connection. dlt's 20 would take a fifth of PostgreSQL's default limit.
    "LOAD__WORKERS": "4",
    # The tables themselves record the loaded rows. dlt's saved state is wrong after a kill.
    "RESTORE_FROM_DESTINATION": "false",
}

# In object storage, this file of the dataset lists the tables that copima has written.
STATE_FILE = "_copima.json"

type Disposition = Literal["append", "merge", "replace"]


class TableFile(NamedTuple):
    table: str
    columns: TTableSchemaColumns
    disposition: Disposition
    path: Path
    row_count: int
    # The checksum of the table after the load.
    version: str


class DatasetState(msgspec.Struct):
    mirror_id: str = ""
    # By table that copima has created: the checksum of its rows, as in `TableIndex.version`, or "" if it is unknown.
    versions: dict[str, str] = {}
    foreign_tables: list[str] = []


class Warehouse(ABC):
    file_format: FileFormat = "parquet"

    def __init__(self, pipeline: dlt.Pipeline, client: Any) -> None:
        self._pipeline, self._client, self.naming = pipeline, client, client.schema.naming

    @abstractmethod
    def read_state(self, tables: Sequence[str]) -> DatasetState:
        """Describe those of `tables` that exist."""

    def load_files(self, files: Sequence[TableFile], state: DatasetState) -> None:
        # dlt creates no table for a schema that it has loaded before, even if the table was dropped since.
        unique_hints: Any = {ROW_ID: {"x-load": secrets.token_hex(8)}}
        resources = [
            dlt.resource(
                [dlt.mark.with_file_import(str(file.path), self.file_format, file.row_count)],
                name=file.table,
                columns=file.columns,
                write_disposition=file.disposition,
            )
            for file in files
        ]
        resources[0].apply_hints(columns=unique_hints)
        self._pipeline.run(resources, loader_file_format=self.file_format)


class Database(Warehouse):
    """A SQL destination. Its tables are the state, which stays correct after a kill, a restore or a manual DELETE."""

    # The sum of 40-bit hashes can exceed a 64-bit integer.
    _sum_template = "sum(CAST({} AS DECIMAL))"

    def read_state(self, tables: Sequence[str]) -> DatasetState:
        with self._client:
            columns = {name: each for name, each in self._client.get_storage_tables(tables) if each}
        state = DatasetState(foreign_tables=[name for name in columns if ROW_HASH not in columns[name]])
        with self._client.sql_client as client:
            checksum = self._sum_template.format(client.escape_column_name(ROW_HASH))
            if queries := [
                f"SELECT '{name}', count(*), {checksum} FROM {client.make_qualified_table_name(name)}"
                for name in columns
                if name not in state.foreign_tables
            ]:
                rows = client.execute_sql(" UNION ALL ".join(queries))
                state.versions = {name: f"{count}-{int(total or 0)}" for name, count, total in rows}
        if MANIFEST_VIEW in state.versions:
            state.mirror_id = max(
                (mirror_id for (mirror_id,) in self.read_rows(MANIFEST_VIEW, "mirror_id")), default=""
            )
        return state

    def read_rows(self, table: str, *columns: str) -> Iterator[Sequence[Any]]:
        with self._client.sql_client as client:
            names = ", ".join(map(client.escape_column_name, columns))
            with client.execute_query(f"SELECT {names} FROM {client.make_qualified_table_name(table)}") as cursor:
                while rows := cursor.fetchmany(50_000):
                    yield from rows

    def create_indexes(self, tables: Iterable[str]) -> None:
        """Do nothing, since a columnar database needs no index."""


class PostgresDatabase(Database):
    file_format, _sum_template = "csv", "sum({})"

    def create_indexes(self, tables: Iterable[str]) -> None:
        """Index the key of each of `tables`. dlt does not, so each merge would read the whole table."""
        with self._client.sql_client as client:
            query = "SELECT indexname FROM pg_indexes WHERE schemaname = %s"
            existing_names = {name for (name,) in client.execute_sql(query, client.dataset_name)}
            for name in (name for name in tables if f"{name}{ROW_ID}" not in existing_names):
                index, table = client.escape_column_name(f"{name}{ROW_ID}"), client.make_qualified_table_name(name)
                client.execute_sql(f"CREATE INDEX {index} ON {table} ({ROW_ID}) INCLUDE ({ROW_HASH})")


class ObjectStorage(Warehouse):
    """An object storage destination. A table is a directory of Parquet files, which can be replaced but not merged."""

    @property
    def _state_path(self) -> str:
        return cast(str, self._client.pathlib.join(self._client.dataset_path, STATE_FILE))

    def read_state(self, tables: Sequence[str]) -> DatasetState:
        state = DatasetState()
        with suppress(FileNotFoundError):
            state = msgspec.json.decode(self._client.fs_client.cat_file(self._state_path), type=DatasetState)
        existing_tables = [name for name, columns in self._client.get_storage_tables(tables) if columns]
        state.foreign_tables = [name for name in existing_tables if name not in state.versions]
        state.versions = {name: version for name, version in state.versions.items() if name in existing_tables}
        return state

    def load_files(self, files: Sequence[TableFile], state: DatasetState) -> None:
        self._client.initialize_storage()
        self._write_state(state, {file.table: "" for file in files})
        super().load_files(files, state)
        self._write_state(state, {file.table: file.version for file in files})

    def _write_state(self, state: DatasetState, versions: Mapping[str, str]) -> None:
        storage, temporary_path = self._client.fs_client, f"{self._state_path}.new"
        storage.pipe_file(
            temporary_path, msgspec.json.encode(DatasetState(state.mirror_id, {**state.versions, **versions}))
        )
        storage.mv(temporary_path, self._state_path)


def connect_to_warehouse(name: str, dataset: str, working_directory: Path) -> Warehouse:
    """Connect to the destination `name`.

    `working_directory` must be new: dlt would load the pending package of a killed run, and skip the new files.
    """
    for variable, value in LOAD_SETTINGS.items():
        os.environ.setdefault(variable, value)
    destination: Any = Destination.from_reference(DESTINATION_ALIASES.get(name.lower(), name.lower()))
    if is_postgres := isinstance(destination, dlt.destinations.postgres):
        from copima.warehouse.postgres import PostgresDestination

        destination = PostgresDestination(destination_name=destination.destination_name)
    pipeline = dlt.pipeline(PIPELINE_NAME, str(working_directory), destination=destination, dataset_name=dataset)
    client = pipeline.destination_client()
    if isinstance(client, FilesystemClient):
        return ObjectStorage(pipeline, client)
    if isinstance(client, SqlJobClientBase):
        return (PostgresDatabase if is_postgres else Database)(pipeline, client)
    raise UsageError(f"The destination {name} is neither a SQL database nor object storage. Pass one such as postgres.")


@contextmanager
def convert_dlt_errors(name: str) -> Iterator[None]:
    try:
        yield
    except CopimaError:
        raise
    except Exception as error:  # each database driver and storage library has its own exception types
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        raise _convert_error(name, causes) from None


def _convert_error(name: str, causes: list[BaseException]) -> BaseException:
    for cause in causes:
        match cause:
            case SignalReceivedException() | KeyboardInterrupt():
                return KeyboardInterrupt()
            case UnknownDestinationModule():
                return UsageError(f"dlt has no destination named {name}. Pass one such as postgres or filesystem.")
            case MissingDependencyException():
                return UsageError(
                    f"The destination {name} needs more packages. Run: pip install {cause._to_pip_install()}"
                )
            case ConfigFieldMissingException():
                prefix = f"DESTINATION__{DESTINATION_ALIASES.get(name.lower(), name).upper()}__"
                variable = f"{prefix}BUCKET_URL" if "bucket_url" in cause.fields else f"{prefix}CREDENTIALS"
                return UsageError(
                    f"The destination {name} is not configured: it lacks {', '.join(cause.fields)}. "
                    f"Set the environment variable {variable}, or write .dlt/secrets.toml."
                )
    if any(isinstance(cause, ConfigurationException) for cause in causes):
        # dlt's message can quote the value, and so a password.
        return UsageError(f"The configuration of the destination {name} is invalid. Check its credentials' format.")
    reason = " ".join(str(causes[-1]).partition("Traceback (most recent")[0].split())[:600]
    return CopimaError(f"The load into {name} failed: {reason} The next load continues where this one has stopped.")
