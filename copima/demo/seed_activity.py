"""Seeds the activity in projects and groups: commits, issues, merge requests, epics, pipelines and releases."""

from collections import Counter
from collections.abc import Callable

from copima.demo.clock import DAY, HOUR, MINUTE, format_timestamp, parse_timestamp
from copima.demo.record_types import LANGUAGES_BY_SUFFIX
from copima.demo.rows import Fields, Row
from copima.demo.seed import COMPONENT_NAMES, Seeder, register_seed_step

NOTE_BODIES = [
    "Looks good to me.",
    "Could we add a test?",
    "I can reproduce this.",
    "Done, thanks! 🎉",
    "See:\n\n> log",
]
EMOJI_NAMES = ["thumbsup", "thumbsup", "thumbsdown", "tada", "rocket", "eyes"]


def seed_reactions(seeder: Seeder, row: Row, probability: float) -> None:
    if seeder.draw_boolean(probability):
        for user in seeder.rng.sample(seeder.users, seeder.rng.randint(1, 3)):
            seeder.world.add_row("reactions", row, name=seeder.rng.choice(EMOJI_NAMES), user=user)


def seed_notes(seeder: Seeder, thread: Row) -> None:
    seed_reactions(seeder, thread, 0.25)
    previous_note = None
    for _ in range(min(250, int(4.5 * seeder.rng.paretovariate(2) - 4))):
        now = seeder.advance_time(5 * HOUR)
        fields: Fields = {"body": seeder.rng.choice(NOTE_BODIES), "author": seeder.choose_user(thread.area)}
        if seeder.draw_boolean(0.25):
            fields |= {"body": "changed the description", "system": True, "systemNoteIconName": "pencil"}
        elif previous_note and not previous_note["system"] and seeder.draw_boolean(0.4):
            fields |= {
                name: previous_note[name]
                for name in ("discussionNumber", "position", "resolvable", "resolved", "internal")
            }
        elif thread["diffRefs"] and seeder.draw_boolean(0.5):
            position = dict.fromkeys(("filePath", "oldPath", "newPath"), "README.md") | {"positionType": "text"}
            fields["position"] = position | {"newLine": seeder.rng.randint(1, 80), "diffRefs": thread["diffRefs"]}
            fields |= {"resolvable": True, "resolved": seeder.draw_boolean(0.7)}
        else:
            fields["internal"] = seeder.draw_boolean(0.03)
        if fields.get("resolved"):
            fields |= {"resolvedAt": now, "resolvedBy": thread["author"]}
        previous_note = seeder.world.add_row("notes", thread, **fields)
        seed_reactions(seeder, previous_note, 0.08)


def seed_thread(seeder: Seeder, resource: str, area: Row, **fields: object) -> Row:
    labels = area.get_list("labels") + (area["group"].get_list("labels") if area["group"] else [])
    title, author = seeder.generate_title(), seeder.choose_user(area)
    text = f"## Why\n\n{title}, as agreed with @{seeder.choose_user(area)['username']}."
    row = seeder.world.add_row(
        resource, area, title=title, description=text, author=author, labels=seeder.sample_rows(labels, 2), **fields
    )
    if resource != "epics":
        row.fields["assignees"] = list({seeder.choose_user(area): None for _ in range(seeder.rng.randint(0, 2))})
        row.fields["milestone"] = next(iter(seeder.sample_rows(area.get_list("milestones"), 1)), None)
    seed_notes(seeder, row)
    return row


def seed_commit(seeder: Seeder, project: Row, branch: str = "main") -> str:
    suffix = (
        list(LANGUAGES_BY_SUFFIX)[project.number % len(LANGUAGES_BY_SUFFIX)] if seeder.draw_boolean(0.85) else ".sh"
    )
    path = f"{seeder.choose_weighted(src=3, tests=1)}/{seeder.rng.choice(COMPONENT_NAMES)}{suffix}"
    content = b"%d\n" % seeder.rng.getrandbits(20) * min(400, int(4 * seeder.rng.paretovariate(1.2)))
    author = seeder.choose_user(project)
    trailer = (
        f"\n\nSigned-off-by: {author['name']} <{author['username']}@example.com>" if seeder.draw_boolean(0.2) else ""
    )
    return seeder.world.push_commit(
        project, branch, {path: content}, message=seeder.generate_title() + trailer, author=author
    )


