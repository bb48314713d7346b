import pytest
from unit.gitlab.graphql.driver import run_tasks

from copima.demo import FakeGitLab
from copima.gitlab.graphql.recovery import split_fields
from copima.gitlab.graphql.tasks import ListReference, PlanPages


@pytest.fixture
def server():
    """A fake GitLab, which is not listening, with two projects of eight issues that have a note each."""
    gitlab = FakeGitLab()
    for project in map(gitlab.world.ensure_project, ("acme/app", "acme/lib")):
        for _ in range(8):
            gitlab.world.add_row("notes", gitlab.world.add_row("issues", project))
    return gitlab


def fetch_issues(server):
    targets = (
        ListReference("issues:Project.issues", each.id, children=("notes",))
        for each in server.world.get_rows("projects")
    )
    records, gaps = run_tasks(server, map(PlanPages, targets))
    return {resource: {record["id"]: record for record in each} for resource, each in records.items()}, gaps


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize("field", ["title", "description"])
def test_failing_field_costs_only_that_field_of_that_row(server, field, crash):
    expected, _ = fetch_issues(server)
    issue = server.world.get_rows("issues")[3]
    server.world.make_field_fail(issue, field, causes_http_500=crash)
    records, gaps = fetch_issues(server)
    del expected["issues"][issue.id][field]
    assert records == expected
    assert [(gap.reason, gap.key, gap.detail.partition(":")[0]) for gap in gaps] == [("failed", issue.id, field)]


def test_row_whose_key_fails_is_skipped_and_reported(server):
    expected, _ = fetch_issues(server)
    issue = server.world.get_rows("issues")[3]
    server.world.make_field_fail(issue, "id", causes_http_500=True)
    records, gaps = fetch_issues(server)
    assert records["issues"].keys() == expected["issues"].keys() - {issue.id}
    assert [(gap.area, gap.reason, gap.key) for gap in gaps] == [(issue.area.id, "failed", None)]


def test_timeouts_lose_no_record(server):
    expected, _ = fetch_issues(server)
    server.settings.timeout_rows = 20
    assert fetch_issues(server) == (expected, [])


@pytest.mark.parametrize(
    ("suspects", "should_halve", "expected"),
    [("b", True, ["acd", "b"]), ("", True, ["ab", "cd"]), ("", False, ["abcd"]), ("abcd", True, list("abcd"))],
)
def test_split_fields_isolates_suspects_or_halves(suspects, should_halve, expected):
    assert split_fields(list("abcd"), list(suspects), should_halve=should_halve) == list(map(tuple, expected))
