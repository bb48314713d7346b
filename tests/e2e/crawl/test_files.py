import re
import shutil
import signal

import pytest
from harness import hold_requests, read_gaps, read_records, wait_until
from hypothesis import given, settings
from hypothesis import strategies as st

from copima.demo import FakeGitLab, FakeResponse
from copima.demo.git import Submodule, Symlink
from copima.storage.paths import assign_file_paths, get_area_directory


@pytest.fixture
def project(gitlab):
    return gitlab.world.ensure_project("acme/app", visibility="public")  # no archive of another is requested


def read_stored_files(shell):
    directory = shell.output_directory / "acme/app"
    files_by_path = {record["path"]: directory / record["_file"] for record in read_records(directory / "files.jsonl")}
    assert set(files_by_path.values()) == {path for path in (directory / "files").rglob("*") if not path.is_dir()}
    return {path: file.read_bytes() for path, file in files_by_path.items()}


def get_content_requests(gitlab):
    matches = (
        re.search(r"(?<=/)archive|blobs(?=/)|rawTextBlob", request.path + request.query)
        for request in gitlab.request_log
    )
    return [match[0] for match in matches if match]


def test_files_uses_one_archive_then_fetches_only_changed_files(shell, gitlab, project):
    files = {f"src/part{index % 5}/file{index}.py": b"%d\n" % index for index in range(100)}
    files |= {"logo.png": bytes(range(256)), "run.bat": b"a\nb\n", "empty": b"", "grüße 修正.txt": b"\xff\xfe"}
    files[".gitattributes"] = b"logo.png export-ignore\nrun.bat eol=crlf\n"
    gitlab.world.push_commit(project, files=files)
    shell.run_command("repository", "--files")
    assert read_stored_files(shell) == files
    assert get_content_requests(gitlab) == ["archive", "blobs", "blobs"]
    sizes = {
        record["path"]: record.get("size") for record in read_records(shell.output_directory / "acme/app/tree.jsonl")
    }
    assert sizes.items() >= {path: len(content) for path, content in files.items()}.items()

    gitlab.world.push_commit(project, files={"empty": None, "empty/now a folder": b"x", "run.bat": b"changed"})
    gitlab.request_log.clear()
    shell.run_command("repository", "--files")
    assert read_stored_files(shell) == project["git"].get_files()
    assert get_content_requests(gitlab) == ["rawTextBlob"]


@pytest.mark.parametrize("text_query_fails", [False, True])
def test_files_batches_text_blobs_that_archive_omits(shell, gitlab, project, text_query_fails):
    files = {f"case{index}.txt": f"grüße {index}\r\n".encode() for index in range(98)}
    files |= {"latin.txt": "grüße".encode("latin-1"), "binary.txt": b"\0\1"}
    files[".gitattributes"] = b"".join(path.encode() + b" export-ignore\n" for path in files)
    gitlab.world.push_commit(project, files=files)
    error_response = FakeResponse(
        200, {"data": {"project": None}, "errors": [{"message": "Max blobs size limit exceeded"}]}
    )
    gitlab.intercept = lambda request: error_response if text_query_fails and "rawTextBlob" in request.query else None
    shell.run_command("repository", "--files")
    assert read_stored_files(shell) == files
    if text_query_fails:
        assert get_content_requests(gitlab).count("blobs") == 100
    else:
        assert get_content_requests(gitlab) == ["archive", "rawTextBlob", "rawTextBlob", "blobs", "blobs"]


def test_files_stays_inside_files_directory_for_unsafe_paths(shell, gitlab, project):
    unsafe_paths = [
        "../../../escaped",
        "/absolute",
        ".git/config",
        "x" * 300,
        "new\nline",
        "README",
        "readme",
        "A/b",
        "a/c",
    ]
    files = {path: path.encode() for path in [*unsafe_paths, "@odd/x", "issues.jsonl"]} | {"link": Symlink(b"../../..")}
    gitlab.world.push_commit(project, files=files | {"vendor": Submodule(b"1" * 40)})
    shell.run_command("repository", "--files")
    assert read_stored_files(shell) == files
    assert not any(
        path.is_symlink() or path.name in ("escaped", ".git") for path in shell.working_directory.parent.rglob("*")
    )
    assert [(gap["key"], gap["reason"]) for gap in read_gaps(shell.output_directory)] == [("vendor", "unsupported")]
    shell.run_command("verify", "--offline")