def seed_issue(seeder: Seeder, project: Row) -> None:
    row = seed_thread(
        seeder,
        "issues",
        project,
        type=seeder.choose_weighted(ISSUE=17, TASK=2, INCIDENT=1),
        confidential=seeder.draw_boolean(0.06),
    )
    if seeder.draw_boolean(0.3):
        row.fields |= {
            "weight": seeder.rng.choice([1, 2, 3, 5, 8]),
            "dueDate": format_timestamp(seeder.world.clock.get_time() + 30 * DAY),
        }
        row.fields |= {"timeEstimate": 4 * HOUR, "totalTimeSpent": seeder.rng.randint(0, 9) * HOUR}
    if seeder.draw_boolean(0.7):
        seeder.world.update_row(row, state="closed", closedAt=seeder.advance_time(5 * DAY))


def seed_merge_request(seeder: Seeder, project: Row) -> None:
    git, branch = project["git"], f"change-{len(project.get_list('mergeRequests')) + 1}"
    base, pushed_at, head = git.branches["main"], seeder.world.clock.get_time(), seed_commit(seeder, project, branch)
    added_line_count, removed_line_count, reviewer = (
        int(20 * seeder.rng.paretovariate(1.1)),
        seeder.rng.randint(0, 40),
        seeder.choose_user(project),
    )
    row = seed_thread(
        seeder,
        "merge_requests",
        project,
        sourceBranch=branch,
        reviewers=[reviewer],
        commitCount=1,
        diffHeadSha=head,
        diffRefs={"baseSha": base, "startSha": base, "headSha": head},
        diffStatsSummary={
            "additions": added_line_count,
            "deletions": removed_line_count,
            "changes": added_line_count + removed_line_count,
            "fileCount": 1,
        },
    )
    git.internal_refs[f"refs/merge-requests/{row['iid']}/head"] = head
    state = seeder.choose_weighted(merged=15, closed=2, opened=3)
    if state == "opened":
        row.fields["draft"] = seeder.draw_boolean(0.3)
        return
    del git.branches[branch]  # a closed merge request's commit is then reachable only from the internal ref
    now = seeder.advance_time(10 * HOUR)
    if state == "closed":
        seeder.world.update_row(row, state=state, closedAt=now)
        return
    message, changes = f"Merge branch '{branch}' into 'main'", git.commits[head].changes
    sha = seeder.world.push_commit(
        project, "main", changes, message=message, author=reviewer, parents=[base, head], commit_time=pushed_at
    )
    seeder.world.update_row(
        row, state=state, mergedAt=now, mergeUser=reviewer, approvedBy=[reviewer], mergeCommitSha=sha
    )


def seed_pipeline(seeder: Seeder, project: Row, upstream: Row | None = None) -> None:
    status, user = seeder.choose_weighted(SUCCESS=16, FAILED=3, CANCELED=1), seeder.choose_user(project)
    source = "parent_pipeline" if upstream else seeder.choose_weighted(push=6, merge_request_event=3, schedule=1)
    sha = project["git"].branches["main"]
    row = seeder.world.add_row(
        "pipelines", project, status=status, source=source, user=user, sha=sha, upstream=upstream
    )
    job_results = [("build", "SUCCESS"), *([("test", "FAILED")] if row.number % 8 == 2 else []), ("test", status)]
    pipeline_started_at = seeder.advance_time(10)
    for index, (name, result) in enumerate(job_results):
        started_at, finished_at = (
            format_timestamp(seeder.world.clock.get_time()),
            seeder.advance_time((1 + project.number % 5) * MINUTE),
        )
        times = {
            "startedAt": started_at,
            "finishedAt": finished_at,
            "duration": int(parse_timestamp(finished_at) - parse_timestamp(started_at)),
        }
        stage = {"id": f"gid://gitlab/Ci::Stage/{2 * row.number + (name == 'test')}", "name": name}
        retried = 0 < index < len(job_results) - 1
        seeder.world.add_row(
            "jobs", row, name=name, status=result, stage=stage, retried=retried, createdAt=pipeline_started_at, **times
        )
    duration, coverage = (
        int(parse_timestamp(finished_at) - parse_timestamp(pipeline_started_at)),
        round(seeder.rng.uniform(60, 95), 1),
    )
    queued_seconds = parse_timestamp(pipeline_started_at) - parse_timestamp(row["createdAt"])
    seeder.world.update_row(
        row,
        startedAt=pipeline_started_at,
        finishedAt=finished_at,
        duration=duration,
        queuedDuration=queued_seconds,
        coverage=coverage,
    )
    if source == "merge_request_event" and (merge_requests := project.get_list("mergeRequests")):
        row.fields |= {"mergeRequest": merge_requests[-1], "ref": merge_requests[-1]["sourceBranch"]}
        merge_requests[-1].fields["headPipeline"] = row
    if not upstream and row.number % 12 == 3:
        seed_pipeline(seeder, project, row)


