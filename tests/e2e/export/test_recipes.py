"""Runs the recipes in the manual, and compares each result with one computed from the JSONL files."""

import re
import runpy
from collections import Counter, defaultdict
from datetime import datetime
from statistics import mean, median

import pytest
from harness import CHECKOUT_DIRECTORY, read_records

RECIPES_SECTION = (CHECKOUT_DIRECTORY / "docs/analysis.md").read_text().partition("## Recipes")[2]
MERGE_TIME_SQL, LABELS_SQL, REVIEWERS_SQL, TOP_AUTHOR_SQL, PANDAS_SCRIPT = re.findall(
    r"```(?:sql|python)\n(.*?)```", RECIPES_SECTION, re.DOTALL
)


def read_project_records(mirror, name):
    for project in read_records(mirror / "projects.jsonl"):
        for record in read_records(mirror / project["fullPath"] / f"{name}.jsonl"):
            yield project["fullPath"], record


def group_by_key(pairs):
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    assert groups
    return groups.items()


def test_merge_time_recipe_matches_records(mirror, run_query):
    hours = group_by_key(
        (
            path,
            (
                datetime.fromisoformat(merge_request["mergedAt"]) - datetime.fromisoformat(merge_request["createdAt"])
            ).total_seconds()
            / 3600,
        )
        for path, merge_request in read_project_records(mirror, "merge_requests")
        if merge_request["state"] == "merged"
    )
    actual = {row["project"]: row["median_hours"] for row in run_query(MERGE_TIME_SQL)}
    assert actual == pytest.approx({path: median(values) for path, values in hours}, abs=0.051)


def test_open_issues_recipe_matches_records(mirror, run_query):
    opened = [issue for _, issue in read_project_records(mirror, "issues") if issue["state"] == "opened"]
    expected = Counter(label["title"] for issue in opened for label in issue["labels"])
    assert expected and {row["label"]: row["open_issues"] for row in run_query(LABELS_SQL)} == expected


def test_reviewers_recipe_matches_records(mirror, run_query):
    authors = {
        merge_request["id"]: merge_request["author"]
        for _, merge_request in read_project_records(mirror, "merge_requests")
    }
    comments = group_by_key(
        (note["author"]["username"], note["_parent"])
        for _, note in read_project_records(mirror, "notes")
        if not note["system"] and authors.get(note["_parent"], note["author"]) != note["author"]
    )
    actual = {row["reviewer"]: (row["reviewed"], row["comments"]) for row in run_query(REVIEWERS_SQL)}
    assert actual == {name: (len(set(values)), len(values)) for name, values in comments}


def test_top_author_recipe_matches_records(mirror, run_query):
    emails = group_by_key(
        (path, commit["author_email"].lower()) for path, commit in read_project_records(mirror, "commits")
    )
    expected = {path: max(Counter(values).values()) / len(values) for path, values in emails}
    assert {row["project"]: row["top_author_share"] for row in run_query(TOP_AUTHOR_SQL)} == pytest.approx(
        expected, abs=0.0051
    )


@pytest.mark.slow
def test_pandas_recipe_matches_records(shell, mirror, monkeypatch):
    shell.run_command("export", "--to", "mirror.duckdb")
    monkeypatch.chdir(shell.working_directory)
    (shell.working_directory / "recipe.py").write_text(PANDAS_SCRIPT)
    finished_pipelines = [
        pipeline
        for _, pipeline in read_project_records(mirror, "pipelines")
        if pipeline["status"] in ("SUCCESS", "FAILED")
    ]
    months = group_by_key(
        (pipeline["createdAt"][:7], pipeline["status"] == "SUCCESS") for pipeline in finished_pipelines
    )
    actual = runpy.run_path("recipe.py")["success"].to_dict()
    assert actual == pytest.approx({month: mean(values) for month, values in months})
