"""copima audit, on a mirror that has a case of each finding and on mirrors that lack inputs."""

import csv
import json
import shlex
import shutil
import tarfile
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
from harness import CHECKOUT_DIRECTORY, SHARED_DIRECTORY, Shell, read_records
from mirror_builder import MirrorBuilder

from copima.audit.checks import CHECKS
from copima.demo import ADMIN_TOKEN, GUEST_TOKEN, USER_TOKEN, FakeGitLab, World
from copima.demo.clock import DAY, format_timestamp
from copima.demo.seed_access import AUDIT_RESOURCES

FULL_CRAWL = ("crawl", "--private-user-fields", "--with", ",".join(AUDIT_RESOURCES))


def create_world():
    """Return a world that has, for each check, a case that it must report and a similar one that it must not."""
    world = World()
    now = world.clock.get_time()

    def format_day(day_offset):
        return format_timestamp(now + day_offset * DAY)

    def add_user(username, area=None, level=30, days_idle=1, **fields):
        user = world.add_row("users", username=username, lastActivityOn=format_day(-days_idle)[:10], **fields)
        if area:
            world.add_row("members", area, user=user, level=level)
        return user

    world.clock.advance_time(-300 * DAY)
    app, library, old = (
        world.ensure_project(path, visibility="private") for path in ("acme/app", "acme/lib", "old/app")
    )
    acme, partners = world.find_area("acme"), world.ensure_group("partners")
    owner, author = add_user("owner", acme, 50), add_user("author", app, providers=("saml",), twoFactorEnabled=False)
    world.add_row("members", partners, user=owner, level=50)
    add_user("idle", acme, days_idle=100)
    add_user("idle-without-access", days_idle=100)
    add_user("signed-in", acme, days_idle=100, currentSignInAt=format_day(-2))
    add_user("blocked", old.owner, 50, days_idle=200, state="blocked", twoFactorEnabled=False)
    add_user("external-maintainer", partners, 40, external=True)
    add_user("external-developer", acme, external=True)
    bot = add_user("bot", old.owner, 50, days_idle=200, bot=True, type="PROJECT_BOT")
    world.ensure_ghost_user()
    world.add_row("shares", app, group=partners, level=30, expiresAt=format_day(10))
    world.add_row("members", library, user=author, expiresAt=format_day(45))
    world.add_row("access_tokens", old.owner, name="=release", user=bot, expiresAt=format_day(5))
    world.add_row("personal_access_tokens", name="expired", user=owner, expiresAt=format_day(-5))
    world.add_row("personal_access_tokens", name="revoked", user=owner, expiresAt=format_day(-5), revoked=True)
    world.add_row("deploy_keys", app, title="later", expiresAt=format_day(45))
    for project in (app, library):
        world.push_commit(project)
    library.fields["isDefaultBranchProtected"] = False
    for approvers, days in (([], -200), ([author], -20), ([author, owner], -20)):
        fields = {"author": author, "approvedBy": approvers, "mergedAt": format_day(days)}
        world.add_row("merge_requests", app, state="merged", **fields)
    world.add_row("merge_requests", app, author=author)
    world.clock.advance_time(300 * DAY)
    return world


def change_access(world):
    """Apply changes to `world`, of which exactly three widen access."""
    time.sleep(1)  # the run log and the change log have whole seconds
    acme, partners = world.find_area("acme"), world.find_area("partners")
    members = {member["user"]["username"]: member for member in acme["groupMembers"]}
    world.update_row(members["signed-in"], level=40)
    world.update_row(members["external-developer"], level=10)
    world.add_row("shares", world.find_area("acme/lib"), group=partners, level=20)
    world.transfer_area(world.find_area("old/app"), world.ensure_group("old/archive"))
    world.update_row(world.find_area("acme/app"), visibility="internal")
    world.update_row(partners, visibility="private")
    world.ensure_project("acme/new", visibility="public")


def run_audit(shell, *arguments, **options):
    result = shell.run_command("audit", "--format", "json", *arguments, **options)
    return {check["name"]: check for check in json.loads(result.stdout)["checks"]}


def list_subjects(check):
    return [(finding["area"], finding["user"]) for finding in check["findings"]]


@pytest.fixture(scope="module")
def audited_shell(tmp_path_factory):
    with FakeGitLab(create_world()) as gitlab, closing(Shell(tmp_path_factory.mktemp("audit"))) as shell:
        shell.set_server(gitlab, ADMIN_TOKEN)
        shell.run_command(*FULL_CRAWL)
        change_access(gitlab.world)
        shell.run_command("sync")
        yield shell


@pytest.fixture(scope="module")
def report(audited_shell):
    return run_audit(audited_shell)


