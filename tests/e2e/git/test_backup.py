"""The repository backups of `--with repositories`, and their related files."""

import hashlib
import shutil

import pytest
import yaml
from e2e.git.repositories import add_irregular_history, list_request_paths, run_git, start_git_server
from harness import read_gaps, read_records

from copima.demo import ADMIN_TOKEN, FakeGitLab
from copima.demo.git_http import NOT_FOUND, create_refusal

BACKUP_OPTIONS = ("--with", "repositories,lfs,wiki_attachments")
OLD_MODEL, NEW_MODEL = b"old weights", b"new weights"


def list_refs(directory):
    return dict(
        line.split() for line in run_git(directory, "for-each-ref", "--format=%(refname) %(objectname)").splitlines()
    )


def add_simple_repository(server):
    repository = server.add_repository()
    repository.add_commit({"model": repository.add_lfs_object(OLD_MODEL)})
    return repository.publish_commits()


@pytest.fixture(scope="module")
def backup(tmp_path_factory):
    """A crawl of everything, and then a sync after a force push and the deletion of a branch and a tag."""
    with start_git_server(tmp_path_factory.mktemp("backup")) as server:
        world, shell, repository = server.world, server.shell, add_irregular_history(server.add_repository())
        shell.set_server(server.gitlab, ADMIN_TOKEN)
        base = repository.add_commit({"model": repository.add_lfs_object(OLD_MODEL)})
        repository.add_commit({"model": repository.add_lfs_object(NEW_MODEL)})
        for ref in ("refs/merge-requests/1/head", "refs/pipelines/1"):
            repository.add_commit({"draft": b"1\n"}, ref=ref, parents=[base])
        for path in ("acme", "acme/app"):
            wiki = server.add_repository(path, is_wiki=True)
            wiki.add_commit({"home.md": path.encode(), "uploads/0a/plan.png": b"\x89PNG"})
            wiki.publish_commits()
        for resource in ("container_repositories", "ci_variables"):
            world.add_row(resource, repository.area)
        world.add_row("issues", repository.area, designCollection={"designs": [{"id": "gid://gitlab/Design/1"}]})
        world.ensure_project("acme/empty")
        repository.publish_commits()
        server.directory = shell.output_directory / "acme/app"
        server.summary = shell.run_command("crawl", "--with", "all", "--files").stderr
        server.old_refs = list_refs(repository.directory)
        repository.add_commit({"rewritten": b"1\n"}, parents=[base])
        for ref in ("refs/heads/pages", "refs/tags/v1.0"):
            run_git(repository.directory, "update-ref", "-d", ref)
        server.repository = repository.publish_commits()
        server.gitlab.request_log.clear()
        shell.run_command("sync")
        server.sync_paths = list_request_paths(server.gitlab, ".git/")
        yield server


def test_backup_has_branches_tags_and_merge_request_heads_after_sync(backup):
    expected = {name: tip for name, tip in list_refs(backup.repository.directory).items() if "pipelines" not in name}
    refs = list_refs(backup.directory / "@repository.git")
    assert {name: tip for name, tip in refs.items() if "/overwritten/" not in name} == expected


def test_backup_can_be_cloned(backup, tmp_path):
    run_git(tmp_path, "clone", "--quiet", backup.directory / "@repository.git", "clone")
    run_git(tmp_path / "clone", "fsck", "--no-dangling")
    assert (tmp_path / "clone/rewritten").read_text() == "1\n"


def test_overwritten_tips_stay_reachable(backup):
    refs = list_refs(backup.directory / "@repository.git")
    overwritten = {f"refs/{name.split('/', 3)[3]}": tip for name, tip in refs.items() if "/overwritten/" in name}
    assert overwritten == {
        name: backup.old_refs[name] for name in ("refs/heads/main", "refs/heads/pages", "refs/tags/v1.0")
    }


