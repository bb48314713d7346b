import re

from e2e.privacy.canary import BRANCH, EMAIL, NAME, TEXT, USERNAME, add_canary_user, find_leaks
from e2e.resources.factories import FACTORIES, SampleAreas
from fakes.oracle import get_expected_keys
from harness import read_keys, read_record_lines, read_records

from copima.demo import ADMIN_TOKEN
from copima.gitlab.resources import RESOURCES

PSEUDONYMIZABLE_RESOURCES = [name for name, each in RESOURCES.items() if not each.is_raw]
TEXT_FIELDS = ("title", "description", "body", "content", "summary", "targetTitle")
REF_FIELDS = ("ref", "sourceBranch", "tagName", "environmentScope")
RESOURCES_NAMED_AFTER_REFS = {"environments": "name", "protected_branches": "name", "wikis": "slug"}


def add_canary_to_every_resource(world, text=TEXT):
    """Create each resource as the canary user, in a group and in a personal project, with the canary in its text."""
    world.user, admin = add_canary_user(world), world.user
    areas = SampleAreas(world, "acme")
    for name in PSEUDONYMIZABLE_RESOURCES:
        FACTORIES[name].create_records(areas, 1)
    project = world.ensure_project(f"{USERNAME}/{USERNAME}.gitlab.io")
    for resource in ("issues", "releases", "container_repositories", "members", "environments"):
        world.add_row(resource, project)
    for resource, rows in world.tables.items():
        for row in rows.values() if resource != "users" else ():
            row.fields |= dict.fromkeys(TEXT_FIELDS, text) | {name: BRANCH for name in REF_FIELDS if row[name]}
            if name := RESOURCES_NAMED_AFTER_REFS.get(resource):
                row.fields[name] = f"{BRANCH}-{row.number}"
    for area in (areas.project, project):
        for branch in ("main", BRANCH, BRANCH.capitalize()):
            world.push_commit(area, branch, message=f"{text}\n\nSigned-off-by: {NAME} <{EMAIL}>")
        world.create_tag(area, f"v1-{USERNAME}")
    details = {"target_details": NAME, "ip_address": "203.0.113.9", "entity_path": USERNAME}
    world.add_row("audit_events", areas.group, details=details)
    world.add_row("notes", areas.issue, author=world.add_row("users", username="zq_blocked", state="blocked"))
    world.deny_field(project, "labels", "admin")
    world.user = admin
    return areas


def test_pseudonymize_removes_canary_from_every_resource_and_preserves_joins(shell, gitlab):
    world, output = gitlab.world, shell.output_directory
    areas = add_canary_to_every_resource(world)
    shell.set_server(gitlab, ADMIN_TOKEN)
    options = "--pseudonymize", "--with", ",".join(n for n in PSEUDONYMIZABLE_RESOURCES if RESOURCES[n].is_optional)
    shell.run_command("crawl", *options)
    world.update_row(areas.issue, title="Edited")
    shell.run_command("sync", *options)
    stored_files = {path.stem for path in output.rglob("*.jsonl")}
    assert {"history", *(RESOURCES[name].file_stem for name in PSEUDONYMIZABLE_RESOURCES)} <= stored_files
    users_pattern = "|".join(rf"\b{re.escape(u['username'])}\b|User/{u.number}\b" for u in world.get_rows("users"))
    assert find_leaks(output, users_pattern) == []

    users = {user["id"]: user for user in read_records(output / "users.jsonl")}
    assert len(users) == len(world.get_rows("users"))
    (issue,) = [each for each in read_records(output / "acme/app/issues.jsonl") if each["title"] == "Edited"]
    author = users[issue["author"]["id"]]
    assert issue["description"].startswith(f"@{author['username']} ({author['name']})")
    project_directory = next((output / author["username"]).iterdir())
    commit = read_records(project_directory / "commits.jsonl")[0]
    assert f"Signed-off-by: {author['name']} <{author['publicEmail']}>" in commit["message"]
    branch_names = {branch["name"] for branch in read_records(project_directory / "branches.jsonl")}
    assert len(branch_names) == 3
    assert read_records(output / "acme/app/pipelines.jsonl")[0]["ref"] in branch_names
    shell.run_command("verify")


def test_pseudonymize_is_deterministic_and_rejects_mismatched_options(shell, gitlab):
    gitlab.world.add_row("issues", gitlab.world.ensure_project("acme/app"))
    for output in ("output", "again"):
        shell.run_command("crawl", "--pseudonymize", "--output", output)
    assert read_record_lines(shell.output_directory) == read_record_lines(shell.working_directory / "again")
    assert read_keys(shell.output_directory).keys() == get_expected_keys(gitlab).keys()
    shell.run_command("areas", "--output", "plain")
    (shell.working_directory / "other.key").write_text("another-key-of-enough-length")
    for arguments, expected_message in (
        ((), "Add --pseudonymize"),
        (("--pseudonymize", "--pseudonym-key-file", "lost.key"), "is missing"),
        (("--pseudonymize", "--pseudonym-key-file", "other.key"), "another key"),
        (("--pseudonymize", "--output", "plain"), "already holds real identities"),
        (("--pseudonymize", "--files"), "--without files"),
        (("--pseudonymize", "--state-dir", "output/state"), "must be outside the output"),
    ):
        assert expected_message in shell.run_command("crawl", *arguments, expected_exit_code=2).stderr
