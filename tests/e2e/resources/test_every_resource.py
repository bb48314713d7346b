"""The contract of every declared resource. Each fixture crawls all resources once, and each test checks one."""

import re
import signal
from collections import Counter

import pytest
from e2e.resources.factories import FACTORIES, GIT_ONLY_RESOURCES
from e2e.resources.scenario import ALL_API_RESOURCES, AREA_RESOURCES, Scenario, find_resource_files, get_dependencies
from harness import read_gaps, read_records

from copima.demo import FakeResponse
from copima.gitlab.resources import RESOURCES, REST_SOURCES

PAGE_SIZE = 3
for_every_resource = pytest.mark.parametrize("resource", FACTORIES)
# An area always has exactly one record of project_features, and of each resource of settings.
LIST_RESOURCES = {name: RESOURCES[name] for name in FACTORIES if not name.endswith(("_features", "_settings"))}
for_every_list = pytest.mark.parametrize("resource", LIST_RESOURCES)
PER_RECORD_SOURCES = [source for source in REST_SOURCES.values() if source.endpoint.parent]


@pytest.fixture(scope="module")
def create_scenario(tmp_path_factory):
    return lambda **settings: Scenario(tmp_path_factory.mktemp("scenario"), **settings)


@pytest.fixture(scope="module")
def paginated_crawl(create_scenario):
    with create_scenario(max_page_size=PAGE_SIZE) as scenario:
        scenario.create_records(PAGE_SIZE + 1)
        return scenario.run_crawl()


@pytest.fixture(scope="module")
def many_areas_crawl(create_scenario):
    with create_scenario(max_page_size=PAGE_SIZE) as scenario:
        scenario.create_records(1, area_count=PAGE_SIZE + 1)
        return scenario.run_crawl()


@pytest.fixture(scope="module")
def full_pages_crawl(create_scenario):
    with create_scenario() as scenario:
        scenario.create_records(101, area_count=101)
        return scenario.run_crawl()


@pytest.fixture(scope="module")
def repeated_crawl(create_scenario):
    with create_scenario() as scenario:
        scenario.create_records(2)
        scenario.first_file_versions = scenario.run_crawl().get_file_versions()
        return scenario.run_crawl()


@pytest.fixture(scope="module")
def killed_crawl(create_scenario):
    """Kill the crawl at every 60th request and resume it, until one run finishes."""

    def kill_periodically(request):
        if len(scenario.gitlab.request_log) % 60 == 0:
            process.send_signal(signal.SIGKILL)

    with create_scenario(max_page_size=PAGE_SIZE) as scenario:
        scenario.create_records(PAGE_SIZE + 1)
        scenario.gitlab.intercept, scenario.kill_count = kill_periodically, 0
        for _ in range(12):
            process = scenario.shell.start_command("crawl", *ALL_API_RESOURCES)
            scenario.result = process.wait()
            if scenario.result.exit_code != -signal.SIGKILL:
                return scenario.load_records()
            scenario.kill_count += 1
        scenario.gitlab.intercept = None
        return scenario.run_crawl()


@pytest.fixture(scope="module")
def denied_crawl(create_scenario):
    with create_scenario() as scenario:
        scenario.create_records(1)
        scenario.run_crawl()
        for factory in FACTORIES.values():
            if factory.deny_access:
                factory.deny_access(scenario.areas)
        return scenario.run_crawl()


@pytest.fixture(scope="module")
def per_record_denied_crawl(create_scenario):
    """The parent resources are readable and have new records, but every per-record route returns HTTP 403."""
    denied_path_pattern = re.compile(
        "|".join("/" + re.sub(r"\{\w+\}", "[^/]+", source.endpoint.path) + "$" for source in PER_RECORD_SOURCES)
    )

    def deny_request(request):
        is_commit_list = request.path.endswith("/repository/commits") and request.params["per_page"] != "1"
        is_denied = denied_path_pattern.search(request.path) and not is_commit_list
        return FakeResponse(403, {"message": "403 Forbidden"}) if is_denied else None

    with create_scenario() as scenario:
        scenario.create_records(1)
        scenario.run_crawl().create_records(1)
        scenario.gitlab.intercept = deny_request
        return scenario.run_crawl()


@pytest.fixture(scope="module", params=["ce", "old"])
def limited_edition_crawl(create_scenario, request):
    with create_scenario(edition=request.param) as scenario:
        scenario.create_records(1)
        return scenario.run_crawl()


@pytest.fixture(scope="module")
def crawl_after_deletion(create_scenario):
    with create_scenario() as scenario:
        scenario.create_records(1)
        rows_to_delete = scenario.create_records(1)
        scenario.run_crawl().areas.delete_records(rows_to_delete)
        return scenario.run_crawl("crawl", "--confirm-removals")  # a third of the areas are deleted


@pytest.fixture(scope="module")
def sync_after_creation(create_scenario):
    with create_scenario() as scenario:
        scenario.create_records(1)
        scenario.run_crawl().create_records(1)
        return scenario.run_crawl("sync")


def assert_resource_complete(scenario, resource):
    assert scenario.result.exit_code == 0, scenario.result.stderr
    assert scenario.stored[resource] == scenario.expected[resource]


def assert_resource_paginated(scenario, resource, page_size):
    assert max(Counter(area for area, _ in scenario.expected[resource]).values()) > page_size
    assert_resource_complete(scenario, resource)
    assert not scenario.get_gap_reasons(resource)


def test_every_resource_has_record_factory():
    assert {*FACTORIES, *GIT_ONLY_RESOURCES} == RESOURCES.keys(), (
        "add a RecordFactory for each new resource to tests/e2e/resources/factories.py"
    )