@pytest.mark.parametrize("path", ["acme", "acme/app"])
def test_wiki_is_kept_with_its_attachments(backup, path):
    directory = backup.shell.output_directory / path
    assert run_git(directory / "@wiki.git", "show", "HEAD:home.md") == path
    (attachment,) = read_records(directory / "wiki_attachments.jsonl")
    assert (attachment["path"], (directory / attachment["_file"]).read_bytes()) == ("uploads/0a/plan.png", b"\x89PNG")


def test_lfs_objects_of_all_commits_are_stored_once_where_git_lfs_looks(backup):
    for content in (OLD_MODEL, NEW_MODEL):
        oid = hashlib.sha256(content).hexdigest()
        assert (backup.directory / f"@repository.git/lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}").read_bytes() == content
    assert len(read_records(backup.directory / "lfs.jsonl")) == 2
    assert [path for path in backup.sync_paths if "lfs" in path] == []


def test_sync_requests_pack_only_for_changed_repository(backup):
    assert [path for path in backup.sync_paths if path.endswith("pack")] == ["/acme/app.git/git-upload-pack"]


def test_summary_lists_data_that_backup_lacks(backup):
    assert "not a complete backup" in backup.summary
    report = yaml.safe_load((backup.shell.output_directory / "@omissions.yaml").read_text())
    for name in ("container images", "CI/CD variable values", "design files"):
        assert f"{name}: acme/app\n" in backup.summary
        assert report["notStored"][name] == ["acme/app"]
    assert "Terraform states" not in backup.summary


@pytest.mark.slow
def test_narrower_sync_keeps_report_of_other_projects(backup):
    report = (path := backup.shell.output_directory / "@omissions.yaml").read_text()
    backup.shell.run_command("sync", "--project", "acme/empty")
    assert path.read_text() == report


def test_backup_reports_no_gap_but_submodule(backup):
    assert [(gap["resource"], gap["key"]) for gap in read_gaps(backup.shell.output_directory)] == [("files", "vendor")]


@pytest.mark.slow
def test_verify_detects_damage_and_sync_repairs_it(backup):
    shell, output = backup.shell, backup.shell.working_directory / "damaged"
    shutil.copytree(shell.output_directory, output)
    pack = max((output / "acme/app/@repository.git").glob("objects/pack/*.pack"), key=lambda path: path.stat().st_size)
    pack.write_bytes(pack.read_bytes()[:200] + bytes(20) + pack.read_bytes()[220:])
    shutil.rmtree(output / "acme/@wiki.git")
    result = shell.run_command("verify", "--output", output, expected_exit_code=1)
    assert "acme/app/@repository.git: git index-pack failed" in result.stdout + result.stderr
    assert "acme/@wiki.git: it is missing" in result.stdout + result.stderr
    assert "acme/app/@wiki.git" not in result.stdout + result.stderr
    shell.run_command("sync", "--output", output)
    shell.run_command("verify", "--output", output)
    assert list(output.glob("acme/app/@repository.git*damaged*/objects/pack/*.pack"))


@pytest.mark.slow
def test_pseudonymize_refuses_repositories(server):
    add_simple_repository(server)
    result = server.shell.run_command("crawl", "--pseudonymize", "--with", "repositories", expected_exit_code=2)
    assert "repositories" in result.stderr
    assert not list_request_paths(server.gitlab, ".git/")


@pytest.mark.slow
@pytest.mark.parametrize("change", ["denied", "emptied", "git disabled"])
def test_backup_outlives_server_repository(server, change):
    repository, directory = add_simple_repository(server), server.shell.output_directory / "acme/app"
    server.shell.run_command("repository", *BACKUP_OPTIONS)
    refs = list_refs(directory / "@repository.git")
    if change == "denied":
        server.world.deny_field(repository.area, "repository", "user")
    elif change == "emptied":
        run_git(repository.directory, "update-ref", "-d", "refs/heads/main")
        repository.publish_commits()
    else:
        server.gitlab.settings.serves_git = False
    server.shell.run_command("repository", *BACKUP_OPTIONS)
    assert list_refs(directory / "@repository.git") == refs
    assert [len(read_records(directory / f"{name}.jsonl")) for name in ("repositories", "lfs")] == [1, 1]
    gap_resources = {gap["resource"] for gap in read_gaps(server.shell.output_directory, "denied")}
    assert ("repositories" in gap_resources) == (change != "emptied")


