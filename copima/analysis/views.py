"""A DuckDB connection with a view of each resource in a mirror, and with the modelled views."""

import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import duckdb
import msgspec
import orjson
from filelock import FileLock

from copima.analysis.chunks import HIDDEN_COLUMNS
from copima.analysis.columns import GAPS_VIEW, format_sql_type, get_view_columns, list_file_views, list_stored_resources
from copima.analysis.files import FileTables
from copima.analysis.modelling import ModelTables, build_model_query
from copima.analysis.models import MODELS
from copima.analysis.outline import MirrorOutline
from copima.analysis.past.mirror import describe_lost_versions, restore_manifest
from copima.analysis.past.tables import PAST_PREFIX, PastTables
from copima.analysis.past.timeline import find_point_in_time
from copima.analysis.rows import ROW_HASH, ROW_ID
from copima.analysis.tables import TableIndex, TableStore, quote_literal
from copima.exceptions import CopimaError
from copima.gitlab.resources import RESOURCES
from copima.records import GapReason
from copima.storage.cache import open_cache_directory
from copima.storage.coverage import describe_coverage
from copima.storage.manifest import Manifest, read_manifest
from copima.storage.reader import MirrorReader, require_mirror
from copima.utils import filesystem

EXPORT_FORMAT_VERSION = 2
MANIFEST_VIEW = "manifest"
OFFLINE_SETTINGS = {"autoinstall_known_extensions": "false", "autoload_known_extensions": "false"}
# Each thread buffers one row group, so these make the memory use independent of the mirror's size and the CPU count.
LOW_MEMORY_SETTINGS = {"threads": "2", "preserve_insertion_order": "false"}
TABLES_DIRECTORY, LOCK_FILE = "tables", "@lock"