@for_every_list
def test_crawl_stores_records_beyond_first_page(request, resource):
    assert_resource_paginated(
        request.getfixturevalue("many_areas_crawl" if resource in AREA_RESOURCES else "paginated_crawl"),
        resource,
        PAGE_SIZE,
    )


def test_crawl_stores_all_records_when_areas_exceed_page_size(many_areas_crawl):
    assert [
        resource for resource in RESOURCES if many_areas_crawl.stored[resource] != many_areas_crawl.expected[resource]
    ] == []
    assert read_gaps(many_areas_crawl.output_directory) == []


@pytest.mark.slow
@for_every_list
def test_crawl_stores_records_beyond_page_of_100(full_pages_crawl, resource):
    assert_resource_paginated(full_pages_crawl, resource, 100)


@for_every_resource
def test_second_crawl_repeats_no_record_and_rewrites_no_file(repeated_crawl, resource):
    assert_resource_complete(repeated_crawl, resource)
    files = [path for _, path in find_resource_files(repeated_crawl.output_directory, RESOURCES[resource].file_stem)]
    files += [path.parent / row["_file"] for path in files for row in read_records(path) if row.get("_file")]
    file_versions = repeated_crawl.get_file_versions()
    assert files
    assert [path for path in files if file_versions[path] != repeated_crawl.first_file_versions[path]] == []
    assert not repeated_crawl.get_deleted_keys(resource)


@for_every_resource
def test_killed_crawl_loses_and_repeats_no_record(killed_crawl, resource):
    assert killed_crawl.kill_count >= 3
    assert_resource_complete(killed_crawl, resource)
    assert not killed_crawl.get_gap_reasons(resource)
    assert not killed_crawl.get_deleted_keys(resource)


@pytest.mark.parametrize("resource", [resource for resource, factory in FACTORIES.items() if factory.deny_access])
def test_denial_reports_gap_and_keeps_stored_records(denied_crawl, resource):
    assert denied_crawl.result.exit_code == 0, denied_crawl.result.stderr
    assert denied_crawl.previously_stored[resource]
    assert denied_crawl.stored[resource] == denied_crawl.previously_stored[resource]
    assert not denied_crawl.get_deleted_keys(resource)
    assert denied_crawl.get_gap_reasons(*get_dependencies(resource)) & {"denied", "disabled"}


@pytest.mark.parametrize("resource", sorted({source.resource.name for source in PER_RECORD_SOURCES}))
def test_per_record_denial_reports_gap_and_keeps_stored_records(per_record_denied_crawl, resource):
    assert per_record_denied_crawl.result.exit_code == 0, per_record_denied_crawl.result.stderr
    assert per_record_denied_crawl.previously_stored[resource]
    assert per_record_denied_crawl.stored[resource] == per_record_denied_crawl.previously_stored[resource]
    assert per_record_denied_crawl.get_gap_reasons(resource) == {"denied"}


@for_every_resource
def test_limited_edition_stores_supported_and_reports_unsupported_resources(limited_edition_crawl, resource):
    assert_resource_complete(limited_edition_crawl, resource)
    assert limited_edition_crawl.get_gap_reasons(resource) <= {"unsupported"}
    assert not (RESOURCES[resource].is_enterprise and limited_edition_crawl.expected[resource])
    if not limited_edition_crawl.expected[resource]:
        assert [
            gap["reason"] for gap in read_gaps(limited_edition_crawl.output_directory) if gap["resource"] == resource
        ] == ["unsupported"]


@pytest.mark.parametrize("resource", [name for name, each in RESOURCES.items() if each.is_append_only])
def test_crawl_keeps_expired_event(crawl_after_deletion, resource):
    previous_keys = crawl_after_deletion.previously_stored[resource].keys()
    expired_keys = previous_keys - crawl_after_deletion.expected[resource].keys()
    assert expired_keys & crawl_after_deletion.stored[resource].keys()
    assert not crawl_after_deletion.get_deleted_keys(resource)


@pytest.mark.parametrize("resource", [name for name, each in LIST_RESOURCES.items() if not each.is_append_only])
def test_crawl_moves_deleted_record_to_history(crawl_after_deletion, resource):
    assert_resource_complete(crawl_after_deletion, resource)
    areas = {area for area, _ in crawl_after_deletion.stored["groups"] | crawl_after_deletion.stored["projects"]}
    deleted_keys = {
        (area, key)
        for area, key in crawl_after_deletion.previously_stored[resource].keys()
        - crawl_after_deletion.stored[resource].keys()
        if area in areas
    }
    assert deleted_keys
    assert crawl_after_deletion.get_deleted_keys(resource) == deleted_keys


@for_every_resource
def test_sync_stores_new_record(sync_after_creation, resource):
    assert sync_after_creation.expected[resource].keys() - sync_after_creation.previously_stored[resource].keys()
    if resource == "commit_comments":  # only a full refresh detects a comment on an old commit
        assert (
            sync_after_creation.previously_stored[resource].keys()
            <= sync_after_creation.stored[resource].keys()
            < sync_after_creation.expected[resource].keys()
        )
    else:
        assert_resource_complete(sync_after_creation, resource)


def test_ci_variable_value_is_neither_requested_nor_stored(paginated_crawl):
    assert paginated_crawl.stored["ci_variables"]
    assert not any(re.search(r"\bvalue\b", request.query) for request in paginated_crawl.gitlab.request_log)
    assert not any(
        b"secret-value" in path.read_bytes() for path in paginated_crawl.output_directory.rglob("*") if path.is_file()
    )