@pytest.mark.parametrize(
    ("name", "expected_subjects"),
    [
        ("dormant_accounts", [("acme", "idle")]),
        ("privileged_external_users", [("partners", "external-maintainer")]),
        ("privileged_bots", [("old", "bot")]),
        ("accounts_without_two_factor", [(None, "author")]),
        ("areas_without_owner", [("old", None), ("old/archive", None), ("old/archive/app", None)]),
        ("expiring_memberships", [("acme/app", None)]),
        ("expiring_tokens", [(None, "owner"), ("old", "bot")]),
        ("unprotected_default_branches", [("acme/lib", None)]),
        ("unapproved_merges", [("acme/app", "author")] * 2),
        ("widened_access", [("acme", "signed-in"), ("acme/lib", "external-maintainer")]),
        ("widened_visibility", [("acme/app", None)]),
    ],
)
def test_check_reports_exactly_its_cases(report, name, expected_subjects):
    assert (list_subjects(report[name]), report[name]["status"]) == (expected_subjects, "findings")


def test_options_move_thresholds_and_since_before_first_crawl_is_partly_checked(audited_shell):
    report = run_audit(audited_shell, "--dormant-days", 120, "--expiry-days", 50, "--since", "90d")
    assert report["dormant_accounts"]["status"] == "no_findings"
    counts = [
        len(report[name]["findings"]) for name in ("expiring_memberships", "expiring_tokens", "unapproved_merges")
    ]
    assert counts == [2, 3, 1]
    assert report["widened_access"]["status"] == "partly_checked" and len(report["widened_access"]["findings"]) == 2


def test_csv_has_row_for_each_finding_and_fail_on_selects_by_severity(audited_shell, report):
    result = audited_shell.run_command("audit", "--format", "csv", "--fail-on", "High", expected_exit_code=1)
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert [row["detail"] for row in rows] == [each["detail"] for c in report.values() for each in c["findings"]]
    assert "widened_visibility" in result.stderr and "expiring_tokens" not in result.stderr


def test_mirror_has_private_user_fields_and_no_secret_or_login_name(audited_shell):
    users = {user["username"]: user for user in read_records(audited_shell.output_directory / "users.jsonl")}
    flags = [users["author"][name] for name in ("isAdmin", "external", "twoFactorEnabled", "identityProviders")]
    assert flags == [False, False, False, ["saml"]]
    assert users["signed-in"]["lastSignInAt"][:10] > users["signed-in"]["lastActivityOn"]
    content = b"".join(path.read_bytes() for path in audited_shell.output_directory.rglob("*") if path.is_file())
    assert b"secret-value" not in content and b"uid=author" not in content


def test_check_without_input_is_not_checked(shell):
    builder = MirrorBuilder(shell.output_directory)
    builder.add_group("acme")
    builder.write_mirror()
    report = run_audit(shell, "--fail-on", "widened_visibility", "--allow-unchecked")
    unchecked = {name for name, check in report.items() if check["status"] == "not_checked"}
    assert unchecked >= {"dormant_accounts", "accounts_without_two_factor", "widened_access", "widened_visibility"}
    result = shell.run_command("audit", "--only", "dormant_accounts", "--fail-on", "any", expected_exit_code=1)
    assert "Run: copima sync --private-user-fields" in result.stdout and "no findings" not in result.stdout


@pytest.mark.slow
def test_check_without_input_is_not_checked_and_its_command_fetches_input(shell):
    with FakeGitLab(create_world()) as gitlab:
        shell.set_server(gitlab, USER_TOKEN)
        shell.environment["COPIMA_OUTPUT"] = output = shell.working_directory / "my mirror"
        shell.run_command("crawl", "--steps", "areas,users,resources", "--without", "merge_requests")
        report = run_audit(shell, "--fail-on", "dormant-accounts", expected_exit_code=1)
        unchecked = {name for name, check in report.items() if check["status"] == "not_checked"}
        assert CHECKS.keys() - unchecked == {"privileged_bots", "areas_without_owner", "expiring_memberships"}
        assert report["dormant_accounts"]["not_checked"] == [
            {
                "reason": "the private user fields: never fetched",
                "command": f"copima sync --private-user-fields --output '{output}'",
                "needs": "an administrator's token",
            }
        ]
        commands = {each["command"] for name in unchecked for each in report[name]["not_checked"]}
        for command in sorted(commands):
            shell.run_command(*shlex.split(command)[1:], GITLAB_TOKEN=ADMIN_TOKEN)
        assert [name for name, check in run_audit(shell).items() if check["not_checked"]] == []


@pytest.mark.slow
def test_crawl_with_since_suffices_only_for_later_since_and_command_keeps_scope(shell):
    only = ("--only", "unapproved_merges")
    with FakeGitLab(create_world()) as gitlab:
        shell.set_server(gitlab, ADMIN_TOKEN)
        since = format_timestamp(time.time() - 100 * DAY)
        shell.run_command("crawl", "--group", "acme", "--only", "merge_requests", "--since", since)
        assert run_audit(shell, *only, "--since", "90d")["unapproved_merges"]["not_checked"] == []
        (missing,) = run_audit(shell, *only)["unapproved_merges"]["not_checked"]
        assert missing["command"] == f"copima crawl --host {gitlab.url} --group acme --only merge_requests"
        shell.run_command(*shlex.split(missing["command"])[1:])
    assert run_audit(shell, *only)["unapproved_merges"]["status"] == "findings"


