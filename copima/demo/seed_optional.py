"""Seeds each optional resource. It draws no random numbers and updates no row of a default resource."""

from copima.demo import seed_collaboration  # noqa: F401 (registers the types, and the earlier seed steps)
from copima.demo.clock import DAY, format_timestamp, parse_timestamp
from copima.demo.rows import Row
from copima.demo.seed import Seeder, register_seed_step

EMPTY_ZIP = b"PK\x05\x06" + bytes(18)


def seed_thread_events(seeder: Seeder, thread: Row) -> None:
    add_row, user = seeder.world.add_row, seeder.world.user
    seeder.set_time(parse_timestamp(thread["updatedAt"]))
    for label in thread.get_list("labels"):
        add_row("label_events", thread, label=label)
    if thread["milestone"]:
        add_row("milestone_events", thread, milestone=thread["milestone"])
    if thread["state"] != "opened":
        add_row("state_events", thread, state=thread["state"], user=thread["mergeUser"] or user)
    if thread["totalTimeSpent"]:
        add_row("timelogs", thread.area, issue=thread, timeSpent=thread["totalTimeSpent"], summary="Investigation")


def seed_deployments_and_packages(seeder: Seeder, project: Row) -> None:
    add_row = seeder.world.add_row
    production = add_row("environments", project, name="production", tier="production")
    add_row("environments", project, state="stopped")
    for pipeline in project.get_list("pipelines")[-2:]:
        add_row("deployments", project, environment=production, sha=pipeline["sha"])
        pipeline["jobs"][0].fields["artifacts"] = EMPTY_ZIP
    add_row("packages", project, name=project["path"])
    add_row("packages", project, name="network", packageType="TERRAFORM_MODULE")
    add_row("vulnerabilities", project, title="Cross-site scripting")
    add_row("protected_branches", project, name="main")


@register_seed_step
def seed_optional_records(seeder: Seeder) -> None:
    world, add_row = seeder.world, seeder.world.add_row
    for thread in (*world.get_rows("issues"), *world.get_rows("merge_requests")):
        seed_thread_events(seeder, thread)
    seeder.set_time(seeder.end_time - 2 * DAY)
    for area in (*world.get_rows("groups")[::2], *world.get_rows("projects")[::2]):
        add_row("wikis", area, slug="home")
        add_row("wikis", area, slug="guides/releasing")
        add_row("ci_variables", area)
        if area.type == "Group":
            add_row(
                "iterations",
                area,
                startDate=format_timestamp(seeder.end_time - 7 * DAY),
                dueDate=format_timestamp(seeder.end_time + 7 * DAY),
            )
            continue
        seed_deployments_and_packages(seeder, area)
        add_row("events", area)
        add_row("project_audit_events", area)
        for sha in area["git"].resolve_ref(None):
            add_row("commit_comments", area, sha=sha, body="Does this need a test?")
        if len(issues := area.get_list("issues")) > 1:
            add_row("issue_links", issues[0], target=issues[1], linkType="blocks")
    for snippet in world.get_rows("snippets"):
        add_row("snippet_notes", snippet, body=f"It looks like this: {add_row('attachments', snippet.area)['link']}")
    personal_snippet = add_row(
        "personal_snippets", visibilityLevel="private", files={"notes.md": b"# Notes\n", "key.bin": b"\0\1"}
    )
    add_row("snippet_notes", personal_snippet)
    add_row("personal_snippets", author=world.guest, visibilityLevel="public")
    for days in (100, 1):
        seeder.set_time(seeder.end_time - days * DAY)
        add_row("instance_audit_events", details={"with": "standard"})
