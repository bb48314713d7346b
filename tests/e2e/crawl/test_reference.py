"""Independent checks against GitLab's real schemas and the reference GitLab."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.request import urlopen

import graphql
import pytest
import yaml
from harness import SHARED_DIRECTORY
from msgspec.structs import replace

from copima.gitlab.capabilities import ServerCapabilities
from copima.gitlab.graphql.batch_size import AdaptiveBatchSize
from copima.gitlab.graphql.batching import BatchQuery
from copima.gitlab.graphql.builder import QueryBuilder
from copima.gitlab.graphql.handlers import ListServices
from copima.gitlab.graphql.pagination import Paginator
from copima.gitlab.graphql.tasks import FetchInlineList, FetchPage, ListReference, PagePosition, PlanPages
from copima.gitlab.graphql.transport import create_list_handlers
from copima.gitlab.resources import GRAPHQL_SOURCES, RESOURCES
from copima.gitlab.resources.types import Nested
from copima.steps.repository import blob_queries

pytestmark = pytest.mark.shared
SCHEMA_VERSIONS = ["15.3-ce", "16.3-ee", "17.5-ee", "18.8-ee", "18.8-ce-derived", "18.9-ee", "18.9-ce"]
REFERENCE_COMMAND = [sys.executable, "-m", "reference_gitlab"]
REFERENCE_ENVIRONMENT = os.environ | {"PYTHONPATH": str(SHARED_DIRECTORY), "PYTHONDONTWRITEBYTECODE": "1"}


class ReferenceServer:
    def __init__(self, url, shell):
        self.url, self.shell = url, shell

    def check_mirror(self, *options):
        check_result = subprocess.run(
            [*REFERENCE_COMMAND, "check", self.url, self.shell.output_directory, *options],
            env=REFERENCE_ENVIRONMENT,
            capture_output=True,
        )
        assert check_result.returncode == 0, check_result.stdout + check_result.stderr

    def pop_request_counts(self):
        with urlopen(f"{self.url}/-/stats?reset") as response:
            return json.load(response)

    def trigger_event(self, event):
        urlopen(f"{self.url}/-/{event}", b"").close()


@contextmanager
def start_reference_server(shell, options, token="glpat-reference-user-token"):
    command = [*REFERENCE_COMMAND, "serve", "--request-ms", "5", "--row-ms", "0", *options.split()]
    with subprocess.Popen(command, env=REFERENCE_ENVIRONMENT, stdout=subprocess.PIPE, text=True) as process:
        try:
            server = ReferenceServer(process.stdout.readline().strip(), shell)
            shell.set_server(server, token)
            yield server
        finally:
            process.kill()


@pytest.mark.parametrize(
    "options",
    [
        *(f"--version {version}" for version in SCHEMA_VERSIONS),
        "--faults 0.15",
        "--timeout-rows 300",
        "--tighten 90",
        "--prefix /gitlab",
    ],
)
def test_reference_check_passes_for_each_server_variant(shell, options):
    with start_reference_server(shell, f"--seed 11 {options}") as server:
        shell.run_command("crawl")
        server.check_mirror()


def test_reference_check_passes_for_administrator(shell):
    with start_reference_server(shell, "--seed 12", "glpat-reference-admin-token") as server:
        shell.run_command("crawl")
        server.check_mirror("--role", "admin")


def test_reference_check_passes_after_twenty_kills(shell):
    rng, kill_count = random.Random(1), 0
    with start_reference_server(shell, "--seed 13") as server:
        while kill_count < 20:
            process, kill_after_count, request_count = shell.start_command("crawl"), rng.randrange(3, 25), 0
            while request_count < kill_after_count and process.process.is_alive():
                request_count += server.pop_request_counts().get("requests", 0)
            time.sleep(rng.random() / 20)
            process.send_signal(signal.SIGKILL)
            kill_count += process.wait().exit_code == -signal.SIGKILL
        shell.run_command("crawl")
        server.check_mirror()


def read_probe_count(shell):
    return yaml.safe_load((shell.output_directory / "progress.yaml").read_text())["probes"]


@pytest.mark.parametrize("command", ["crawl", "sync"])
def test_typical_instance_meets_request_budget_and_passes_check_after_changes(shell, command):
    with start_reference_server(shell, "--size typical --seed 14") as server:
        shell.run_command("areas", "--output", "areas-only")
        area_request_count = server.pop_request_counts()["requests"]
        assert shell.start_command(command).wait(600).exit_code == 0
        server.check_mirror()
        counts = server.pop_request_counts()
        repository_request_count = sum(count for route, count in counts.items() if "/repository/" in route)
        # The number of probes depends on the machine's speed, so a typical number stands in for it.
        assert counts["requests"] - repository_request_count - read_probe_count(shell) + 10 <= 230
        assert area_request_count + repository_request_count <= 2300
        for event, max_request_count in (
            (("", 110), ("a_day_passes", 180), ("upheaval", None))
            if command == "sync"
            else (("a_day_passes", None), ("upheaval", None))
        ):
            if event:
                server.trigger_event(event)
            assert shell.start_command(command).wait(600).exit_code == 0
            request_count = server.pop_request_counts()["requests"] - read_probe_count(shell)
            assert max_request_count is None or request_count <= max_request_count
            server.check_mirror()


def generate_all_tasks():
    area_ids = {"Query": "", "Group": "gid://gitlab/Group/1", "Project": "gid://gitlab/Project/1"}
    for source in GRAPHQL_SOURCES.values():
        connection, args = source.connection, {}
        if not connection.field:  # the fields of the area itself, which have a handler of their own
            continue
        if connection.is_single and not source.locator:
            args = {"fullPath": '"a"'} if connection.field == "group" else {"id": '"gid://gitlab/User/1"'}
        target = ListReference(source.name, area_ids[source.area_type], "a", args, tuple(RESOURCES))
        located_target = replace(target, locator_value="gid://gitlab/X/1")
        target = located_target if source.locator else target
        yield from (FetchPage(target), FetchPage(target, PagePosition("x", is_backward=True)))
        if connection.is_counted:
            yield PlanPages(target)
        for name, field in connection.selection.fields.items():
            if isinstance(field, Nested) and field.is_paginated and not field.resource:
                yield FetchInlineList(located_target, pending_fields=(name,))


def create_services(complexity_limit):
    capabilities = ServerCapabilities(complexity_limit)
    return ListServices(QueryBuilder(capabilities), Paginator(capabilities, 0), AdaptiveBatchSize())


def to_gitlab_error_message(message):
    """Convert graphql-core's error for an unknown field or argument to GitLab's format. Return others unchanged."""
    parts = message.split("'")
    if message.startswith("Cannot query field"):
        return f"Field '{parts[1]}' doesn't exist on type '{parts[3]}'"
    if message.startswith("Unknown argument"):
        return f"Field '{parts[3].partition('.')[2]}' doesn't accept argument '{parts[1]}'"
    return message


def build_valid_batch(schema, services, task, validation_errors=None):
    """Return the batch for `task` once `schema` accepts its query, or None if the schema does not support the task."""
    handlers, capabilities = create_list_handlers(services), services.builder.capabilities
    while handlers[type(task)].is_supported(task):
        batch = BatchQuery(handlers, capabilities, services.batch_size.row_limit)
        batch.add_tasks([task])
        query = batch.build_body()["query"]
        errors = [to_gitlab_error_message(error.message) for error in graphql.validate(schema, graphql.parse(query))]
        if not errors:
            return batch
        capabilities.update_from_errors(errors, query, 0)
        assert capabilities.revision > batch.capabilities_revision, (task, errors)
        if validation_errors is not None:
            validation_errors.update(errors)
    return None


@pytest.mark.parametrize("version", SCHEMA_VERSIONS)
def test_queries_are_valid_after_unsupported_features_are_dropped(version):
    schema = graphql.build_schema(
        (SHARED_DIRECTORY / f"gitlab/schemas/{version}.graphql").read_text(), assume_valid=True
    )
    services, validation_errors = create_services(1000), set()
    for task in generate_all_tasks():
        build_valid_batch(schema, services, task, validation_errors)
    for task_type in (blob_queries.FetchBlobSizes, blob_queries.FetchTextBlobs):
        assert not graphql.validate(schema, graphql.parse(blob_queries.QUERY % task_type.blob_field))
    if version == "18.8-ee":  # only some connections lack `count`
        assert {error for error in validation_errors if not error.startswith("Field 'count'")} == set()


@pytest.mark.parametrize("version", ["18.8-ee", "18.9-ee"])
def test_complexity_estimate_equals_server_score_for_every_source(version, monkeypatch):
    monkeypatch.syspath_prepend(SHARED_DIRECTORY)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    from reference_gitlab.limits import Operation  # applies gitlab/complexity.json

    schema = graphql.build_schema(
        (SHARED_DIRECTORY / f"gitlab/schemas/{version}.graphql").read_text(), assume_valid=True
    )
    services, mismatches = create_services(10_000), {}
    for task in generate_all_tasks():
        batch = build_valid_batch(schema, services, task)
        if batch:
            body = batch.build_body()
            score = Operation(schema, graphql.parse(body["query"]), None, body["variables"]).measure()[0]
            if score != batch.complexity:
                mismatches[task.target.source_name, type(task)] = (batch.complexity, score)
    assert mismatches == {}