@pytest.mark.slow
def test_widening_is_checked_only_where_later_run_has_fetched_input(shell):
    def get_statuses():
        return [check["status"] for check in run_audit(shell, "--only", "widened_access,widened_visibility").values()]

    with FakeGitLab(create_world()) as gitlab:
        shell.set_server(gitlab, ADMIN_TOKEN)
        shell.run_command("crawl", "--only", "users,members,shares")
        change_access(gitlab.world)
        shell.run_command("sync", "--group", "partners")
        assert get_statuses() == ["partly_checked", "partly_checked"]
        shell.run_command("areas")
        assert get_statuses() == ["partly_checked", "findings"]
        shell.run_command("sync")
        assert get_statuses() == ["findings", "findings"]


@pytest.mark.slow
def test_denied_input_is_never_reported_as_no_findings(shell, gitlab):
    world = gitlab.world
    world.deny_field(world.ensure_project("acme/app").owner, "groupMembers")
    world.add_row("members", world.ensure_project("acme/app"), user=world.user)
    world.disable_feature(world.ensure_project("acme/app"), "mergeRequests")
    shell.run_command(*FULL_CRAWL, GITLAB_TOKEN=GUEST_TOKEN)
    report = run_audit(shell, "--fail-on", "any", "--allow-unchecked")
    for name in ("accounts_without_two_factor", "expiring_tokens"):
        assert report[name]["status"] == "not_checked" and "denied" in report[name]["not_checked"][0]["reason"]
    assert (report["areas_without_owner"]["status"], report["areas_without_owner"]["findings"]) == (
        "partly_checked",
        [],
    )
    assert report["unapproved_merges"]["status"] == "no_findings"
    commands = {each["command"] for each in report["expiring_tokens"]["not_checked"]}
    assert commands == {f"copima sync --with {','.join(AUDIT_RESOURCES)}"}
    text = shell.run_command("audit", "--only", "areas_without_owner").stdout
    assert "Not checked: members: denied for 1 of 2 areas" in text and "no findings" not in text


@pytest.mark.slow
def test_pseudonymized_mirror_gives_same_findings_without_identities(shell, report):
    with FakeGitLab(create_world()) as gitlab:
        shell.set_server(gitlab, ADMIN_TOKEN)
        shell.run_command(*FULL_CRAWL, "--pseudonymize")
        change_access(gitlab.world)
        shell.run_command("sync", "--pseudonymize")
    pseudonymized = run_audit(shell)
    assert {name: len(check["findings"]) for name, check in pseudonymized.items()} == {
        name: len(check["findings"]) for name, check in report.items()
    }
    assert "external-maintainer" not in json.dumps(pseudonymized)
    users = read_records(shell.output_directory / "users.jsonl")
    assert {user["lastSignInAt"][10:] for user in users if user["lastSignInAt"]} == {"T00:00:00Z"}
    assert "SHA256:" not in (shell.output_directory / "acme/app/deploy_keys.jsonl").read_text()


def test_since_after_last_run_is_not_checked(audited_shell, shell):
    shutil.copytree(audited_shell.output_directory, shell.output_directory)
    since = datetime.now(UTC).isoformat()
    assert run_audit(shell, "--only", "widened_access", "--since", since)["widened_access"]["status"] == "not_checked"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--fail-on", "dormant_acounts"), "Did you mean dormant_accounts?"),
        (("--fail-on", ""), "--fail-on is empty"),
        (("--only", "expiring_tokens", "--fail-on", "high"), "could never fail"),
        (("--since", "01/02/2026"), "ambiguous"),
        (("--since", "2999-01-01"), "in the future"),
    ],
)
def test_audit_rejects_invalid_option(shell, arguments, message):
    assert message in shell.run_command("audit", *arguments, expected_exit_code=2).stderr


@pytest.mark.shared
def test_audit_of_real_format_1_mirror_names_missing_shares(shell):
    with tarfile.open(SHARED_DIRECTORY / "gitlab/mirrors/owner.tar.gz") as archive:
        archive.extractall(shell.working_directory, filter="data")
    report = run_audit(shell, "--output", next(shell.working_directory.rglob("manifest.yaml")).parent)
    assert "shares: never fetched" in [each["reason"] for each in report["privileged_bots"]["not_checked"]]
    assert report["widened_access"]["status"] == "not_checked"


def test_every_check_has_one_sql_file_and_row_in_manual():
    manual = (CHECKOUT_DIRECTORY / "docs/audit.md").read_text()
    assert {path.stem for path in Path(CHECKOUT_DIRECTORY, "copima/audit/checks").glob("*.sql")} == CHECKS.keys()
    assert [check.name for check in CHECKS.values() if f"| `{check.name}` | {check.severity} |" not in manual] == []


@pytest.mark.slow
def test_demo_has_case_of_each_finding(shell):
    shell.run_command("demo")
    report = run_audit(shell, "--output", "demo-output")
    assert {name for name, check in report.items() if check["findings"]} == CHECKS.keys()
