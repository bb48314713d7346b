import shutil
import signal
import subprocess
import sys

import pytest
import yaml
from e2e.service.daemons import EGG_VERSION, ScrapydDaemon, copy_checkout
from e2e.service.installation import copy_source
from fakes.oracle import get_expected_keys
from harness import SHARED_DIRECTORY, read_keys, read_record_lines, wait_until

from copima.demo import GUEST_TOKEN, USER_TOKEN, FakeResponse

pytestmark = pytest.mark.slow


@pytest.fixture
def start_node(tmp_path):
    """A function that starts a daemon. scrapyd-deploy deploys to the first daemon, and later ones copy its egg."""
    daemons = []

    def start_daemon(token=USER_TOKEN, is_deployed=True, **environment):
        daemon = ScrapydDaemon(tmp_path / f"node{len(daemons) + 1}", GITLAB_TOKEN=token, **environment)
        daemons.append(daemon)
        if is_deployed and daemon is not daemons[0]:
            shutil.copytree(daemons[0].directory / "eggs", daemon.directory / "eggs")
            return daemon.start()
        return daemon.start().deploy_egg(copy_checkout(tmp_path / "checkout")) if is_deployed else daemon.start()

    yield start_daemon
    for daemon in daemons:
        daemon.close()


def build_cluster_command(*daemons):
    return ["cluster", *(argument for daemon in daemons for argument in ("--node", daemon.url))]


def read_progress(directory):
    path = directory / "progress.yaml"
    return yaml.safe_load(path.read_text()) if path.exists() else {}


def has_reached_percent(directory, percent=20):
    return (read_progress(directory).get("percent") or 0) >= percent


def test_four_spiders_create_complete_mirror_from_deployed_egg(start_node, tiny_gitlab, tmp_path):
    daemon, output = start_node(), tmp_path / "mirror"
    for spider in ("areas", "users", "resources", "repository"):
        job = daemon.schedule_job(spider, host=tiny_gitlab.url, output=output, rate_limit=0)
        assert daemon.wait_for_report(job)["exitCode"] == 0
        assert "Done: nothing failed" in daemon.fetch_text(f"logs/copima/{spider}/{job}.log")
    assert read_keys(output) == get_expected_keys(tiny_gitlab, USER_TOKEN)
    assert yaml.safe_load((output / "manifest.yaml").read_text())["copima"] == EGG_VERSION
    assert not [
        path for path in daemon.directory.rglob("*") if path.is_file() and USER_TOKEN.encode() in path.read_bytes()
    ]


@pytest.mark.parametrize("is_started_in_checkout", [False, True])
def test_deployed_egg_takes_precedence_over_installed_package(start_node, gitlab, tmp_path, is_started_in_checkout):
    daemon = start_node(is_deployed=False, SCRAPY_SETTINGS_MODULE="copima.settings")
    if is_started_in_checkout:
        copy_source(daemon.directory)
    checkout = copy_checkout(tmp_path / "checkout")
    with (checkout / "copima/settings.py").open("a") as file:
        file.write(f"COPIMA_HOST = {gitlab.url!r}\n")
    assert daemon.deploy_egg(checkout).wait_for_report(daemon.schedule_job("areas"))["exitCode"] == 0
    assert {call.headers["user-agent"] for call in gitlab.request_log} == {f"copima/{EGG_VERSION}"}


def test_failed_job_reports_error_and_cancelled_job_resumes_under_new_id(start_node, tiny_gitlab, tmp_path):
    daemon, output = start_node(), tmp_path / "mirror"
    failed = daemon.wait_for_report(daemon.schedule_job("areas", host=tiny_gitlab.url, rate_limt=3))
    assert (failed["state"], failed["exitCode"]) == ("failed", 2)
    assert "COPIMA_RATE_LIMIT" in failed["error"]

    arguments = {"host": tiny_gitlab.url, "output": output, "steps": "areas,users,resources,repository"}
    job = daemon.schedule_job("areas", rate_limit=4, **arguments)
    wait_until(lambda: has_reached_percent(output))
    daemon.fetch_text("cancel.json", project="copima", job=job)
    assert daemon.wait_for_report(job)["state"] == "interrupted"
    resumed = daemon.wait_for_report(daemon.schedule_job("areas", rate_limit=0, **arguments))
    assert (resumed["state"], resumed["resumed"], resumed["pass"]) == ("complete", True, 1)
    assert read_keys(output) == get_expected_keys(tiny_gitlab, USER_TOKEN)


def test_cluster_result_equals_single_crawl_after_node_is_killed(start_node, shell, tiny_gitlab):
    first, second = start_node(), start_node()
    running = shell.start_command(*build_cluster_command(first, second), "--rate-limit", "2")
    wait_until(lambda: has_reached_percent(shell.working_directory / "shards/shard-2-of-2"))
    second.kill()
    second.start()
    result = running.wait()
    assert result.exit_code == 0, result.stderr
    assert read_progress(shell.working_directory / "shards/shard-2-of-2")["resumed"]
    assert USER_TOKEN not in (first.directory / "daemon.log").read_text()

    request_count = len(tiny_gitlab.request_log)
    assert "finished before" in shell.run_command(*build_cluster_command(first, second)).stderr
    assert "same order" in shell.run_command(*build_cluster_command(second, first), expected_exit_code=2).stderr
    assert len(tiny_gitlab.request_log) == request_count
    shell.run_command("merge", "shards", "--output", "merged")
    shell.run_command("crawl")
    assert read_record_lines(shell.working_directory / "merged") == read_record_lines(shell.output_directory)

    tiny_gitlab.world.add_row("issues", tiny_gitlab.world.ensure_project("new/app"), title="Later")
    shell.run_command(*build_cluster_command(first, second), "--sync")
    shell.run_command("merge", "shards", "--output", "later")
    assert read_keys(shell.working_directory / "later") == get_expected_keys(tiny_gitlab, USER_TOKEN)