class MirrorViews:
    """The views of one mirror. A view exists after `load_views`, and has the rows that the mirror had then."""

    def __init__(self, root: Path, manifest: Manifest, store: TableStore, as_of: datetime | None = None) -> None:
        self.root, self.db, self._store, self._description = root, store.db, store, manifest
        self._lock = FileLock(store.directory / LOCK_FILE, mode=0o600)
        self.cache_directory = store.directory.parent
        self._models = ModelTables(store, PAST_PREFIX if as_of else "")
        self._point = as_of and find_point_in_time(root, self.outline.header, manifest, as_of)
        if self._point:
            self._description, self.outline.past_coverage = (
                restore_manifest(manifest, self._point),
                self._point.coverage,
            )
        self._past_tables = self._point and PastTables(self.outline, store, self._point)
        self._tables: dict[str, TableIndex] = {}
        self._file_views = list_file_views()
        # A plugin's resource takes precedence over a modelled view of the same name.
        self._model_names = [name for name in MODELS if name not in self._file_views]
        self._requested_views: list[str] = []
        self.manifest: dict[str, Any] = msgspec.to_builtins(self._description)
        manifest_json = orjson.dumps(self.manifest, default=str).decode()
        self.db.execute(
            f"CREATE VIEW {MANIFEST_VIEW} AS SELECT {EXPORT_FORMAT_VERSION} AS exportFormat,"
            f" {quote_literal(self.manifest['host'])} AS host,"
            f" {quote_literal(manifest_json)}::JSON AS manifest"
        )

    @cached_property
    def outline(self) -> MirrorOutline:
        return MirrorOutline(self.root, self._store.directory)

    @cached_property
    def _files(self) -> FileTables:
        return FileTables(self.outline, self._store)

    @property
    def mirror(self) -> MirrorReader:
        return self.outline.mirror

    @property
    def is_administrator_mirror(self) -> bool:
        return any(account.endswith("/admin") for account in self._description.accounts)

    def list_views(self) -> list[str]:
        return [*self._file_views, *(name for name in self._model_names if MODELS[name].is_public)]

    def load_views(self, *views: str) -> None:
        for view in views:
            self._create_view(view, self.get_table_query(view))

    def get_table_query(self, view: str) -> str:
        """Update the cached table of `view`, and return SQL that reads it, including its hidden columns."""
        self._requested_views.append(view)
        with self._lock:
            return self._store.build_query(self._update_table(view))

    def get_table_version(self, view: str) -> str:
        """Return the checksum of the rows that `get_table_query` has returned."""
        return self._tables[view].version

    def _update_table(self, name: str) -> TableIndex:
        if name not in self._tables:
            if name in self._model_names:
                inputs = {each: self._update_table(each) for each in MODELS[name].inputs}
                index = self._models.update_table(MODELS[name], inputs)
            else:
                index = self._files.update_table(name)
                index = self._past_tables.update_table(name, index) if self._past_tables else index
            self._store.retain_files(index)
            self._tables[name] = index
        return self._tables[name]

    def _create_view(self, view: str, query: str) -> None:
        hidden_columns = ", ".join(HIDDEN_COLUMNS if view in self._file_views else (ROW_ID, ROW_HASH))
        self.db.execute(f'CREATE OR REPLACE VIEW "{view}" AS SELECT * EXCLUDE ({hidden_columns}) FROM ({query})')

    def declare_views(self) -> None:
        """Declare the columns of each unloaded view, for SHOW TABLES and DESCRIBE. Reading one is an error."""
        self._models.require_macros()
        queries = {}
        for view in self._file_views:
            types = {name: format_sql_type(each) for name, each in get_view_columns(view).items()}
            queries[view] = "SELECT " + ", ".join(f'NULL::{each} AS "{name}"' for name, each in types.items())
        for name in self._model_names:
            columns = self.db.sql(build_model_query(MODELS[name], queries)).description
            queries[name] = "SELECT " + ", ".join(f'NULL::{each} AS "{column}"' for column, each, *_ in columns)
        for view in self.list_views():
            condition = f"error('Name {view} in the query to read it')"
            self.db.execute(f'CREATE VIEW IF NOT EXISTS "{view}" AS {queries[view]} WHERE {condition}')

    def get_warnings(self, resources: Collection[str] | None = None) -> list[str]:
        """Return the reasons why `resources`, or else the loaded views, can have fewer records than the server."""
        if resources is None:
            # An optional input that was never fetched gets a warning about the model that lacks it.
            resources = [name for name in self._tables if name in self._requested_views or not self._is_omitted(name)]
        resources = [name for name in list_stored_resources() if name in resources]
        # The manifest is read again, because a crawl can have started.
        steps = (self._description if self._point else read_manifest(self.root) or self._description).steps
        warnings = [*self._point.warnings] if self._point else []
        warnings += describe_lost_versions(sum(index.lost_row_count for index in self._tables.values()))
        for name in sorted({RESOURCES[view].step for view in resources}):
            if (step := steps.get(name)) and step.state != "complete":
                warnings.append(f"The step {name} is {step.state}, so its records may be missing or out of date.")
        for resource in resources:
            if (counts := self.outline.get_coverage(resource)).keys() - {"complete"}:
                has_gaps = counts.keys() & set(get_args(GapReason))
                remedy = f" The view {GAPS_VIEW} has details." if has_gaps else ""
                remedy = self._suggest_crawl([resource]) if self._is_omitted(resource) else remedy
                warnings.append(f"{resource}: {describe_coverage(counts)}.{remedy}")
        return [
            *warnings,
            *self._describe_omitted_inputs(),
            *self._describe_model_gaps(),
            *self._describe_damaged_files(),
        ]

    def _suggest_crawl(self, resources: Iterable[str]) -> str:
        option = f"--with {','.join(resources)}"
        return f" No crawl had run with {option} by then." if self._point else f" Crawl with {option}."

    def _is_omitted(self, name: str) -> bool:
        is_optional = name in RESOURCES and RESOURCES[name].is_optional
        return is_optional and self.outline.get_coverage(name).keys() <= {"never_fetched"}

    def _describe_omitted_inputs(self) -> Iterator[str]:
        for model in (MODELS[name] for name in self._model_names if name in self._requested_views):
            if omitted := {name: text for name, text in model.optional_inputs.items() if self._is_omitted(name)}:
                yield f"{model.name} lacks {'; '.join(omitted.values())}.{self._suggest_crawl(omitted)}"

    def _describe_model_gaps(self) -> Iterator[str]:
        for model in (MODELS[name] for name in self._model_names if name in self._requested_views):
            if model.gap_causes:
                gaps = self.get_table_query(view := f"{model.name}_gaps")
                query = f"SELECT reason, count(DISTINCT _area), min(_area_path) FROM ({gaps}) GROUP BY 1 ORDER BY 1"
                for reason, area_count, path in self.db.execute(query).fetchall():
                    yield (
                        f"{model.name} may be incomplete for {area_count:,} of the areas, such as {path}: "
                        f"{model.gap_causes[reason]}. The view {view} has details."
                    )
            if model.hidden_rows and not self.is_administrator_mirror:
                yield f"{model.name} lacks {model.hidden_rows}. Only an administrator's crawl has all."

    def _describe_damaged_files(self) -> Iterator[str]:
        if not self._tables:
            return
        if missing_files := [name for names in self._files.missing_files.values() for name in names]:
            yield f"Missing files: {len(missing_files):,}, such as {missing_files[0]}. The next sync fetches them."
        if counts := {name: n for index in self._tables.values() for name, n in index.invalid_line_counts.items()}:
            yield (
                f"Truncated or invalid lines skipped: {sum(counts.values()):,}, for example in {min(counts)}."
                " The next crawl repairs them."
            )

    def save_outline(self) -> None:
        if self._tables:
            self.outline.save_file()


