"""The result of an audit."""

from typing import Literal, NamedTuple

from msgspec import Struct

from copima.audit.checks import Check

Status = Literal["findings", "no_findings", "partly_checked", "not_checked"]


class Finding(Struct, frozen=True, gc=False):
    area: str | None
    user: str | None
    detail: str
    area_id: str | None
    user_id: str | None
    # The id of the membership, token or merge request, the invited group's id, or the branch's name.
    record_id: str | None


class MissingInput(Struct, frozen=True):
    reason: str
    # The command that fetches the input, and its prerequisites, such as an administrator's token.
    command: str
    prerequisite: str = ""
    # True if the check cannot run at all without this input.
    is_total: bool = False


class CheckResult(NamedTuple):
    check: Check
    findings: list[Finding]
    missing_inputs: list[MissingInput]

    @property
    def status(self) -> Status:
        if any(missing_input.is_total for missing_input in self.missing_inputs):
            return "not_checked"
        if self.missing_inputs:
            return "partly_checked"
        return "findings" if self.findings else "no_findings"


class AuditReport(NamedTuple):
    host: str
    # When the oldest of the mirror's steps was last finished.
    fetched_at: str | None
    results: list[CheckResult]
    warnings: list[str]
