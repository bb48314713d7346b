"""Writes an audit's report as text, CSV or JSON. Each format lists the missing inputs."""

import csv
from collections.abc import Callable, Iterator
from typing import TextIO

import msgspec
import orjson

from copima.audit.results import AuditReport, CheckResult, Finding, MissingInput
from copima.utils.spreadsheet import escape_formulas
from copima.utils.text import escape_control_characters, format_table

MAX_TABLE_FINDINGS = 10
CSV_COLUMNS = ("check", "severity", "status", *Finding.__struct_fields__, "command")


def describe_result(result: CheckResult) -> str:
    count = len(result.findings)
    findings = f"{count:,} finding{'s' * (count != 1)}"
    return {
        "findings": findings,
        "no_findings": "no findings",
        "partly_checked": f"{findings}; partly not checked" if count else "partly not checked",
        "not_checked": "not checked",
    }[result.status]


def _describe_missing_input(missing: MissingInput) -> str:
    return missing.reason + (f" (needs {missing.prerequisite})" if missing.prerequisite else "")


def _format_section(result: CheckResult) -> Iterator[str]:
    yield f"{result.check.title} ({result.check.name}): {describe_result(result)}"
    rows = [
        [escape_control_characters(text or "") for text in (each.area, each.user or each.user_id, each.detail)]
        for each in result.findings[:MAX_TABLE_FINDINGS]
    ]
    columns = [column for column in zip(*rows, strict=True) if any(column)]
    if columns:
        yield from (f"  {line}" for line in format_table(list(zip(*columns, strict=True)), "<" * len(columns)))
    if omitted_count := len(result.findings) - len(rows):
        yield f"  and {omitted_count:,} more. --format csv or json prints all."
    for missing in result.missing_inputs:
        yield f"  Not checked: {_describe_missing_input(missing)}." + f" Run: {missing.command}" * bool(missing.command)


def _write_table(report: AuditReport, output: TextIO) -> None:
    lines = [f"An audit of {report.host}, as mirrored at {report.fetched_at or 'an unknown time'}.", ""]
    rows = [[result.check.name, result.check.severity, describe_result(result)] for result in report.results]
    lines += format_table([["Check", "Severity", "Result"], *rows], "<<<")
    for result in report.results:
        if result.status != "no_findings":
            lines += ["", *_format_section(result)]
    output.writelines(escape_control_characters(line) + "\n" for line in lines)


def _write_csv(report: AuditReport, output: TextIO) -> None:
    """Write a CSV row for each finding, each missing input, and each check that has neither."""
    writer, is_terminal = csv.DictWriter(output, CSV_COLUMNS), output.isatty()

    def write_row(result: CheckResult, status: str, **cells: str | None) -> None:
        texts = {name: escape_formulas(text or "") for name, text in cells.items()}
        texts = {name: escape_control_characters(text) for name, text in texts.items()} if is_terminal else texts
        writer.writerow({"check": result.check.name, "severity": result.check.severity, "status": status, **texts})

    writer.writeheader()
    for result in report.results:
        for finding in result.findings:
            write_row(result, "finding", **msgspec.structs.asdict(finding))
        for missing in result.missing_inputs:
            write_row(result, "not_checked", detail=_describe_missing_input(missing), command=missing.command)
        if result.status == "no_findings":
            write_row(result, "no_findings")


def _write_json(report: AuditReport, output: TextIO) -> None:
    checks = [
        {
            "name": result.check.name,
            "title": result.check.title,
            "severity": result.check.severity,
            "status": result.status,
            "findings": msgspec.to_builtins(result.findings),
            "not_checked": [
                {"reason": each.reason, "command": each.command or None, "needs": each.prerequisite or None}
                for each in result.missing_inputs
            ],
        }
        for result in report.results
    ]
    content = {"host": report.host, "fetched_at": report.fetched_at, "checks": checks, "warnings": report.warnings}
    text = orjson.dumps(content, option=orjson.OPT_INDENT_2).decode()
    output.write("\n".join(map(escape_control_characters, text.split("\n"))) if output.isatty() else text)
    output.write("\n")


WRITERS: dict[str, Callable[[AuditReport, TextIO], None]] = {
    "table": _write_table,
    "csv": _write_csv,
    "json": _write_json,
}
