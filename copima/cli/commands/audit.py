"""copima audit."""

import io
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from copima.analysis import require_extra
from copima.cli.commands.analysis import OutputFormat, UseCache
from copima.cli.flags import add_option_flags, load_config
from copima.cli.terminal import print_message
from copima.config.catalog import OPTIONS, find_closest_match
from copima.exceptions import CopimaError, UsageError

if TYPE_CHECKING:
    from copima.audit.results import CheckResult

MAX_DAYS = 36_500


def _select_checks(texts: Iterable[str], flag: str) -> set[str]:
    """Return the checks that `texts` select. A severity selects the checks with that severity or a higher one."""
    from copima.audit.checks import CHECKS, SEVERITIES

    choices = {name: {name} for name in CHECKS} | {"any": set(CHECKS), "all": set(CHECKS)}
    for rank, severity in enumerate(SEVERITIES):
        choices[severity] = {check.name for check in CHECKS.values() if check.severity in SEVERITIES[rank:]}
    names = [part.strip().lower().replace("-", "_") for text in texts for part in text.split(",") if part.strip()]
    if unknown := next((name for name in names if name not in choices), None):
        match = find_closest_match(unknown, {choice: choice for choice in choices})
        remedy = f"Did you mean {match}?" if match else f"Choose from: {', '.join(choices)}."
        raise UsageError(f"{flag}: there is no check or severity named {unknown!r}. {remedy}")
    if not names:
        raise UsageError(f"{flag} is empty. Pass checks, a severity or `any`, or omit the flag.")
    return set().union(*(choices[name] for name in names))


def _parse_since(text: str) -> datetime:
    from copima.config.values import parse_option_value

    now = datetime.now(UTC)
    if match := re.fullmatch(r"(\d{1,5}) ?d(ays?)?", text.strip().lower()):
        return now - timedelta(days=int(match[1]))
    try:
        since: datetime = parse_option_value(OPTIONS["since"], text)
    except ValueError as error:
        raise UsageError(f"--since {error}. A number of days, such as 90d, works too.") from None
    if since > now:
        raise UsageError("--since is in the future. Pass the date of the previous review.")
    return since


def _describe_failure(results: list[CheckResult], allows_unchecked: bool) -> str:
    with_findings = [result.check.name for result in results if result.findings]
    unchecked = [result.check.name for result in results if result.missing_inputs and not allows_unchecked]
    sentences = [f"Checks with findings: {', '.join(with_findings)}."] if with_findings else []
    if unchecked:
        sentences.append(f"Not checked in full: {', '.join(unchecked)}. Fetch their inputs, or pass --allow-unchecked.")
    return " ".join(sentences)


@add_option_flags("output.directory")
def audit(
    flags: dict[str, Any],
    only: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Run only these checks, or those of a severity and above.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="DATE|90d", help="Report merges and widened access from this date. (default: all)"),
    ] = None,
    dormant_days: Annotated[
        int, typer.Option(metavar="N", min=1, max=MAX_DAYS, help="The days without activity of a dormant account.")
    ] = 90,
    expiry_days: Annotated[
        int, typer.Option(metavar="N", min=0, max=MAX_DAYS, help="Report what expires within this many days.")
    ] = 30,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B|high|medium|any", help="Exit with 1 if one of these checks has findings or lacks input."
        ),
    ] = None,
    allow_unchecked: Annotated[
        bool, typer.Option("--allow-unchecked", help="With --fail-on, do not fail for missing input.")
    ] = False,
    output_format: Annotated[
        OutputFormat, typer.Option("--format", case_sensitive=False, help="The output format.")
    ] = OutputFormat.TABLE,
    use_cache: UseCache = True,
) -> None:
    """Review access: dormant accounts, privileged outsiders, expiring tokens, unreviewed merges and more."""
    require_extra("duckdb")
    from copima.audit.checks import CHECKS
    from copima.audit.output import WRITERS
    from copima.audit.runner import AuditOptions, run_audit

    failing_names = _select_checks(fail_on, "--fail-on") if fail_on else set()
    names = _select_checks(only, "--only") if only else set(CHECKS)
    if fail_on and failing_names.isdisjoint(names):
        raise UsageError("--only omits every check that --fail-on names, so the command could never fail.")
    options = AuditOptions(None if since is None else _parse_since(since), dormant_days, expiry_days, use_cache)
    root = load_config(flags).options.output
    if root != OPTIONS["output"].default or OPTIONS["output"].setting in flags:
        options = replace(options, output_flag=str(root))
    report = run_audit(root, (check for check in CHECKS.values() if check.name in names), options)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    WRITERS[output_format](report, sys.stdout)
    sys.stdout.flush()
    for warning in report.warnings:
        print_message(f"Warning: {warning}", err=True)
    if message := _describe_failure([r for r in report.results if r.check.name in failing_names], allow_unchecked):
        raise CopimaError(message)


def register_commands(app: typer.Typer) -> None:
    app.command()(audit)
