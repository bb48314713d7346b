"""Feed exporters. They take the same options as Scrapy's exporters, and delegate other spiders' items to those."""

import pickle
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, Any

import orjson
from itemadapter import ItemAdapter
from scrapy.exporters import CsvItemExporter, JsonLinesItemExporter

from copima.items import RecordItem
from copima.storage.lines import encode_record
from copima.utils.spreadsheet import escape_formulas


class RecordLinesExporter(JsonLinesItemExporter):
    """A JSON Lines exporter. Without options, it uses the mirror's serialization, which is many times faster."""

    def __init__(self, file: Any, **options: Any) -> None:
        super().__init__(file, **options)
        is_utf8 = (self.encoding or "").lower() in ("utf-8", "utf8")
        self._has_default_options = is_utf8 and self.fields_to_export is None and len(self._kwargs) == 1

    def export_item(self, item: Any) -> None:
        if self._has_default_options and isinstance(item, RecordItem):
            try:
                self.file.write(encode_record(item))
                return
            except orjson.JSONEncodeError:  # a pipeline has added a value that only Scrapy's encoder supports
                pass
        super().export_item(item)


class SafeCsvExporter(CsvItemExporter):
    """Escapes spreadsheet formulas, and writes a nested value as JSON.

    Resources differ in their fields. Without `fields`, rows are buffered in a temporary file until all are known.
    """

    def __init__(self, file: Any, **options: Any) -> None:
        super().__init__(file, **options)
        self._field_names: dict[str, None] = {}
        self._spool: IO[bytes] | None = None if self.fields_to_export else TemporaryFile()  # noqa: SIM115

    def serialize_field(self, field: Any, name: str, value: Any) -> Any:
        if type(value) is dict and not field:
            with suppress(orjson.JSONEncodeError):  # Scrapy's conversion is slow, and only other types need it
                return escape_formulas(orjson.dumps(value).decode())
        if type(value) not in (str, int, bool, type(None)) or field:
            value = super().serialize_field(field, name, value)
        if isinstance(value, dict | list):
            value = orjson.dumps(value, default=str).decode()
        return escape_formulas(value) if isinstance(value, str) else value

    def export_item(self, item: Any) -> None:
        if not self._spool:
            super().export_item(item)
            return
        if isinstance(item, dict):  # a dict has no field metadata, which is slow to look up
            row = {name: self.serialize_field({}, name, value) for name, value in item.items()}
            self._field_names |= dict.fromkeys(row)
        else:
            row = dict(self.get_serialized_fields(item))
            self._field_names |= dict.fromkeys(ItemAdapter(item).field_names())
        pickle.dump(row, self._spool)

    def finish_exporting(self) -> None:
        if spool := self._spool:
            with spool:
                self._write_spooled_rows(spool)
        super().finish_exporting()

    def _write_spooled_rows(self, spool: IO[bytes]) -> None:
        size = spool.tell()
        spool.seek(0)
        if size and self.include_headers_line:
            self.csv_writer.writerow(map(escape_formulas, self._field_names))
        while spool.tell() < size:
            self.csv_writer.writerow(map(pickle.load(spool).get, self._field_names))
