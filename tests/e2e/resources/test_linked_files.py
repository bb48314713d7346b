"""The files that texts, releases and packages link to."""

import pytest
from harness import read_gaps, read_records

from copima.demo.rows import EXTERNAL_URL


def read_contents(shell, resource):
    directory = shell.output_directory / "acme/app"
    records = read_records(directory / f"{resource}.jsonl")
    return sorted((directory / record["_file"]).read_bytes() for record in records if "_file" in record)


def test_attachments_follow_absolute_links_and_bare_urls(shell, gitlab):
    world = gitlab.world
    project, other = (world.ensure_project(path) for path in ("acme/app", "acme/other"))
    uploads = [world.add_row("attachments", area, content=area["path"].encode()) for area in (project, other)]
    own_url, other_url = (f"{upload.area['webUrl']}/uploads/{upload['record_key']}" for upload in uploads)
    world.add_row("issues", project, description=f"![screen]({other_url})\n\nThe log is at {own_url}.")
    shell.run_command("crawl", "--project", "acme/app", "--with", "attachments")
    assert read_contents(shell, "attachments") == [b"app", b"other"]
    assert read_gaps(shell.output_directory) == []


@pytest.mark.slow
def test_release_files_report_links_that_are_not_downloaded(shell, gitlab):
    project = gitlab.world.ensure_project("acme/app")
    upload = gitlab.world.add_row("attachments", project, content=b"installer")
    urls = [f"{project['webUrl']}/uploads/{upload['record_key']}", "http://127.0.0.1:9/a.zip"]
    gitlab.world.add_row("releases", project, links=[*urls, f"{EXTERNAL_URL}/api/v4/projects/1/variables"])
    shell.run_command("crawl", "--with", "release_files")
    assert read_contents(shell, "release_files") == [b"installer"]
    assert [gap["reason"] for gap in read_gaps(shell.output_directory)] == ["unsupported"] * 2
    assert not any(request.path.endswith("/variables") for request in gitlab.request_log)


@pytest.mark.slow
def test_package_file_above_size_limit_is_fetched_when_limit_is_raised(shell, gitlab):
    files = [("small", b"1"), ("large", bytes(1_100_000))]
    gitlab.world.add_row("packages", gitlab.world.ensure_project("acme/app"), files=files)
    shell.run_command("crawl", "--with", "package_files", "--max-file-mb", "1")
    assert read_contents(shell, "package_files") == [b"1"]
    assert [gap["reason"] for gap in read_gaps(shell.output_directory)] == ["truncated"]
    shell.run_command("sync", "--max-file-mb", "2")
    assert read_contents(shell, "package_files") == sorted(content for _, content in files)
    assert read_gaps(shell.output_directory) == []