@pytest.mark.parametrize("small_file_count", [0, 10])
def test_files_applies_globs_and_reports_oversized_file_as_truncated(shell, gitlab, project, small_file_count):
    expected_files = {f"docs/page{index}.md": b"text" for index in range(small_file_count)}
    gitlab.world.push_commit(
        project, files=expected_files | {"big.md": b"x" * 1_100_000, "secret.md": b"", "main.py": b""}
    )
    options = "--files", "--files-include", "*.md", "--files-exclude", "secret.*", "--max-file-mb", "1"
    for _ in range(2):
        shell.run_command("repository", *options)
        assert read_stored_files(shell) == expected_files
        assert [(gap["key"], gap["reason"]) for gap in read_gaps(shell.output_directory)] == [("big.md", "truncated")]


@pytest.mark.slow
def test_files_rejects_corrupt_contents_and_restores_deleted_files(shell, gitlab, project):
    files = {f"file{index}": b"%d" % index for index in range(5)}
    gitlab.world.push_commit(project, files=files)
    first_blob_id = project["git"].list_tree()[0]["id"]
    corrupt_body = {
        "data": {"project": {"repository": {"blobs": {"nodes": [{"path": "file0", "rawTextBlob": "wrong"}]}}}}
    }

    def corrupt_responses(request):
        if "rawTextBlob" in request.query:
            return FakeResponse(200, corrupt_body)
        return FakeResponse(200, b"<html>") if "/archive" in request.path or first_blob_id in request.path else None

    gitlab.intercept = corrupt_responses
    shell.run_command("repository", "--files", expected_exit_code=1)
    assert (
        set(files) - set(read_stored_files(shell))
        == {gap["key"] for gap in read_gaps(shell.output_directory, "failed")}
        == {"file0"}
    )
    gitlab.intercept = None
    shell.run_command("repository", "--files")
    (shell.output_directory / "acme/app/files/file1").write_bytes(b"9")
    assert "1 contents missing or altered" in shell.run_command("verify", "--offline", expected_exit_code=1).stdout
    shell.run_command("repository", "--files")
    assert read_stored_files(shell) == files
    shutil.rmtree(shell.output_directory / "acme/app/files")
    shell.run_command("repository", "--files")
    assert read_stored_files(shell) == files


def test_files_retries_denied_file_and_keeps_files_outside_narrower_glob(shell, gitlab, project):
    gitlab.world.push_commit(project, files={"a.md": b"a", "b.png": b"\0"})
    gitlab.intercept = lambda request: (
        FakeResponse(403, {"message": "403 Forbidden"}) if "/blobs/" in request.path else None
    )
    shell.run_command("repository", "--files")
    assert read_stored_files(shell) == {}
    gitlab.intercept = None
    shell.run_command("repository", "--files")
    assert not read_gaps(shell.output_directory)
    gitlab.world.push_commit(project, files={"a.md": b"new", "b.png": b"\0new"})
    shell.run_command("repository", "--files", "--files-include", "*.md")
    assert read_stored_files(shell) == {"a.md": b"new", "b.png": b"\0"}
    shell.run_command("verify", "--offline")
    shell.run_command("repository", "--files")
    assert read_stored_files(shell) == project["git"].get_files()


@pytest.mark.slow
def test_crawl_does_not_resume_when_globs_change(shell, gitlab, project):
    gitlab.world.push_commit(project, files={"a.md": b"a", "b.py": b"b"})
    hold_flag = hold_requests(gitlab, "/audit_events")
    process = shell.start_command("crawl", "--files", "--files-include", "*.md")
    wait_until((shell.output_directory / "acme/app/files.jsonl").exists)
    process.send_signal(signal.SIGKILL)
    assert process.wait().exit_code == -signal.SIGKILL
    hold_flag.clear()
    shell.run_command("crawl", "--files")
    assert read_stored_files(shell) == project["git"].get_files()


def test_file_sizes_downloads_no_contents_under_low_complexity_limit(shell, gitlab, project):
    gitlab.world.push_commit(project, files={f"file{index}": b"x" * index for index in range(150)})
    gitlab.settings.max_complexity = 120
    shell.run_command("repository", "--with", "file_sizes")
    assert sorted(record["size"] for record in read_records(shell.output_directory / "acme/app/tree.jsonl")) == list(
        range(150)
    )
    assert not get_content_requests(gitlab)