def test_cluster_does_not_reschedule_job_that_survives_daemon_restart(start_node, shell, tiny_gitlab):
    daemon = start_node()
    shell.run_command(*build_cluster_command(daemon), "--rate-limit", "3", "--no-wait")
    wait_until(lambda: has_reached_percent(shell.working_directory / "shards/shard-1-of-1", 1))
    daemon.kill(with_jobs=False)
    daemon.start()
    shell.run_command(*build_cluster_command(daemon))
    assert daemon.list_jobs("finished") == []
    assert read_keys(shell.working_directory / "shards/shard-1-of-1") == get_expected_keys(tiny_gitlab, USER_TOKEN)


def test_cluster_rerun_schedules_only_failed_shard(start_node, shell, tiny_gitlab):
    first, second = start_node(), start_node(token="glpat-mistyped-token")
    result = shell.run_command(*build_cluster_command(first, second), expected_exit_code=2)
    assert f"Shard 1/2 on {first.url}: complete" in result.stderr
    assert f"Shard 2/2 on {second.url}: failed" in result.stderr
    assert "401" in result.stderr

    second.kill()
    assert "unreachable" in shell.run_command(*build_cluster_command(first, second), expected_exit_code=1).stderr
    second.environment["GITLAB_TOKEN"] = GUEST_TOKEN
    second.start()
    shell.run_command(*build_cluster_command(first, second))
    assert len(first.list_jobs("finished")) == 1
    assert "different accounts" in shell.run_command("merge", "shards").stderr


def test_cluster_rerun_fetches_only_failed_resources_of_incomplete_shard(start_node, shell, tiny_gitlab):
    daemon = start_node()
    tiny_gitlab.intercept = lambda call: (
        FakeResponse(400, {"message": "broken"}) if call.path.endswith("/tags") else None
    )
    assert "incomplete" in shell.run_command(*build_cluster_command(daemon), expected_exit_code=1).stderr
    tiny_gitlab.intercept = None
    tiny_gitlab.request_log.clear()
    shell.run_command(*build_cluster_command(daemon))
    assert not any("mergeRequests(" in call.query for call in tiny_gitlab.request_log if call.is_graphql)
    assert read_keys(shell.working_directory / "shards/shard-1-of-1") == get_expected_keys(tiny_gitlab, USER_TOKEN)


def test_cluster_keeps_shards_running_on_sigint_and_stops_them_on_cancel(start_node, shell, tiny_gitlab):
    daemon, project = (
        start_node(),
        next(path for path, files in get_expected_keys(tiny_gitlab, USER_TOKEN).items() if "commits" in files),
    )
    command = [*build_cluster_command(daemon), "--project", project, "--rate-limit", "0.5"]
    running = shell.start_command(*command)
    wait_until(lambda: read_progress(shell.working_directory / "shards/shard-1-of-1"))
    running.send_signal(signal.SIGINT)
    assert running.wait().exit_code == 130
    assert "--cancel" in shell.run_command(*command, "--again", expected_exit_code=2).stderr
    shell.run_command(*command, "--cancel")
    wait_until(lambda: daemon.list_jobs("finished"))
    assert read_progress(shell.working_directory / "shards/shard-1-of-1")["state"] == "interrupted"
    shell.run_command(*command[:-1], "0")
    assert set(read_keys(shell.working_directory / "shards/shard-1-of-1")) == {"", project}


def test_cluster_reports_missing_project_and_missing_password(start_node, shell, tiny_gitlab):
    secrets = {"SCRAPYD_USERNAME": "user1", "SCRAPYD_PASSWORD": "long enough"}
    daemon = start_node(is_deployed=False, **secrets)
    assert "user name or password" in shell.run_command(*build_cluster_command(daemon), expected_exit_code=2).stderr
    assert "scrapyd-deploy" in shell.run_command(*build_cluster_command(daemon), expected_exit_code=2, **secrets).stderr


@pytest.mark.shared
def test_cluster_mirrors_reference_gitlab_after_node_is_killed(start_node, shell):
    sys.path.append(str(SHARED_DIRECTORY))
    from reference_gitlab.server import Options, Server

    server, token = Server(Options(size="typical", port=0)).start(), "glpat-reference-user-token"
    first, second = start_node(token), start_node(token)
    running = shell.start_command(*build_cluster_command(first, second), "--host", server.url)
    wait_until(lambda: has_reached_percent(shell.working_directory / "shards/shard-2-of-2", 40), 300)
    second.kill()
    second.start()
    result = running.wait(600)
    assert result.exit_code == 0, result.stderr
    assert read_progress(shell.working_directory / "shards/shard-2-of-2")["resumed"]
    shell.run_command("merge", "shards")
    check = [sys.executable, "-m", "reference_gitlab", "check", server.url, shell.output_directory]
    check_result = subprocess.run(check, cwd=SHARED_DIRECTORY, capture_output=True, text=True)
    assert check_result.returncode == 0, check_result.stdout + check_result.stderr
    shell.run_command("verify", GITLAB_HOST=server.url, GITLAB_TOKEN=token)
