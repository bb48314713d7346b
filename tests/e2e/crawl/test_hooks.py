from functools import partial

import pytest
from fakes.oracle import assert_mirror_matches_server
from fault_injection import prepend_sys_path
from harness import CHECKOUT_DIRECTORY, read_gaps, read_keys, read_records

EXAMPLES_DIRECTORY = CHECKOUT_DIRECTORY / "examples"


@pytest.fixture
def issues(gitlab):
    world = gitlab.world
    issues = [
        world.add_row("issues", world.ensure_project("acme/app"), confidential=is_confidential)
        for is_confidential in (False, True)
    ]
    for issue in issues:
        for _ in range(130):  # more than one nested page
            world.add_row("notes", issue)
    return issues


def write_hook_module(shell, source_code):
    (shell.working_directory / "mine.py").write_text(source_code)
    return "--hooks", "mine.py"


def test_pre_write_hook_drops_issue_with_notes_and_verify_passes(shell, gitlab, issues):
    options = "--hooks", EXAMPLES_DIRECTORY / "drop_confidential.py"
    shell.run_command("crawl", *options)
    assert read_keys(shell.output_directory)["acme/app"]["issues"] == {issues[0].id}
    assert {note["_parent"] for note in read_records(shell.output_directory / "acme/app/notes.jsonl")} == {issues[0].id}
    assert "1 dropped by a hook" in shell.run_command("verify").stdout
    gitlab.world.update_row(issues[1], confidential=False)
    shell.run_command("sync", *options)
    assert_mirror_matches_server(shell.output_directory, gitlab)


def test_post_write_hook_receives_only_new_or_changed_records(shell, gitlab, issues):
    gitlab.world.add_row("merge_requests", issues[0].area, state="merged", title="Ship it")
    gitlab.world.make_field_fail(issues[0], "title")
    options = "--hooks", EXAMPLES_DIRECTORY / "announce_merges.py"
    stdout = shell.run_command("crawl", *options, expected_exit_code=1).stdout
    assert "merged: acme/app!1 'Ship it'" in stdout
    assert "failed: acme/app issues" in stdout
    issues[0].failing_fields.clear()
    assert not shell.run_command("crawl", *options).stdout


def test_pre_write_hook_modifies_record_and_receives_context(shell, gitlab, issues):
    shell.run_command(
        "crawl",
        *write_hook_module(
            shell, "def pre_write(record, context):\n    record['_seen'] = list(vars(context).values())"
        ),
    )
    context_values = read_records(shell.output_directory / "acme/app/issues.jsonl")[0]["_seen"]
    assert context_values == [gitlab.url, "user1", "acme/app", issues[0].area.id, "issues"]


@pytest.mark.parametrize(
    "failing_statement",
    ["raise ValueError(record)", "return 7", "del record['id']", "record['x'] = object()", "raise SystemExit"],
)
def test_failing_hook_omits_record_and_reports_failed_gap(shell, issues, failing_statement):
    source_code = f"def pre_write(record, context):\n    if record.get('confidential'):\n        {failing_statement}"
    assert (
        "mine.pre_write"
        in shell.run_command("crawl", *write_hook_module(shell, source_code), expected_exit_code=1).stderr
    )
    assert read_keys(shell.output_directory)["acme/app"]["issues"] == {issues[0].id}
    assert [gap["key"] for gap in read_gaps(shell.output_directory, "failed")] == [issues[1].id]
    assert {note["_parent"] for note in read_records(shell.output_directory / "acme/app/notes.jsonl")} == {issues[0].id}


@pytest.mark.parametrize("source_code", ["def prewrite(a, b): pass", "def pre_write(a): pass", "def ("])
def test_invalid_hook_module_exits_2(shell, gitlab, source_code):
    assert "mine.py" in shell.run_command("crawl", *write_hook_module(shell, source_code), expected_exit_code=2).stderr


def test_entry_point_hook_and_user_pipeline_run_with_builtin_pipelines(shell, gitlab, issues):
    (shell.working_directory / "plug-1.dist-info").mkdir()
    (shell.working_directory / "plug-1.dist-info/METADATA").write_text("Name: plug\nVersion: 1\n")
    (shell.working_directory / "plug-1.dist-info/entry_points.txt").write_text("[copima.hooks]\nplug = plug\n")
    (shell.working_directory / "plug.py").write_text(
        "def pre_write(record, context):\n    record['_hook'] = record['_mine'] and '_resource' not in record\n"
        "class Mine:\n    def process_item(self, item):\n        return item | {'_mine': True}\n"
    )
    pipelines = 'ITEM_PIPELINES={"plug.Mine": 300}'
    shell.run_command(
        "crawl",
        "resources",
        "-s",
        pipelines,
        program="scrapy",
        setup_function=partial(prepend_sys_path, shell.working_directory),
    )
    assert [
        (issue["_hook"], issue["_mine"]) for issue in read_records(shell.output_directory / "acme/app/issues.jsonl")
    ] == [(True, True)] * 2
