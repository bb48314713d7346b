"""Runs the checks on a mirror."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from importlib.resources import files
from pathlib import Path

from copima.analysis.views import MirrorViews, open_views
from copima.audit.checks import Check, Requirement
from copima.audit.inputs import AuditInputs
from copima.audit.results import AuditReport, CheckResult, Finding
from copima.records import INSTANCE
from copima.storage.coverage import get_coverage

# A check can omit these columns.
OPTIONAL_COLUMNS = ("_area", "_area_path", "user_id", "record_id")
FINDINGS_SQL = """
SELECT _area_path, username, detail, _area, user_id, record_id
FROM (SELECT {empty_columns} WHERE false UNION ALL BY NAME FROM (
{check}
)) AS findings
LEFT JOIN (SELECT id, username FROM users) ON id = user_id
ORDER BY _area_path NULLS FIRST, username, length(record_id), record_id, detail
"""
MAX_MIRROR_AGE = timedelta(days=7)


@dataclass(frozen=True)
class AuditOptions:
    since: datetime | None = None
    dormant_days: int = 90
    expiry_days: int = 30
    use_cache: bool = True
    # The value of --output for the commands that the report suggests, or "" if they need none.
    output_flag: str = ""


def run_audit(root: Path, checks: Iterable[Check], options: AuditOptions) -> AuditReport:
    now = datetime.now(UTC)
    with open_views(root, use_cache=options.use_cache) as views, ExitStack() as stack:

        def open_earlier_views(time: datetime) -> MirrorViews:
            return stack.enter_context(open_views(root, use_cache=options.use_cache, as_of=time))

        users_fetched_at = get_coverage(views.mirror.state, INSTANCE, "users").last_attempt
        variables = {
            "now": (now.isoformat(), "TIMESTAMPTZ"),
            "since": (options.since and options.since.isoformat(), "TIMESTAMPTZ"),
            "users_fetched_at": (users_fetched_at or now.isoformat(), "TIMESTAMPTZ"),
            "dormant_days": (options.dormant_days, "INTEGER"),
            "expiry_days": (options.expiry_days, "INTEGER"),
        }
        for name, (value, type_name) in variables.items():
            views.db.execute(f"SET VARIABLE {name} = ?::{type_name}", [value])
        views.db.execute(files(__package__).joinpath("setup.sql").read_text("utf-8"))
        inputs, checks = AuditInputs(views, open_earlier_views, options.since, options.output_flag), list(checks)
        results = [_run_check(views, inputs, check) for check in checks]
        steps = views.mirror.get_steps()
        fetched_at = min((step.finished_at for step in steps.values() if step.finished_at), default=None)
        warnings = list(_list_warnings(views, checks, fetched_at, now))
        return AuditReport(views.manifest["host"], fetched_at, results, warnings)


def _run_check(views: MirrorViews, inputs: AuditInputs, check: Check) -> CheckResult:
    missing_inputs, sql = inputs.list_missing_inputs(check), check.read_sql()
    if any(missing_input.is_total for missing_input in missing_inputs):
        return CheckResult(check, [], missing_inputs)
    identifiers = set(re.findall(r"\w+", re.sub("--.*", "", sql)))
    views.load_views("users", *(view for view in views.list_views() if view in identifiers))
    empty_columns = ", ".join(f"NULL::VARCHAR AS {name}" for name in OPTIONAL_COLUMNS)
    rows = views.db.execute(FINDINGS_SQL.format(empty_columns=empty_columns, check=sql)).fetchall()
    return CheckResult(check, [Finding(*row) for row in rows], missing_inputs)


def _list_warnings(views: MirrorViews, checks: list[Check], fetched_at: str | None, now: datetime) -> Iterator[str]:
    if fetched_at and now - datetime.fromisoformat(fetched_at) > MAX_MIRROR_AGE:
        yield f"The mirror was last updated at {fetched_at}. Run `copima sync` first."
    if not views.is_administrator_mirror and any(Requirement.GRANTS in check.requirements for check in checks):
        yield (
            "No administrator has crawled this mirror, so the audit lacks the groups and projects that the account "
            "cannot read, and the access that their members have through shares."
        )