def test_artifacts_download_sends_no_token_to_object_storage(shell, tiny_gitlab):
    with FakeGitLab(tiny_gitlab.world) as storage:
        tiny_gitlab.settings.storage_origin = storage.url
        stderr = shell.run_command("resources", "--only", "artifacts", "--log-level", "debug").stderr
    assert set(re.findall(r"Signature=(.)", stderr)) == {"*"}
    assert storage.request_log
    assert not any(request.token for request in storage.request_log)
    assert len(list(shell.output_directory.rglob("@artifacts/*.zip"))) == len(storage.request_log)


@pytest.fixture
def job(gitlab, project):
    return gitlab.world.add_row(
        "jobs", gitlab.world.add_row("pipelines", project), log=b"one\n", artifacts=b"x" * 1_100_000
    )


def read_job_log(shell, job):
    return (shell.output_directory / f"acme/app/@job_logs/{job.number}.log").read_bytes()


@pytest.mark.parametrize(
    "fault", [FakeResponse(200, "<html>Maintenance</html>"), FakeResponse(404, {"message": "404 Not found"})]
)
def test_job_log_is_stored_after_transient_html_page_or_404(shell, gitlab, job, fault):
    faults = [fault]
    gitlab.intercept = lambda request: faults.pop() if faults and request.path.endswith("/trace") else None
    for _ in range(2):
        shell.run_command("resources", "--only", "job_logs")
    assert read_job_log(shell, job) == b"one\n"
    assert not read_gaps(shell.output_directory)


def test_job_log_is_refetched_while_running_and_lower_size_limit_keeps_downloads(shell, job):
    job.fields["status"] = "RUNNING"
    shell.run_command("resources", "--only", "job_logs,artifacts")
    job.fields["log"] += b"two\n"
    shell.run_command("resources", "--only", "job_logs,artifacts")
    assert read_job_log(shell, job) == b"one\ntwo\n"
    shell.run_command("resources", "--only", "job_logs,artifacts", "--max-file-mb", "1")
    assert [record["id"] for record in read_records(shell.output_directory / "acme/app/artifacts.jsonl")] == [job.id]


def test_commit_diff_is_marked_truncated_when_gitlab_omits_content(shell, gitlab, project):
    complete_sha = gitlab.world.push_commit(project, files={"a": b"1\n"})
    many_files_sha = gitlab.world.push_commit(project, files={f"file{index}": b"1\n" for index in range(5)})
    large_patch_sha = gitlab.world.push_commit(project, files={"large": b"line\n" * 100})
    gitlab.settings.diff_max_files, gitlab.settings.diff_max_bytes = 3, 200
    for _ in range(2):
        shell.run_command("repository", "--with", "commit_diffs")
        assert {gap["key"] for gap in read_gaps(shell.output_directory, "truncated")} == {
            many_files_sha,
            large_patch_sha,
        }
    diffs = {
        record["_parent"]: record for record in read_records(shell.output_directory / "acme/app/commit_diffs.jsonl")
    }
    assert (diffs[complete_sha].get("_truncated"), diffs[large_patch_sha].get("_truncated")) == (None, True)
    assert sum(request.path.endswith("/diff") for request in gitlab.request_log) == 3


PATH_SEGMENTS = st.sampled_from(
    ["a", "A", "b", "é", "e\u0301", "..", ".", "", ".GIT", "@odd", "x" * 256, "users.jsonl", "a~"]
)
PATHS = st.lists(PATH_SEGMENTS, min_size=1, max_size=3).map("/".join)


@settings(derandomize=True, max_examples=200)
@given(st.sets(PATHS, max_size=8))
def test_file_layout_stays_inside_files_directory_without_collisions(paths):
    stored_paths = [
        stored_path.casefold()
        for stored_path in assign_file_paths((path, f"{index:040}") for index, path in enumerate(paths)).values()
    ]
    assert len(set(stored_paths)) == len(paths)
    for stored_path in stored_paths:
        assert stored_path.startswith("files/") and {"..", ".", "", ".git"}.isdisjoint(stored_path.split("/"))
        assert not any(other_path.startswith(stored_path + "/") for other_path in stored_paths)


@settings(derandomize=True, max_examples=200)
@given(PATHS, PATHS)
def test_area_directories_are_distinct_for_distinct_paths(first_path, second_path):
    assert (get_area_directory(first_path) == get_area_directory(second_path)) == (first_path == second_path)
    assert not any(
        name in ("", ".", "..") or name.endswith(".jsonl") for name in get_area_directory(first_path).split("/")
    )
