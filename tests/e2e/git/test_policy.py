"""The conditions for using Git, its requests, and the fallback if it cannot be used."""

import os
import signal
import subprocess

import pytest
from e2e.git.repositories import GIT_OPTIONS, list_request_paths, read_commit_ids
from harness import hold_requests, read_gaps, wait_until

from copima.demo import ADMIN_TOKEN, USER_TOKEN, FakeResponse
from copima.demo.git_http import create_refusal

FILES = {f"file{number}": b"%d\n" % number for number in range(5)}


def add_projects(server, visibilities):
    """Add a project for each of `visibilities`. Return each project's only commit, by the project's path."""
    tips = {}
    for number, visibility in enumerate(visibilities):
        repository = server.add_repository(path := f"acme/{visibility}{number}", visibility)
        tips[path] = repository.add_commit(FILES, path.encode())
        repository.publish_commits()
    return tips


def assert_commits_stored(server, tips):
    stored_ids = {path: read_commit_ids(server.shell.output_directory / path) for path in tips}
    assert stored_ids == {path: {tip} for path, tip in tips.items()}
    assert read_gaps(server.shell.output_directory) == []


def list_fetched_projects(gitlab):
    return sorted(path[1:].partition(".git")[0] for path in list_request_paths(gitlab, "/info/refs"))


def test_auto_downloads_no_project_that_counts_toward_ban(server):
    tips = add_projects(server, ["public", "private", "internal"])
    server.shell.run_command("repository", "--files")
    assert list_fetched_projects(server.gitlab) == ["acme/public0"]
    assert not list_request_paths(server.gitlab, "/archive")
    assert_commits_stored(server, tips)
    assert all(len(list((server.shell.output_directory / path / "files").iterdir())) == len(FILES) for path in tips)


@pytest.mark.slow
@pytest.mark.parametrize(("edition", "token"), [("ce", USER_TOKEN), ("ee", ADMIN_TOKEN)])
def test_auto_fetches_private_project_if_ban_cannot_apply(server, edition, token):
    add_projects(server, ["private"])
    server.gitlab.settings.edition = edition
    assert "download ban" not in server.shell.run_command("repository", GITLAB_TOKEN=token).stderr
    assert list_fetched_projects(server.gitlab) == ["acme/private0"]


@pytest.mark.slow
def test_auto_uses_rest_above_git_max_mb(server):
    tips = add_projects(server, ["public", "public"])
    server.world.find_area("acme/public1")["statistics"]["repositorySize"] = 2e6
    server.shell.run_command("repository", "--git-max-mb", "1")
    assert list_fetched_projects(server.gitlab) == ["acme/public0"]
    assert_commits_stored(server, tips)


@pytest.mark.slow
def test_auto_abandons_pack_above_git_max_mb_if_size_is_unknown(server):
    repository = server.add_repository()
    tip = repository.add_commit({"random": os.urandom(1_100_000)})
    repository.publish_commits().area.fields["statistics"] = None
    assert "larger than --git-max-mb" in server.shell.run_command("repository", "--git-max-mb", "1").stderr
    assert_commits_stored(server, {"acme/app": tip})


def test_always_reports_ban_risk_first_and_stops_at_first_refusal(server):
    tips = add_projects(server, ["private"] * 4)
    server.gitlab.settings.download_limit = 1
    estimate = server.shell.run_command("repository", "--git", "always", "--dry-run").stdout
    assert "Expected Git fetches: 4 of repositories" in estimate
    assert "4 non-public projects count" in estimate
    stderr = server.shell.run_command("repository", "--git", "always", "--files").stderr
    assert stderr.index("4 non-public projects count") < stderr.index("may mean a download ban")
    assert len(server.world.user["downloadedProjects"]) == 2
    assert_commits_stored(server, tips)


@pytest.mark.parametrize(
    ("script", "cause"),
    [(None, "not on the PATH"), pytest.param("echo git version 2.20.1", "older than 2.31", marks=pytest.mark.slow)],
)
def test_rest_replaces_unusable_git_program_and_summary_says_so_once(server, tmp_path, script, cause):
    tips = add_projects(server, ["public", "public"])
    if script:
        (tmp_path / "git").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "git").chmod(0o700)
    stderr = server.shell.run_command("repository", PATH=tmp_path).stderr
    assert stderr.count(cause) == 1
    assert "read 2 repositories in place of Git" in stderr
    assert not list_request_paths(server.gitlab, ".git/")
    assert_commits_stored(server, tips)


def test_rest_replaces_disabled_git_protocol_after_one_request(server):
    tips = add_projects(server, ["public"] * 3)
    server.gitlab.settings.serves_git = False
    assert server.shell.run_command("repository").stderr.count("Git access over HTTP is not allowed") == 1
    assert len(list_request_paths(server.gitlab, ".git/")) == 1
    assert_commits_stored(server, tips)