def _create_views(
    stack: ExitStack,
    root: Path,
    temporary_parent: Path | None,
    use_cache: bool,
    as_of: datetime | None,
    settings: dict[str, str],
) -> MirrorViews:
    manifest = require_mirror(root)
    temporary_directory = Path(stack.enter_context(TemporaryDirectory(prefix="copima-", dir=temporary_parent)))
    cache_directory = ((use_cache and open_cache_directory(root)) or temporary_directory) / TABLES_DIRECTORY
    filesystem.create_directory(cache_directory)
    required_settings = {"temp_directory": f"{temporary_directory}/@spill", "python_enable_replacements": "false"}
    db = duckdb.connect(config={**OFFLINE_SETTINGS, **required_settings, **settings})
    db.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false; SET lock_configuration = true")
    return MirrorViews(root, manifest, TableStore(cache_directory, db, stack), as_of)


@contextmanager
def _convert_duckdb_errors() -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, RuntimeError) as error:
        if str(error) == "Query interrupted":
            raise KeyboardInterrupt from None  # DuckDB handled the SIGINT
        raise CopimaError(f"DuckDB failed: {error}") from None


@contextmanager
def open_views(
    root: Path,
    temporary_parent: Path | None = None,
    *,
    use_cache: bool = True,
    as_of: datetime | None = None,
    **settings: str,
) -> Iterator[MirrorViews]:
    """Yield the views of `root`. Without `use_cache` or a usable cache, tables are built in a temporary directory."""
    with _convert_duckdb_errors(), ExitStack() as stack:
        views = _create_views(stack, root, temporary_parent, use_cache, as_of, settings)
        stack.callback(views.db.close)
        yield views
        views.save_outline()


def connect_to_views(
    root: Path, names: Collection[str] | None = None, *, use_cache: bool = True, as_of: datetime | None = None
) -> tuple[duckdb.DuckDBPyConnection, list[str]]:
    """Return a connection that has the views in `names`, or else all, and the coverage warnings."""
    with _convert_duckdb_errors(), ExitStack() as stack:
        views = _create_views(stack, root, None, use_cache, as_of, {})
        views.load_views(*(views.list_views() if names is None else names))
        warnings = views.get_warnings(views.outline.list_reported_resources() if names is None else None)
        views.save_outline()
        weakref.finalize(views.db, stack.pop_all().close)
        return views.db, warnings
