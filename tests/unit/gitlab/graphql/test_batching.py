from hypothesis import given, settings
from hypothesis import strategies as st
from unit.gitlab.graphql.driver import create_services, run_tasks

from copima.demo import FakeGitLab
from copima.gitlab.graphql.batching import MAX_QUERY_LENGTH, BatchQuery
from copima.gitlab.graphql.tasks import FetchPage, ListReference, PagePosition, PlanPages
from copima.gitlab.graphql.transport import create_list_handlers

SOURCES = ("issues:Project.issues", "merge_requests:Project.mergeRequests", "labels:Project.labels")


def create_query(complexity_limit=250, row_limit=2000):
    services = create_services(complexity_limit)
    return BatchQuery(create_list_handlers(services), services.builder.capabilities, row_limit)


def create_tasks(source_name, project_count, row_count):
    targets = (
        ListReference(source_name, f"gid://gitlab/Project/{n}", children=("notes",)) for n in range(project_count)
    )
    return [FetchPage(target, PagePosition(remaining_row_count=row_count)) for target in targets]


@given(
    st.lists(st.tuples(st.sampled_from(SOURCES), st.integers(1, 120), st.integers(1, 300)), min_size=1, max_size=6),
    st.integers(200, 300),
    st.integers(40, 3000),
)
@settings(derandomize=True, max_examples=60, deadline=None)
def test_query_takes_at_least_one_task_and_respects_its_limits(task_groups, complexity_limit, row_limit):
    query = create_query(complexity_limit, row_limit)
    added_count = sum(query.add_tasks(create_tasks(*group)) for group in task_groups)
    assert 1 <= added_count == len(query.entries)
    assert query.complexity <= complexity_limit
    assert query.row_count <= row_limit + 1
    assert len(query.build_body()["query"]) <= MAX_QUERY_LENGTH


def test_lists_of_the_same_projects_share_one_block():
    query = create_query()
    for source_name in SOURCES[:2]:
        assert query.add_tasks([PlanPages(task.target) for task in create_tasks(source_name, 50, 1)]) == 50
    assert query.build_body()["query"].count("projects(") == 1


def test_short_lists_of_many_projects_take_two_requests():
    gitlab = FakeGitLab()
    projects = [gitlab.world.ensure_project(f"acme/app{index}") for index in range(20)]
    expected_areas = {gitlab.world.add_row("issues", project).id: project.id for project in projects}
    records, _ = run_tasks(gitlab, [PlanPages(ListReference(SOURCES[0], project.id)) for project in projects])
    assert {record["id"]: record["_area"] for record in records["issues"]} == expected_areas
    assert len(gitlab.request_log) == 2