@pytest.mark.slow
def test_git_stops_before_failed_logins_ban_address(server):
    tips = add_projects(server, ["public"] * 8)
    refusal = create_refusal(401, "HTTP Basic: Access denied.").reply
    server.gitlab.intercept = lambda request: refusal if ".git/" in request.path else None
    server.shell.run_command("repository")
    assert len(list_request_paths(server.gitlab, ".git/")) <= 8
    assert_commits_stored(server, tips)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["redirect", "page", "cut pack", "changed pack"])
def test_rest_replaces_git_after_invalid_response(server, fault):
    def inject_fault(request):
        if fault == "redirect" and ".git/" in request.path:
            return FakeResponse(302, b"", {"Location": f"{server.gitlab.url}/elsewhere"})
        if fault == "page" and ".git/" in request.path:
            return FakeResponse(200, "<html><title>Sign in</title></html>")
        if not request.path.endswith("/git-upload-pack"):
            return None
        response = server.gitlab.build_response(request)
        body = response.body[:100] + (b"" if fault == "cut pack" else bytes(10) + response.body[110:])
        return FakeResponse(200, body, response.headers)

    tips, server.gitlab.intercept = add_projects(server, ["public"]), inject_fault
    assert "read 1 repository in place of Git" in server.shell.run_command("repository", *GIT_OPTIONS).stderr
    assert not list_request_paths(server.gitlab, "/elsewhere")
    assert_commits_stored(server, tips)


def test_fetch_has_gateway_headers_and_retries_and_ignores_project_url(server):
    def fail_first_attempts(request):
        is_first = ".git/" in request.path and len(list_request_paths(server.gitlab, request.path)) == 1
        return FakeResponse(429 if request.method == "GET" else 502, "", {"Retry-After": "0"}) if is_first else None

    tips, server.gitlab.intercept = add_projects(server, ["public"]), fail_first_attempts
    server.world.find_area("acme/public0").fields["httpUrlToRepo"] = f"{server.gitlab.url}/elsewhere.git"
    result = server.shell.run_command("repository", COPIMA_HEADERS="X-Gateway: gateway-secret")
    requests = [request for request in server.gitlab.request_log if ".git/" in request.path]
    assert [request.status for request in requests] == [429, 200, 502, 200]
    assert {(request.token, request.headers["x-gateway"]) for request in requests} == {(USER_TOKEN, "gateway-secret")}
    assert all(request.path.startswith("/acme/public0.git/") for request in requests)
    assert "in place of Git" not in result.stderr
    assert_commits_stored(server, tips)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_kill_during_git_command_leaves_no_process_or_clone_and_resumes(server, tmp_path, signal_number):
    """A wrapper records Git's input, and blocks indefinitely in `git log`."""
    tips, real_git = add_projects(server, ["public"]), subprocess.check_output(["which", "git"], text=True).strip()
    (wrapper := tmp_path / "bin/git").parent.mkdir()
    wrapper.write_text(
        f'#!/bin/sh\n{{ echo "$@"; env; }} >> {tmp_path}/calls\n'
        f'if [ "$1" = log ]; then cd {tmp_path}; echo $$ > pid.new; mv pid.new pid; exec sleep 60; fi\n'
        f'exec {real_git} "$@"\n'
    )
    wrapper.chmod(0o700)
    process = server.shell.start_command("repository", PATH=f"{wrapper.parent}:{os.environ['PATH']}")
    wait_until((tmp_path / "pid").exists)
    (scratch_directory,) = server.shell.output_directory.rglob("git-*")
    files = [tmp_path / "calls", *(path for path in scratch_directory.rglob("*") if path.is_file())]
    assert not any(USER_TOKEN.encode() in path.read_bytes() for path in files)
    process.send_signal(signal_number)
    process.wait(30)

    def is_running():
        command = ["ps", "-o", "stat=", "-p", (tmp_path / "pid").read_text().strip()]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()[:1] not in ("", "Z")

    wait_until(lambda: not scratch_directory.exists() and not is_running(), 20)
    assert "Git made 1 fetch" in server.shell.run_command("repository").stderr
    assert_commits_stored(server, tips)


@pytest.mark.slow
def test_crawl_resumes_after_kill_during_pack_request(server):
    tips, hold_flag = add_projects(server, ["public"] * 2), hold_requests(server.gitlab, ".git/git-upload-pack")
    process = server.shell.start_command("repository", *GIT_OPTIONS)
    wait_until(lambda: list_request_paths(server.gitlab, "/git-upload-pack"))
    process.send_signal(signal.SIGKILL)
    process.wait()
    hold_flag.clear()
    server.shell.run_command("repository", *GIT_OPTIONS)
    assert not list_request_paths(server.gitlab, "/repository/commits")
    assert_commits_stored(server, tips)
