import os
import shutil
import signal
import stat
from functools import partial
from pathlib import Path

import pytest
import yaml
from fakes.oracle import assert_mirror_matches_server
from fault_injection import kill_at_rename
from filelock import FileLock
from harness import Shell, edit_state, read_gaps, read_records

from copima.demo import USER_TOKEN, FakeGitLab, FakeResponse, create_seeded_world

OPTIONS = ("--group-rollups", "--files")


@pytest.fixture(scope="module")
def crawled(tmp_path_factory):
    """A shell with one crawl in `output` and the same crawl in three shards, and its server."""
    shell = Shell(tmp_path_factory.mktemp("crawled"))
    with FakeGitLab(create_seeded_world("tiny")) as server:
        shell.set_server(server, USER_TOKEN)
        server.world.clock.advance_time(3 * 3600)
        runs = [
            shell.start_command("crawl", *OPTIONS, "--shard", f"{n}/3", "--output", f"shards/{n}") for n in (1, 2, 3)
        ]
        shell.run_command("crawl", *OPTIONS)
        assert [run.wait().exit_code for run in runs] == [0, 0, 0]
        yield shell, server


@pytest.fixture
def shards(shell, crawled):
    shell.set_server(crawled[1], USER_TOKEN)
    return Path(shutil.copytree(crawled[0].working_directory / "shards", shell.working_directory / "shards"))


def read_all_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_mirror_data(output):
    """Return the sorted lines of each data file, and the gaps without their timestamps."""
    state_files = (".copima", "@state", "manifest.yaml", "progress.yaml", "gaps.jsonl")
    files = {name: sorted(content.splitlines()) for name, content in read_all_files(output).items()}
    gap_lines = sorted(str(gap | {"seenAt": None}) for gap in read_gaps(output))
    return {name: lines for name, lines in files.items() if not name.startswith(state_files)}, gap_lines


def edit_manifest(shard, edit):
    manifest = yaml.safe_load((shard / "manifest.yaml").read_text())
    edit(manifest)
    (shard / "manifest.yaml").write_text(yaml.safe_dump(manifest))


def edit_saved_options(shard, edit):
    edit_state(shard, lambda state: edit(state.header.scope.plans[0].options))


def crawl_shards(shell, *options):
    """Crawl two shards, and return the higher exit code."""
    runs = [shell.start_command("crawl", *options, "--shard", f"{n}/2", "--output", f"shards/{n}") for n in (1, 2)]
    return max(run.wait().exit_code for run in runs)


def test_merge_equals_one_crawl_and_modifies_no_shard(shell, shards, crawled):
    shard_files = read_all_files(shards)
    shell.run_command("merge", "shards/3", "shards/1", "shards/2")
    assert read_mirror_data(shell.output_directory) == read_mirror_data(crawled[0].output_directory)
    assert any("/files/" in name for name in read_mirror_data(shell.output_directory)[0])
    assert read_all_files(shards) == shard_files
    assert not any(
        stat.S_IMODE(path.stat().st_mode) & 0o077
        for path in (shell.output_directory, *shell.output_directory.rglob("*"))
    )

    merged_files = read_all_files(shell.output_directory)
    assert "already holds a mirror" in shell.run_command("merge", "shards", expected_exit_code=2).stderr
    assert read_all_files(shell.output_directory) == merged_files


def test_first_sync_after_merge_fetches_no_more_than_after_one_crawl(shell, shards, crawled):
    single_output = crawled[0].output_directory
    for index in (1, 2, 3):
        shutil.rmtree(shards / f"{index}/.copima")
    shell.run_command("merge", "shards")
    shutil.copytree(single_output, shell.working_directory / "single")
    fetched_counts = {}
    for directory in ("output", "single"):
        assert "fetched only changes" in shell.run_command("sync", "--output", directory).stderr
        fetched_counts[directory] = yaml.safe_load((shell.working_directory / directory / "progress.yaml").read_text())[
            "resources"
        ]
    assert fetched_counts["output"] == fetched_counts["single"]
    assert read_mirror_data(shell.output_directory) == read_mirror_data(single_output)
    shell.run_command("verify")


@pytest.mark.slow
def test_merge_accepts_shard_without_state(shell, shards, crawled):
    shutil.rmtree(shards / "1/@state")
    assert shell.run_command("merge", "shards").stderr.count("has no checksums") == 1
    assert read_mirror_data(shell.output_directory) == read_mirror_data(crawled[0].output_directory)
    shell.run_command("sync")
    assert read_mirror_data(shell.output_directory) == read_mirror_data(crawled[0].output_directory)


def find_members_file(shard):
    return next(shard.glob("*/**/members.jsonl"))


def add_area_of_other_shard(shards):
    areas = {}
    edit_state(shards / "1", lambda state: areas.update(state.areas))
    edit_state(shards / "2", lambda state: state.areas.update(areas | state.areas))