def seed_release(seeder: Seeder, project: Row) -> None:
    milestones = seeder.sample_rows(project.get_list("milestones"), 1)
    row = seeder.world.add_row(
        "releases",
        project,
        description=seeder.generate_title(),
        author=seeder.choose_user(project),
        milestones=milestones,
    )
    sha = project["git"].branches["main"]
    row.fields["commit"] = {"id": f"gid://gitlab/Commit/{sha}", "sha": sha}
    seeder.world.create_tag(project, row["tagName"])


@register_seed_step
def seed_project_activity(seeder: Seeder) -> None:
    projects = [
        project for project in seeder.world.get_rows("projects") if project.number % 20 != 6
    ]  # the others stay empty
    weights = [min(60, seeder.rng.paretovariate(1.1)) for _ in projects]
    direct_commit_count = seeder.size.commits - 2 * seeder.size.merge_requests
    counts_by_generator: dict[Callable[..., object], int] = {
        seed_issue: seeder.size.issues,
        seed_merge_request: seeder.size.merge_requests,
    }
    counts_by_generator |= {
        seed_pipeline: seeder.size.pipelines,
        seed_commit: direct_commit_count,
        seed_release: seeder.size.projects,
    }
    project_counts = {
        generator: Counter(seeder.rng.choices(projects, weights, k=total))
        for generator, total in counts_by_generator.items()
    }
    for project in projects:
        creation_time = parse_timestamp(project["createdAt"])
        seeder.set_time(creation_time)
        files = {"README.md": f"# {project['name']}\n".encode(), "docs/logo.png": b"\x89PNG\r\n\x1a\n\x00\xff"}
        files |= {"CONTRIBUTING.md": b"# Contributing\n"} if seeder.draw_boolean(0.4) else {}
        seeder.world.push_commit(project, files=files, message="Initial commit", author=seeder.choose_user(project))
        generators = [generator for generator, counts in project_counts.items() for _ in range(counts[project])]
        seeder.rng.shuffle(generators)
        last_activity_time = (
            (creation_time + seeder.end_time) / 2
            if project["archived"] or seeder.draw_boolean(0.15)
            else seeder.end_time
        )
        for generator, timestamp in zip(
            generators,
            sorted(seeder.rng.triangular(creation_time, last_activity_time, last_activity_time) for _ in generators),
            strict=True,
        ):
            seeder.set_time(timestamp)
            generator(seeder, project)


@register_seed_step
def seed_epics(seeder: Seeder) -> None:
    for group in seeder.world.get_rows("groups")[:: 1 if seeder.size.groups < 5 else 3]:
        seeder.set_time(seeder.end_time - 300 * DAY)
        parent = seed_thread(
            seeder,
            "epics",
            group,
            startDate=seeder.advance_time(DAY),
            dueDate=format_timestamp(seeder.end_time + 60 * DAY),
        )
        seed_thread(seeder, "epics", group, parent=parent)


@register_seed_step
def seed_edge_cases(seeder: Seeder) -> None:
    world = seeder.world
    world.get_rows("merge_requests")[0].fields["author"] = None
    world.get_rows("issues")[0].fields["author"] = world.ensure_ghost_user()
    world.get_rows("issues")[1].fields["author"] = next(user for user in seeder.users if user["state"] == "blocked")
    world.get_rows("issues")[2].fields["confidential"] = True
    seeder.set_time(seeder.end_time)
    project = world.get_rows("projects")[0]
    project["git"].internal_refs["refs/keep-around/0"] = seed_commit(seeder, project, "abandoned")
    del project["git"].branches["abandoned"]
    seed_commit(seeder, project, "experiment")
