"""Seeds the modelled views' inputs: reviews, references between records, commit identities and deployments.

It draws no random numbers, so it does not change the output of the other steps.
"""

from copima.demo import optional_types, seed_activity  # noqa: F401 (registers the types, and the earlier seed steps)
from copima.demo.clock import DAY, HOUR, MINUTE, parse_timestamp
from copima.demo.rows import Row
from copima.demo.seed import Seeder, register_seed_step


def add_system_note(seeder: Seeder, thread: Row, author: Row | None, action: str, body: str) -> None:
    metadata = {"id": f"gid://gitlab/SystemNoteMetadata/{len(seeder.world.tables['notes']) + 1}", "action": action}
    seeder.world.add_row("notes", thread, author=author, body=body, system=True, systemNoteMetadata=metadata)


def seed_review(seeder: Seeder, merge_request: Row, bot: Row) -> None:
    """Add a review; every third merge request has two rounds. As in GitLab, the approval note follows the merge."""
    author, reviewer = merge_request["author"] or seeder.world.user, merge_request["mergeUser"]
    created_at, merged_at = (parse_timestamp(merge_request[name]) for name in ("createdAt", "mergedAt"))
    seeder.set_time(created_at)
    add_system_note(seeder, merge_request, author, "reviewer", f"requested review from @{reviewer['username']}")
    seeder.world.add_row("notes", merge_request, author=bot, body="The coverage has not changed.")
    if merge_request.number % 3 == 0:
        seeder.set_time(created_at + (merged_at - created_at) / 3)
        add_system_note(seeder, merge_request, reviewer, "requested_changes", "requested changes")
        seeder.set_time(created_at + (merged_at - created_at) / 2)
        add_system_note(seeder, merge_request, author, "commit", "added 1 commit\n\n<ul><li>Add a test</li></ul>")
    seeder.set_time(merged_at + 1)
    add_system_note(seeder, merge_request, reviewer, "approved", "approved this merge request")


def seed_closing_references(seeder: Seeder, project: Row, merge_requests: list[Row]) -> None:
    """Link each closed issue to the first unused merge request that was created while the issue was open."""
    free_merge_requests = list(merge_requests)
    for issue in (each for each in project.get_list("issues") if each["closedAt"] and not each["confidential"]):
        candidates = (
            each for each in free_merge_requests if issue["createdAt"] <= each["createdAt"] <= issue["closedAt"]
        )
        if merge_request := next(candidates, None):
            free_merge_requests.remove(merge_request)
            merge_request.fields["description"] += f"\n\nCloses #{issue['iid']}"
            seeder.set_time(parse_timestamp(merge_request["createdAt"]))
            body = f"mentioned in merge request !{merge_request['iid']}"
            add_system_note(seeder, issue, merge_request["mergeUser"], "cross_reference", body)
            seeder.world.add_row("closing_merge_requests", issue, mergeRequest=merge_request)


def seed_related_issues(seeder: Seeder, project: Row, other_project: Row) -> None:
    """Add an issue that was moved to `other_project`, and an issue with a task and a duplicate."""
    add_row, user, now = seeder.world.add_row, seeder.world.user, seeder.set_time(seeder.end_time - 20 * DAY)
    copy = add_row("issues", other_project, title="Document the retries")
    original = add_row("issues", project, title=copy["title"], state="closed", closedAt=now, moved=True, movedTo=copy)
    add_system_note(seeder, original, user, "moved", f"moved to {other_project['fullPath']}#{copy['iid']}")
    add_system_note(seeder, copy, user, "moved", f"moved from {project['fullPath']}#{original['iid']}")
    issue = add_row("issues", project, title="Speed up the export")
    task = add_row("issues", project, title="Profile the export", type="TASK", parent=issue)
    add_system_note(seeder, issue, user, "relate_to_child", f"added #{task['iid']} as child task")
    duplicate = add_row("issues", project, title="The export is slow", state="closed", closedAt=now)
    add_system_note(seeder, duplicate, user, "duplicate", f"marked this issue as a duplicate of #{issue['iid']}")


def seed_deployments(seeder: Seeder, project: Row, merge_requests: list[Row]) -> None:
    """Deploy every second merge. Some deployments fail, and an incident follows some."""
    add_row = seeder.world.add_row
    environment = add_row("environments", project, name="live", tier="production")
    for number, merge_request in enumerate(sorted(merge_requests, key=lambda each: each["mergedAt"])[::2], 1):
        deployed_at = parse_timestamp(merge_request["mergedAt"]) + number % 5 * HOUR + 10 * MINUTE
        for attempt, status in enumerate(("failed", "success") if number % 6 == 2 else ("success",)):
            seeder.set_time(deployed_at + attempt * 20 * MINUTE)
            add_row("deployments", project, environment=environment, sha=merge_request["mergeCommitSha"], status=status)
        if number % 7 == 3:
            seeder.set_time(deployed_at + 30 * MINUTE)
            incident = add_row("issues", project, title="Requests time out", type="INCIDENT", severity="HIGH")
            seeder.world.update_row(incident, state="closed", closedAt=seeder.set_time(deployed_at + 3 * HOUR))


def seed_commit_identities(seeder: Seeder, project: Row) -> None:
    """Add commits by one user under a no-reply, a private and an unknown address, and one by a non-member.

    GitLab returns the owner of a private address only among a merge request's commits, so they are in a merge request.
    """
    git, user, now = project["git"], seeder.users[2], seeder.set_time(seeder.end_time)
    base = git.branches["main"]
    no_reply_address = f"{user.number}-{user['username']}@users.noreply.gitlab.example.com"
    authors = [f"{user['username']} <{no_reply_address}>", f"{user['name']} <{user['privateEmail']}>"]
    for author in (*authors, f"{user['name']} <dev@laptop.example>", "Outside contributor <outside@example.org>"):
        changes = {"docs/authors.md": author.partition(" <")[0].encode() + b"\n"}
        parents = git.resolve_ref("main")
        git.branches["main"] = git.create_commit(parents, "Update the docs\n", author, int(seeder.end_time), changes)
    head = git.branches["main"]
    fields = {"diffHeadSha": head, "diffRefs": {"baseSha": base, "startSha": base, "headSha": head}, "commitCount": 4}
    seeder.world.add_row(
        "merge_requests", project, title="Update the docs", author=user, state="merged", mergedAt=now, **fields
    )


@register_seed_step
def seed_collaboration(seeder: Seeder) -> None:
    projects = sorted(seeder.world.get_rows("projects"), key=lambda each: -len(each.get_list("mergeRequests")))
    if not (selected_projects := projects[: seeder.size.collaborative_projects]):
        return
    seeder.set_time(seeder.start_time)
    bot = seeder.world.add_row("users", username="coverage-bot", type="SERVICE_ACCOUNT", bot=True)
    for project in selected_projects:
        merge_requests = [each for each in project.get_list("mergeRequests") if each["state"] == "merged"]
        for merge_request in merge_requests:
            seed_review(seeder, merge_request, bot)
        seed_closing_references(seeder, project, merge_requests)
        seed_deployments(seeder, project, merge_requests)
        for job in (job for pipeline in project.get_list("pipelines") for job in pipeline.get_list("jobs")):
            job.fields["failureMessage"] = "The script exited with code 1" if job["status"] == "FAILED" else None
    seed_related_issues(seeder, projects[0], projects[1])
    seed_commit_identities(seeder, projects[0])