INVALID_SHARDS = {
    "Missing: shard 2/3": lambda shards: shutil.rmtree(shards / "2"),
    "are both shard 1/3": lambda shards: shutil.copytree(shards / "1", shards / "copy"),
    "is not finished": lambda s: edit_manifest(s / "2", lambda m: m["steps"]["users"].update(state="running")),
    "repository is not started": lambda shards: edit_manifest(shards / "2", lambda m: m["steps"].pop("repository")),
    "differ in host": lambda shards: edit_manifest(shards / "2", lambda m: m.update(host="https://gitlab.example.org")),
    "differ in pseudonym key": lambda s: edit_state(
        s / "3", lambda state: setattr(state.header, "pseudonym_fingerprint", "a")
    ),
    "differ in repository.files": lambda s: edit_saved_options(s / "3", lambda o: o.pop("repository.files")),
    "number of shards": lambda s: edit_saved_options(s / "3", lambda o: o.update({"scope.shard": "3/4"})),
    "is not a shard": lambda shards: edit_saved_options(shards / "3", lambda options: options.pop("scope.shard")),
    "members.jsonl is missing": lambda shards: find_members_file(shards / "2").unlink(),
    "has 10 bytes": lambda shards: os.truncate(find_members_file(shards / "2"), 10),
    "Both": add_area_of_other_shard,
    "is a link": lambda shards: next(shards.glob("*/*/**/files")).joinpath("link").symlink_to(shards / "2"),
}


@pytest.mark.parametrize("message", INVALID_SHARDS)
def test_merge_refuses_shards_that_are_not_one_whole_crawl(shell, shards, message):
    INVALID_SHARDS[message](shards)
    assert message in shell.run_command("merge", "shards", expected_exit_code=2).stderr
    assert {path.name for path in shell.output_directory.glob("*")} <= {".lock"}


def test_merge_refuses_directory_in_use(shell, shards):
    for output in ("shards", "shards/1", "shards/1/inside"):
        assert "overlap" in shell.run_command("merge", "shards", "--output", output, expected_exit_code=2).stderr
    with FileLock(shards / "2/.lock"):
        assert "Another copima process" in shell.run_command("merge", "shards", expected_exit_code=2).stderr
    shell.output_directory.mkdir()
    (shell.output_directory / "notes.txt").write_text("the user's file")
    assert "is not empty" in shell.run_command("merge", "shards", expected_exit_code=2).stderr


def test_merge_stores_each_record_once_when_copied_shards_contain_a_renamed_project(shell, tiny_gitlab):
    for is_renamed in (False, True):
        if is_renamed:
            tiny_gitlab.world.rename_area(tiny_gitlab.world.get_rows("issues")[0].area, "renamed")
        assert crawl_shards(shell) == 0
        shutil.copytree(shell.working_directory / "shards", shell.working_directory / "copies", dirs_exist_ok=True)
    shell.run_command("merge", "copies")
    assert_mirror_matches_server(shell.output_directory, tiny_gitlab)
    shell.run_command("verify")


def test_merge_refuses_pseudonymized_shards_of_different_scopes(shell, gitlab):
    for index, group in enumerate(("acme", "other"), 1):
        gitlab.world.ensure_project(f"{group}/app")
        shell.run_command(
            "areas", "--pseudonymize", "--group", group, "--shard", f"{index}/2", "--output", f"shards/{index}"
        )
    assert "differ in scope.groups" in shell.run_command("merge", "shards", expected_exit_code=2).stderr


@pytest.mark.parametrize("rename_count", [0, 3])
@pytest.mark.slow
def test_killed_merge_leaves_no_mirror_and_can_be_repeated(shell, shards, crawled, rename_count):
    shell.run_command(
        "merge", "shards", setup_function=partial(kill_at_rename, rename_count), expected_exit_code=-signal.SIGKILL
    )
    assert not (shell.output_directory / "manifest.yaml").exists()
    shell.run_command("merge", "shards")
    assert read_mirror_data(shell.output_directory) == read_mirror_data(crawled[0].output_directory)


@pytest.mark.slow
def test_merge_of_pseudonymized_shards_contains_no_identity(shell, tiny_gitlab):
    username = tiny_gitlab.world.user["username"]
    options = ("--pseudonymize", "--steps", "areas,users,resources")
    tiny_gitlab.world.make_field_fail(
        tiny_gitlab.world.add_row("issues", tiny_gitlab.world.ensure_project(f"{username}/app")), "title"
    )
    shell.run_command("crawl", *options, "--output", "single", expected_exit_code=1)
    assert crawl_shards(shell, *options) == 1
    shell.run_command("merge", "shards", expected_exit_code=1)
    assert read_mirror_data(shell.output_directory) == read_mirror_data(shell.working_directory / "single")
    assert not (shell.output_directory / ".copima").exists()
    assert not any(f"{username}/".encode() in content for content in read_all_files(shell.output_directory).values())
    assert "fetched only changes" in shell.run_command("sync", *options, expected_exit_code=1).stderr


@pytest.mark.slow
def test_merge_keeps_history_and_failures(shell, tiny_gitlab):
    crawl_shards(shell)
    tiny_gitlab.world.update_row(tiny_gitlab.world.user, name="Renamed")
    tiny_gitlab.intercept = lambda call: (
        FakeResponse(400, {"message": "broken"}) if call.path.endswith("/tags") else None
    )
    assert crawl_shards(shell) == 1
    assert "Incomplete" in shell.run_command("merge", "shards", expected_exit_code=1).stderr
    assert len(read_gaps(shell.output_directory, "failed")) == sum(
        len(read_gaps(shell.working_directory / f"shards/{n}", "failed")) for n in (1, 2)
    )
    assert [line["record"]["id"] for line in read_records(shell.output_directory / "history.jsonl")] == [
        tiny_gitlab.world.user.id
    ]
    tiny_gitlab.intercept = None
    shell.run_command("crawl", "--retry-failed")
    assert not read_gaps(shell.output_directory, "failed")
    assert_mirror_matches_server(shell.output_directory, tiny_gitlab)
