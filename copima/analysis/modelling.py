"""Keeps the cached table of each modelled view equal to the result of its SQL."""

import sys
from collections.abc import Mapping

import duckdb

from copima.analysis.columns import AREA_COLUMN
from copima.analysis.models import Model, read_sql_file
from copima.analysis.outline import hash_values
from copima.analysis.rows import ROW_HASH, ROW_HASH_BITS, ROW_ID
from copima.analysis.tables import TableIndex, TableStore, format_value_list, list_changed_areas, quote_literal

MACROS_FILE = "macros"
# A model is computed for one batch of areas at a time. About this many input rows limit the memory that it needs.
MAX_BATCH_ROW_COUNT = 400_000


def create_macros(db: duckdb.DuckDBPyConnection) -> None:
    # Pseudonyms are computed from str.casefold(), which differs from lower() in these characters.
    characters = (each for each in map(chr, range(min(0x1E950, sys.maxunicode))) if each.casefold() != each.lower())
    items = ", ".join(f"{quote_literal(each)}: {quote_literal(each.casefold())}" for each in (*characters, "İ"))
    db.execute(f"CREATE OR REPLACE MACRO fold_character(c) AS coalesce(MAP {{{items}}}[c], lower(c))")
    db.execute(read_sql_file(MACROS_FILE))


def build_model_query(model: Model, input_queries: Mapping[str, str]) -> str:
    inputs = ", ".join(f'"{name}" AS NOT MATERIALIZED ({input_queries[name]})' for name in model.inputs)
    return f"WITH {inputs} FROM (\n{model.read_sql()}\n)"


class ModelTables:
    def __init__(self, store: TableStore, prefix: str = "") -> None:
        """`prefix` is prepended to the name of each table in `store`."""
        self._store, self._prefix, self._has_macros = store, prefix, False

    def require_macros(self) -> None:
        if not self._has_macros:
            create_macros(self._store.db)
            self._has_macros = True

    def update_table(self, model: Model, inputs: Mapping[str, TableIndex]) -> TableIndex:
        store, table, area_inputs = self._store, self._prefix + model.name, model.area_inputs.split()
        definition = duckdb.__version__, model.key, model.read_sql(), read_sql_file(MACROS_FILE)
        global_versions = [inputs[name].version for name in model.global_inputs.split()]
        signature = hash_values(definition, global_versions, [inputs[name].signature for name in area_inputs])
        index = store.read_index(table, signature)
        input_hash = hash_values([inputs[name].version for name in area_inputs])
        if index.base and index.input_hash == input_hash:
            return index
        self.require_macros()
        queries = {name: store.build_query(inputs[name]) for name in model.inputs}
        area_hashes = self._hash_areas([queries[name] for name in area_inputs])
        if not index.base:
            row_count = sum(part.row_count for name in area_inputs for part in inputs[name].list_parts())
            batch_count, parts = row_count // MAX_BATCH_ROW_COUNT + 1, []
            for batch_index in range(batch_count):
                batch_queries = _filter_areas(
                    model, queries, f"WHERE hash({AREA_COLUMN}) % {batch_count} = {batch_index}"
                )
                parts.append(store.write_part(table, _add_row_hashes(model, batch_queries)))
            store.apply_changes(table, index, parts)
        elif changed_ids := list_changed_areas(index.area_hashes, area_hashes):
            condition = f"WHERE {AREA_COLUMN} IN {format_value_list(changed_ids)}"
            queries = _filter_areas(model, queries, condition)
            changes = f"""
                WITH new_rows AS MATERIALIZED ({_add_row_hashes(model, queries)}),
                old_rows AS MATERIALIZED (SELECT {ROW_ID}, {ROW_HASH} FROM ({store.build_query(index)}) {condition})
                FROM new_rows ANTI JOIN old_rows USING ({ROW_ID}, {ROW_HASH})
                UNION ALL BY NAME SELECT {ROW_ID} FROM old_rows ANTI JOIN new_rows USING ({ROW_ID})
            """
            store.apply_changes(table, index, [store.write_part(table, changes)])
        index.input_hash, index.area_hashes = input_hash, area_hashes
        store.write_index(table, index)
        return index

    def _hash_areas(self, queries: list[str]) -> dict[str, int]:
        if not queries:
            return {}
        sums = " UNION ALL ".join(
            f"SELECT {AREA_COLUMN}, hash({query_index}, sum({ROW_HASH})) AS checksum FROM ({query}) GROUP BY 1"
            for query_index, query in enumerate(queries)
        )
        query = f"SELECT {AREA_COLUMN}, bit_xor(checksum) FROM ({sums}) WHERE {AREA_COLUMN} NOTNULL GROUP BY 1"
        return dict(self._store.db.execute(query).fetchall())


def _filter_areas(model: Model, queries: dict[str, str], condition: str) -> dict[str, str]:
    return queries | {name: f"FROM ({queries[name]}) {condition}" for name in model.area_inputs.split()}


def _add_row_hashes(model: Model, input_queries: Mapping[str, str]) -> str:
    return (
        f"SELECT *, (hash(hash({model.key})) >> 1)::BIGINT AS {ROW_ID},"
        f" (hash(hash(model_row)) >> {64 - ROW_HASH_BITS})::BIGINT AS {ROW_HASH}"
        f" FROM ({build_model_query(model, input_queries)}) AS model_row"
    )
