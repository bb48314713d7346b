"""Selects a sample of the mirror's projects, and verifies each."""

import asyncio

from copima.analysis import require_extra
from copima.exceptions import CopimaError, UsageError
from copima.gitlab.http import ApiRequest
from copima.records import ANONYMOUS
from copima.verification.checks import (
    NOTES,
    PROJECT_CHECKS,
)
from copima.verification.project import ACCESS_VIEW, ProjectVerifier, VerificationRun
from copima.verification.rest_list import SendRequest
from copima.verification.results import Outcome
from copima.verification.sampling import sample_keys

MAX_CONCURRENT_PROJECTS = 4


async def verify_sample(run: VerificationRun, send: SendRequest) -> None:
    await _check_account(run, send)
    projects = {project.id: project for project in run.reader.list_projects()}
    resources = {check.resource for check in (*PROJECT_CHECKS, NOTES)}
    sizes = {p.id: sum(run.reader.get_size(p, resource) for resource in resources) for p in projects.values()}
    sample = [projects[project_id] for project_id in sample_keys(sizes, run.sample_size, run.seed)]
    run.result.project_count = len(sample)
    _load_grants(run, [project.id for project in sample])

    async def verify_remaining_projects() -> None:
        while sample:
            await ProjectVerifier(run, sample.pop(), send).verify_project()

    await asyncio.gather(*(verify_remaining_projects() for _ in range(MAX_CONCURRENT_PROJECTS)))


def _load_grants(run: VerificationRun, project_ids: list[str]) -> None:
    if run.reader.account_ids == {ANONYMOUS}:  # GitLab returns neither members nor shares of a project without a token
        return
    try:
        require_extra("duckdb")
    except UsageError:
        run.result.add_outcome(ACCESS_VIEW, Outcome.UNVERIFIED, "the view needs copima's analysis extra")
        return
    from copima.verification.grants import load_grants

    run.grants = load_grants(run.reader.root, project_ids)


async def _check_account(run: VerificationRun, send: SendRequest) -> None:
    """Raise UsageError unless the token's user has crawled the mirror. Another user can read other records."""
    response = await send(ApiRequest("/api/v4/user"))
    run.result.request_count += 1
    if response.status == 200 and isinstance(response.data, dict) and "id" in response.data:
        account_id = str(response.data["id"])
    elif response.status == 401 and not response.error:
        account_id = "anonymous"
    else:
        raise CopimaError(f"GET /api/v4/user failed ({response.error or response.message}). Run `copima test`.")
    expected_ids = run.reader.account_ids
    if run.reader.is_pseudonymized and account_id != "anonymous":  # the stored ids are pseudonyms
        is_expected = expected_ids != {"anonymous"}
    else:
        is_expected = account_id in expected_ids
    if expected_ids and not is_expected:
        subject = "without a valid token" if account_id == "anonymous" else f"as user {account_id}"
        raise UsageError(
            f"The mirror was not crawled {subject}, and each account sees other records. "
            "Verify it with the credentials that the crawl used."
        )
