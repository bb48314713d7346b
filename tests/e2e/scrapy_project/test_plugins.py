"""Added fields and plugins' resources."""

import json
import os
import shutil
import signal

import pytest
from harness import CHECKOUT_DIRECTORY, hold_requests, read_gaps, read_keys, read_records, wait_until

from copima.demo import plugin_support  # noqa: F401 (importing it registers its types)

slow = pytest.mark.slow
EXAMPLE_PLUGIN = CHECKOUT_DIRECTORY / "examples/copima-example-plugin/copima_example_plugin.py"
PLUGIN_FLAGS = ("--plugins", EXAMPLE_PLUGIN, "--with", "terraform_states,badges")
STEPS = ("--steps", "areas,resources")


@pytest.fixture
def project(gitlab):
    world = gitlab.world
    project = world.ensure_project("acme/app")
    for _ in range(45):
        world.add_row("terraform_states", project, lockedByUser=world.guest)
    world.add_row("badges", project)
    world.add_row("badges", project.owner)
    world.add_row("issues", project, projectId=7, updatedBy=world.guest)
    return project


def read_project_records(shell, resource):
    return read_records(shell.output_directory / f"acme/app/{resource}.jsonl")


def run_query(shell, sql):
    return json.loads(shell.run_command("query", "--format", "json", sql).stdout)


def write_plugin(shell, declaration):
    (path := shell.working_directory / "mine.py").write_text(
        f"from copima.plugins import *\nRESOURCES = [{declaration}]"
    )
    return "--plugins", path, "--with", "mine"


def test_sync_backfills_added_field_and_keeps_it(shell, gitlab, project):
    shell.run_command("crawl", *STEPS)
    gitlab.world.clock.advance_time(7200)
    shell.run_command("sync")
    (shell.working_directory / "extra.yaml").write_text("resources:\n  fields: [issues.projectId]\n")
    shell.run_command("sync", "--config", "extra.yaml")
    assert run_query(shell, "SELECT projectId::INT AS id FROM issues") == [{"id": 7}]
    gitlab.world.add_row("issues", project, projectId=8)
    assert "fetched only changes" in shell.run_command("sync").stderr
    assert [issue["projectId"] for issue in read_project_records(shell, "issues")] == [7, 8]


@pytest.mark.parametrize(
    ("field", "expected_message"),
    [
        ("issues.sevrity", "GitLab rejects the added field issues.sevrity"),
        pytest.param("notes.author.nope", "GitLab rejects the added field notes.author.nope", marks=slow),
        pytest.param("projects.nope", "GitLab rejects the added field projects.nope", marks=slow),
        pytest.param("users.nope", "GitLab rejects the added field users.nope", marks=slow),
        pytest.param("isues.severity", "Did you mean issues?", marks=slow),
        pytest.param("commits.x", "do not come from GraphQL", marks=slow),
        pytest.param("issues.id}}{a", "expected a resource and a dotted path", marks=slow),
    ],
)
def test_invalid_field_exits_2_before_crawl(shell, project, field, expected_message):
    assert expected_message in shell.run_command("crawl", "--fields", field, expected_exit_code=2).stderr
    assert not shell.output_directory.exists()


def test_plugin_resource_is_synced_verified_and_readable_without_plugin(shell, gitlab, project):
    world, states = gitlab.world, list(project["terraformStates"])
    shell.run_command("crawl", *STEPS, *PLUGIN_FLAGS)
    keys = read_keys(shell.output_directory)
    assert keys["acme/app"]["terraform_states"] == {state.id for state in states}
    assert (len(keys["acme"]["badges"]), len(keys["acme/app"]["badges"])) == (1, 2)
    world.delete_row(states[0])
    world.update_row(states[1], name="renamed")
    shell.run_command("sync", *PLUGIN_FLAGS[:2])
    history = [(line["change"], line["record"]["name"]) for line in read_project_records(shell, "history")]
    assert ("gone", "stage-1") in history and "stage-2" in dict(history).values()

    assert "terraform_states" in shell.run_command("verify").stdout
    sql = "SELECT count(*) AS n, max(lockedByUser.name) AS name FROM terraform_states"
    assert run_query(shell, sql) == [{"n": 44, "name": world.guest["name"]}]
    world.delete_row(states[1])
    assert "comes from a plugin that is not loaded" in shell.run_command("sync").stderr
    assert len(read_project_records(shell, "terraform_states")) == 44