@pytest.mark.slow
def test_backup_leaves_repository_that_copima_did_not_write(server):
    add_simple_repository(server)
    server.shell.run_command("areas")
    run_git(server.shell.output_directory / "acme/app", "init", "--quiet", "--bare", "@repository.git")
    server.shell.run_command("repository", *BACKUP_OPTIONS, expected_exit_code=1)
    assert "not written by copima" in read_gaps(server.shell.output_directory, "failed")[0]["detail"]
    assert list_refs(server.shell.output_directory / "acme/app/@repository.git") == {}


@pytest.mark.slow
def test_backup_moves_with_renamed_project(server):
    repository = add_simple_repository(server)
    server.shell.run_command("repository", *BACKUP_OPTIONS)
    server.world.rename_area(repository.area, "renamed")
    tip = repository.add_commit({"new": b"1\n"})
    repository.publish_commits()
    server.shell.run_command("repository", *BACKUP_OPTIONS)
    server.shell.run_command("verify")
    assert list_refs(server.shell.output_directory / "acme/renamed/@repository.git") == {"refs/heads/main": tip}


@pytest.mark.slow
def test_lfs_reports_missing_and_altered_objects_and_sends_no_token_to_storage(server):
    repository = add_simple_repository(server)
    repository.add_commit({name: repository.add_lfs_object(name.encode()) for name in ("missing", "altered")})
    missing_id, altered_id = (hashlib.sha256(name).hexdigest() for name in (b"missing", b"altered"))
    del repository.lfs_objects[missing_id]
    repository.lfs_objects[altered_id] = b"ALTERED"
    repository.publish_commits()
    with FakeGitLab(server.world) as storage:
        server.gitlab.settings.storage_origin = storage.url
        server.shell.run_command("repository", "--with", "lfs", expected_exit_code=1)
    assert {request.token for request in storage.request_log} == {None}
    gaps = {gap["key"]: gap["reason"] for gap in read_gaps(server.shell.output_directory)}
    assert gaps == {missing_id: "denied", altered_id: "failed"}
    (record,) = read_records(server.shell.output_directory / "acme/app/lfs.jsonl")
    assert record["id"] == hashlib.sha256(OLD_MODEL).hexdigest()


@pytest.mark.slow
def test_lfs_fetches_objects_of_refs_that_earlier_run_installed(server):
    repository = add_simple_repository(server)
    server.shell.run_command("repository", "--with", "lfs")
    repository.add_commit({"model": repository.add_lfs_object(NEW_MODEL)})
    repository.publish_commits()
    server.shell.run_command("repository", "--with", "repositories", "--without", "lfs")
    assert len(read_records(path := server.shell.output_directory / "acme/app/lfs.jsonl")) == 1
    server.shell.run_command("repository", "--with", "lfs")
    assert len(read_records(path)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("endpoint", ["info/refs", "git-upload-pack"])
def test_wiki_keeps_refs_and_reports_gap_after_404(server, endpoint):
    add_simple_repository(server)
    wiki = server.add_repository(is_wiki=True)
    tip = wiki.add_commit({"home.md": b"1\n"})
    wiki.publish_commits()
    server.shell.run_command("repository", *BACKUP_OPTIONS)
    wiki.add_commit({"home.md": b"2\n"})
    wiki.publish_commits()
    refusal = create_refusal(404, NOT_FOUND).reply
    server.gitlab.intercept = lambda request: refusal if request.path == f"/acme/app.wiki.git/{endpoint}" else None
    server.shell.run_command("repository", *BACKUP_OPTIONS)
    assert list_refs(server.shell.output_directory / "acme/app/@wiki.git") == {"refs/heads/main": tip}
    gaps = read_gaps(server.shell.output_directory, "denied")
    assert {(gap["resource"], gap["key"]) for gap in gaps} == {("repositories", "wiki"), ("wiki_attachments", "wiki")}
