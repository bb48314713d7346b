import json
import re
import shlex
import time

from fakes.oracle import get_expected_keys
from harness import wait_until
from mirror_builder import CRAWLED_AT

from copima.demo import USER_TOKEN
from copima.storage.manifest import StepStatus
from copima.utils.text import format_timestamp

APP = "acme/app"


def create_report(shell, *options):
    """Return the data that the report's script displays."""
    shell.run_command("report", *options)
    html = (shell.working_directory / "report.html").read_text()
    return json.loads(re.search(r'id="data"[^>]*>([^<]*)</script>', html)[1])


def list_gap_findings(data):
    return [finding for finding in data["findings"] if finding["is_gap"]]


def test_report_command_completes_filtered_mirror_and_as_of_restores_earlier_report(shell, tiny_gitlab):
    group = tiny_gitlab.world.get_rows("groups")[0]["fullPath"]
    shell.run_command("crawl", "--only", "issues", "--since", "2025-06-01", "--group", group)
    data = create_report(shell)
    assert {name: status for name, _, status, _ in data["tiles"]}["merge_requests"] == "never_fetched"
    assert "Issues: all that was last updated before 2025-06-01" in str(data["findings"])
    first_data, first_time = data, format_timestamp(time.time() + 1)
    wait_until(lambda: format_timestamp(time.time()) > first_time)
    (command,) = {command for finding in list_gap_findings(data) for command in finding["commands"]}
    shell.run_command(*shlex.split(command)[1:])
    data = create_report(shell)
    assert not [finding for finding in data["findings"] if "fetched" in finding["heading"]]
    areas = [keys for path, keys in get_expected_keys(tiny_gitlab, USER_TOKEN).items() if path.startswith(f"{group}/")]
    counts = {name: count for name, count, _, _ in data["tiles"]}
    for resource in ("issues", "merge_requests", "commits", "pipelines"):
        assert counts[resource] == sum(len(keys.get(resource, ())) for keys in areas) > 0
    past_data = create_report(shell, "--as-of", first_time)
    assert past_data["crawledAt"][:19] <= first_time and list_gap_findings(past_data)
    assert [area[:6] for area in past_data["areas"]] == [area[:6] for area in first_data["areas"]]
    assert past_data["tiles"] == first_data["tiles"]


def test_report_states_extent_of_gap_and_command_that_resolves_it(shell, builder):
    builder.write_mirror()
    assert not list_gap_findings(create_report(shell))
    builder.add_gap(APP, "commits", "denied")
    builder.write_mirror()
    (finding,) = list_gap_findings(create_report(shell))
    assert finding["items"] == ["Commits: the entire list, in 1 project (acme/app)"]
    assert finding["commands"][0].startswith("copima sync --output ")


def test_report_shows_killed_crawl_as_interrupted_with_the_crawl_date(shell, builder):
    builder.manifest.steps["resources"] = StepStatus("running", 1, CRAWLED_AT)
    builder.write_mirror()
    data = create_report(shell)
    assert [finding["heading"] for finding in data["findings"]] == ["The last crawl was interrupted."]
    assert data["crawledAt"] == "2026-07-15T12:00:00+00:00"


def test_report_is_not_complete_if_a_file_was_deleted(shell, builder):
    builder.add_note(builder.add_thread(APP), "Text")
    (builder.write_mirror() / APP / "notes.jsonl").unlink()
    assert [each["items"] for each in create_report(shell)["findings"]] == [["1 file, such as acme/app/notes.jsonl"]]


def test_report_assigns_durations_to_histogram_bins(shell, builder):
    start = "2020-01-01T00:00:00Z"
    for end in ("01T00:59:59", "01T01:00:00", "03T00:00:00", "31T00:00:00"):
        builder.add_thread(APP, "merge_requests", state="merged", createdAt=start, mergedAt=f"2020-01-{end}Z")
    builder.add_thread(APP, "merge_requests", state="closed")
    builder.add_thread(APP, createdAt="2026-07-14T00:00:00Z")
    builder.add_thread(APP, state="closed")
    builder.add_thread(APP, state="closed", movedTo={"id": "gid://gitlab/Issue/1"})
    builder.write_mirror()
    data = create_report(shell)
    series = next(area for area in data["areas"] if area[0] == APP)[5]
    assert (series["issues"], series["moved"]) == ({"2026-01": 1, "2026-07": 1}, {"": 1})
    histograms = {
        name: {labels[int(index)]: count for index, count in series[name].items()}
        for name, labels in data["binLabels"].items()
    }
    assert histograms == {
        "merge": {"< 1 hour": 1, "1–8 hours": 1, "1–3 days": 1, "> 4 weeks": 1},
        "age": {"< 1 week": 1},
    }


def test_report_replaces_only_unmodified_reports(shell, builder):
    mirror = builder.write_mirror()
    report, sibling = shell.working_directory / "report.html", shell.working_directory / "report.html@new"
    sibling.write_text("user data")
    report.write_text('<head><meta name="generator" content="copima report, format 1"></head></html>\n')
    shell.run_command("report")
    shell.run_command("report")
    for content in (report.read_text().replace("<h2>", "<h2>Edited: "), "<html>My page</html>\n"):
        report.write_text(content)
        assert "not an unmodified copima report" in shell.run_command("report", expected_exit_code=2).stderr
        assert report.read_text() == content
    shell.run_command("report", "--to", mirror / "users.jsonl", expected_exit_code=2)
    assert sibling.read_text() == "user data"