@slow
def test_plugin_resource_is_batched_resumed_and_has_gaps(shell, gitlab, project):
    world = gitlab.world
    for number in range(12):
        world.add_row("terraform_states", world.ensure_project(f"acme/other{number}"))
    world.deny_field(project, "badges")
    hold_flag = hold_requests(gitlab, "terraformStates(first:100")
    process = shell.start_command("crawl", *STEPS, *PLUGIN_FLAGS)
    wait_until(lambda: any("terraformStates" in each.query and "after" in each.query for each in gitlab.request_log))
    os.kill(process.process.pid, signal.SIGKILL)
    process.wait()
    hold_flag.clear()
    shell.run_command("crawl", *STEPS, *PLUGIN_FLAGS)
    assert sum(len(keys.get("terraform_states", ())) for keys in read_keys(shell.output_directory).values()) == 57
    assert max(each.query.count("terraformStates(") for each in gitlab.request_log) >= 6
    assert [gap["resource"] for gap in read_gaps(shell.output_directory, "denied")] == ["badges"]


@slow
def test_mirror_with_plugin_resource_survives_lost_index_and_exports(shell, project):
    shell.run_command("crawl", *STEPS, *PLUGIN_FLAGS)
    shutil.rmtree(shell.output_directory / ".copima")
    shell.run_command("sync")
    assert "terraform_states" in shell.run_command("status").stdout
    shell.run_command("verify", "--offline")
    shell.run_command("export", "--to", "tables")
    assert (shell.working_directory / "tables/terraform_states.parquet").stat().st_size


@slow
def test_incremental_and_per_parent_resources_fetch_only_changes(shell, gitlab, project):
    (issue,) = project["issues"]
    event = gitlab.world.add_row("state_events", issue)
    flags = write_plugin(
        shell,
        "GraphQLResource(name='mine', connection='workItems', node_type='WorkItem', fields=('iid', 'updatedAt'),"
        " is_incremental=True), RestResource(name='states', path='issues/{iid}/resource_state_events',"
        " parent='issues', fields=('state',))",
    )
    shell.run_command("crawl", *STEPS, *flags, "--with", "states")
    assert [(each["id"], each["_parent"]) for each in read_project_records(shell, "states")] == [
        (event.number, issue.id)
    ]
    gitlab.world.clock.advance_time(7200)
    gitlab.world.add_row("issues", project)
    gitlab.request_log.clear()
    shell.run_command("sync", *flags[:2])
    assert [project_record["iid"] for project_record in read_project_records(shell, "mine")] == ["1", "2"]
    assert not any("/issues/1/" in each.path for each in gitlab.request_log)
    shell.run_command("verify")


@slow
@pytest.mark.parametrize(
    ("declaration", "expected_message"),
    [
        (
            "GraphQLResource(name='mine', connection='terraformStates', node_type='TerraformState', fields=('nam',))",
            "GitLab rejects the field nam of the plugin's resource mine",
        ),
        ("RestResource(name='issues', path='issues', fields=())", "a built-in resource has this name"),
        ("RestResource(name='mine', path='../../users', fields=())", "path must be relative"),
        ("{}", "must define RESOURCES"),
    ],
)
def test_invalid_declaration_exits_2(shell, project, declaration, expected_message):
    assert (
        expected_message in shell.run_command("crawl", *write_plugin(shell, declaration), expected_exit_code=2).stderr
    )


@slow
def test_connection_that_server_lacks_is_unsupported_gap(shell, gitlab, project):
    gitlab.settings.without = ["Project.terraformStates"]
    shell.run_command("crawl", *STEPS, *PLUGIN_FLAGS)
    assert [gap["resource"] for gap in read_gaps(shell.output_directory, "unsupported")] == ["terraform_states"]


def test_pseudonymize_refuses_undeclared_field_and_resource(shell, project):
    result = shell.run_command("crawl", "--pseudonymize", "--fields", "issues.projectId", expected_exit_code=2)
    assert "issues.projectId=none" in result.stderr
    flags = write_plugin(shell, "RestResource(name='mine', path='badges', fields=())")
    assert "personal_fields" in shell.run_command("crawl", "--pseudonymize", *flags, expected_exit_code=2).stderr
