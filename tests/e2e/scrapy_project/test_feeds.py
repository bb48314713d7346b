import csv
import json
from collections import Counter
from contextlib import closing
from functools import partial
from xml.etree import ElementTree

import pytest
from e2e.scrapy_project.support import enable_components, enable_pipelines, read_stats, run_crawl, set_setting
from fault_injection import prepend_sys_path
from harness import Shell, read_records

from copima.demo import USER_TOKEN, FakeGitLab, create_seeded_world
from copima.storage.reader import open_mirror

ISSUES = {"item_classes": ["copima.items.IssueItem"]}
FEEDS = {
    "all.jsonl": {},
    "all.csv": {},
    "issues.csv": ISSUES | {"fields": ["iid", "title", "author"]},
    "titles.jsonl": ISSUES | {"fields": {"iid": "number", "title": "subject"}},
    "issues.json": ISSUES,
    "labels.xml": {"item_classes": ["copima.items.LabelItem"]},
    "notes/%(batch_id)d.jsonl": {"item_classes": ["copima.items.NoteItem"], "batch_item_count": 50},
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The working directory, the record counts and the standard error of a crawl with FEEDS."""
    with closing(Shell(tmp_path_factory.mktemp("feeds"))) as shell, FakeGitLab(create_seeded_world("tiny")) as server:
        server.world.add_row("issues", server.world.ensure_project("acme/app"), title="=1+1")
        shell.set_server(server, USER_TOKEN)
        result = run_crawl(shell, *set_setting("FEEDS", FEEDS), PYTHONWARNINGS="default")
    return shell.working_directory, open_mirror(shell.output_directory).state.count_records(), result.stderr


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_feed_has_each_record_once_and_no_warning(exported):
    directory, counts, error_output = exported
    assert Counter(record["_resource"] for record in read_records(directory / "all.jsonl")) == counts
    assert "warning" not in error_output.lower()


def test_csv_feed_without_fields_has_columns_of_all_resources(exported):
    directory, counts, _ = exported
    rows, records = read_csv(directory / "all.csv"), read_records(directory / "all.jsonl")
    assert Counter(row["_resource"] for row in rows) == counts
    assert rows[0].keys() == {name for record in records for name in record}
    assert [row["title"] for row in rows if "1+1" in row["title"]] == ["'=1+1"]


def test_csv_feed_escapes_formulas_and_writes_objects_as_json(exported):
    directory, counts, _ = exported
    rows = read_csv(directory / "issues.csv")
    assert (list(rows[0]), len(rows)) == (["iid", "title", "author"], counts["issues"])
    (row,) = (row for row in rows if "1+1" in row["title"])
    assert (row["title"], json.loads(row["author"]).keys()) == ("'=1+1", {"id", "username"})


def test_feeds_apply_fields_and_item_classes(exported):
    directory, counts, _ = exported
    issues = json.loads((directory / "issues.json").read_text())
    assert len(issues) == counts["issues"]
    assert read_records(directory / "titles.jsonl") == [{"number": i["iid"], "subject": i["title"]} for i in issues]
    assert len(ElementTree.parse(directory / "labels.xml").getroot()) == counts["labels"]


def test_batch_item_count_counts_records(exported):
    directory, counts, _ = exported
    full_batch_count, remainder = divmod(counts["notes"], 50)
    sizes = sorted((len(read_records(path)) for path in (directory / "notes").iterdir()), reverse=True)
    assert sizes == [50] * full_batch_count + [remainder] * bool(remainder)


def test_closespider_itemcount_stops_and_resumed_feed_is_complete(shell, tiny_gitlab):
    arguments = "-o", "feed.jsonl", "-s", "JOBDIR=state", *enable_components("EXTENSIONS", StatsWriter=0)
    result = run_crawl(shell, *arguments, "-s", "CLOSESPIDER_ITEMCOUNT=100", expected_exit_code=130)
    assert "CLOSESPIDER_ITEMCOUNT has stopped this run" in result.stderr
    first_count = len(read_records(shell.working_directory / "feed.jsonl"))
    assert 100 <= first_count == read_stats(shell)["item_scraped_count"]
    run_crawl(shell, *arguments)
    records = read_records(shell.working_directory / "feed.jsonl")
    assert first_count < len(records)
    assert Counter(each["_resource"] for each in records) == open_mirror(shell.output_directory).state.count_records()


def test_feed_and_added_fields_are_pseudonymized(shell, gitlab):
    author = gitlab.world.add_row("users", username="canary.person")
    gitlab.world.add_row("issues", gitlab.world.ensure_project("acme/app"), author=author)
    run_crawl(shell, "-o", "feed.jsonl", "-a", "pseudonymize=true", *enable_pipelines(AddFields=1000))
    (issue,) = read_records(shell.output_directory / "acme/app/issues.jsonl")
    assert issue["reviewer"] == issue["author"]
    assert issue | {"_resource": "issues"} in read_records(shell.working_directory / "feed.jsonl")
    assert "canary" not in (shell.working_directory / "feed.jsonl").read_text()


@pytest.mark.parametrize(
    ("feeds", "expected_exit_code", "expected_message"),
    [
        ({"taken/feed.csv": {}}, 1, "A feed cannot be written"),
        ({"feed.parquet": {}}, 2, "Unknown feed format: parquet"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                ({"/dev/full": {"format": "jsonl"}}, 1, "No space left on device"),
                ({"/dev/full": {"format": "csv"}}, 1, "No space left on device"),
                ({"taken": {"format": "csv", "mode": "create"}}, 1, "taken exists"),
                ({"feed.csv": {"batch_item_count": 5}}, 2, "must be in the feed URI"),
                ({"%(nothing)s.csv": {}}, 2, "unknown placeholder"),
                ({"feed.csv": {"item_classes": ["copima.items.IssuesItem"]}}, 2, "IssuesItem"),
            )
        ),
    ],
)
def test_unusable_feed_fails_the_run(shell, issues, feeds, expected_exit_code, expected_message):
    (shell.working_directory / "taken").write_text("mine")
    result = run_crawl(shell, *set_setting("FEEDS", feeds), expected_exit_code=expected_exit_code)
    assert expected_message in result.stderr
    assert "nothing failed" not in result.stderr
    assert (shell.working_directory / "taken").read_text() == "mine"


@pytest.mark.slow
def test_verify_runs_no_pipeline_and_no_feed_of_the_settings_module(shell, issues):
    (shell.working_directory / "mine.py").write_text(
        "from copima.settings import *\n"
        "ITEM_PIPELINES = {'e2e.scrapy_project.components.DropConfidential': 300}\n"
        "FEEDS = {'feed.jsonl': {'mode': 'overwrite'}}\n"
    )
    options = {"SCRAPY_SETTINGS_MODULE": "mine", "setup_function": partial(prepend_sys_path, shell.working_directory)}
    shell.run_command("crawl", **options)
    feed = (shell.working_directory / "feed.jsonl").read_text()
    assert "1 dropped by a hook" in shell.run_command("verify", **options).stdout
    assert (shell.working_directory / "feed.jsonl").read_text() == feed != ""
