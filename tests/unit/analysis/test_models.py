"""Each modelled view on a small case. The expected values are derived from the definitions in the manual."""

from datetime import UTC, datetime, timedelta
from itertools import count

HOUR = 3600
NOTE_NUMBERS = count(1)


def get_id(model, number):
    return f"gid://gitlab/{model}/{number}"


def get_time(hours):
    return (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=hours)).isoformat()


def get_sha(letter):
    return letter * 40


ANN, BOB, CY, BOT = (
    {"id": get_id("User", n), "username": name} for n, name in enumerate(("ann", "bob", "cy", "bot"), 1)
)


def create_thread(model, number, **fields):
    return {"id": get_id(model, number), "iid": str(number), "createdAt": get_time(0), "author": ANN} | fields


def create_note(thread, hours, author, body, *, system=True, **fields):
    identity = {"id": get_id("Note", next(NOTE_NUMBERS)), "_parent": thread["id"], "createdAt": get_time(hours)}
    return identity | {"author": author, "body": body, "system": system} | fields


def test_commit_authors_match_by_address_then_name_and_never_guess(files):
    files.add_records(
        "users",
        ANN | {"name": "Ann Straße", "publicEmail": "ann@example.com"},
        BOB | {"name": "Sam Lee"},
        CY | {"name": "Sam Lee"},
        BOT | {"name": "Bot", "bot": True},
    )
    files.add_records("merge_request_commits", {"sha": "x", "authorEmail": "cy@home.example", "author": CY})
    cases = [
        ("Sam Lee", " Ann@Example.com", ANN["id"], "public_address"),
        ("b", "2-bob@users.noreply.gitlab.example.com", BOB["id"], "no_reply_address"),
        ("x", "2-eve@users.noreply.gitlab.com", "address:2-eve@users.noreply.gitlab.com", "unmatched"),
        ("Sam Lee", "cy@home.example", CY["id"], "gitlab_link"),
        ("ANN STRASSE", "ann@laptop", ANN["id"], "unique_name"),
        ("Sam Lee", "sam@laptop", "address:sam@laptop", "ambiguous"),
        ("Nobody", "", "name:nobody", "unmatched"),
    ]
    commits = [{"id": str(n), "author_name": case[0], "author_email": case[1]} for n, case in enumerate(cases)]
    files.add_records("commits", *commits)
    actual = files.run_query("commit_authors", "contributor_id, match_method", "ORDER BY commit_id")
    assert actual == [case[2:] for case in cases]
    people = {row[0]: row[1:] for row in files.run_query("contributors", "contributor_id, username, addresses, is_bot")}
    assert people.keys() == {BOT["id"], *(case[2] for case in cases)}
    assert people[CY["id"]] == ("cy", ["cy@home.example"], None) and people[BOT["id"]] == ("bot", [], True)


def test_timeline_events_combine_fields_notes_and_event_lists_once(files):
    issue = create_thread("Issue", 1, closedAt=get_time(5))
    merge_request = create_thread("MergeRequest", 1, mergedAt=get_time(4), mergeUser=BOB)
    files.add_records("issues", issue, create_thread("Issue", 2, closedAt=get_time(1), movedTo={"id": issue["id"]}))
    files.add_records("merge_requests", merge_request)
    files.add_records(
        "notes",
        create_note(issue, 1, BOB, "approved this merge request", system=False),
        create_note(merge_request, 1, ANN, "requested review from @bob"),
        create_note(merge_request, 2, ANN, "added 2 commits\n\n<ul></ul>"),
        create_note(merge_request, 3, BOB, "a approuvé", systemNoteMetadata={"action": "approved"}),
    )
    event = {"_parent": issue["id"], "user": {"id": 3, "username": "cy"}}
    files.add_records("label_events", event | {"id": 1, "created_at": get_time(2), "action": "add"})
    files.add_records("state_events", event | {"id": 1, "created_at": get_time(5), "state": "closed"})
    assert files.run_query("timeline_events", "type, actor_id, is_moved", "ORDER BY thread_id, event_number") == [
        *[("opened", ANN["id"], False), ("commented", BOB["id"], False)],
        *[("labelled", CY["id"], False), ("closed", CY["id"], False)],
        *[("opened", ANN["id"], True), ("closed", None, True)],
        *[("opened", ANN["id"], False), ("review_requested", ANN["id"], False), ("pushed", ANN["id"], False)],
        *[("approved", BOB["id"], False), ("merged", BOB["id"], False)],
    ]
    assert any("milestone changes. Crawl with --with" in each and "milestone_events" in each for each in files.warnings)


def test_merge_request_reviews_count_rounds_of_people_other_than_author(files):
    merged = {"state": "merged", "mergedAt": get_time(10)}
    reviewed = create_thread("MergeRequest", 1, approvedBy=[CY], **merged)
    quick = create_thread("MergeRequest", 2, approvedBy=[BOB], mergeCommitSha=get_sha("a"), **merged)
    unreviewed = create_thread("MergeRequest", 3, approvedBy=[ANN, BOT], **merged)
    files.add_records("users", ANN, BOB, CY, BOT | {"bot": True})
    files.add_records("merge_requests", reviewed, quick, unreviewed)
    files.add_records("commits", {"id": get_sha("a"), "stats": {"additions": 7, "deletions": 1, "total": 8}})
    changed_files = ({"path": name, "additions": 2, "deletions": 1, "_parent": reviewed["id"]} for name in "ab")
    files.add_records("merge_request_files", *changed_files)
    files.add_records(
        "notes",
        *(
            create_note(reviewed, hours, author, "Hm", system=False)
            for hours, author in ((1, BOT), (2, ANN), (3, BOB), (4, BOB))
        ),
        *(create_note(reviewed, hours, ANN, "added 1 commit") for hours in (5, 6)),
        create_note(reviewed, 7, CY, "approved this merge request"),
        create_note(quick, 10.001, BOB, "approved this merge request"),
        create_note(unreviewed, 11, BOB, "Too late", system=False),
    )
    columns = (
        "seconds_to_first_review, review_round_count, reviewer_ids, review_comment_count, additions, seconds_to_merge"
    )
    assert files.run_query("merge_request_reviews", columns, "ORDER BY merge_request_id") == [
        (3 * HOUR, 2, [BOB["id"], CY["id"]], 2, 4, 10 * HOUR),
        (10 * HOUR, 1, [BOB["id"]], 0, 7, 10 * HOUR),
        (None, 0, [], 0, None, 10 * HOUR),
    ]


def test_cross_references_resolve_fields_system_notes_and_closing_patterns(files):
    issues = [create_thread("Issue", number) for number in (1, 2, 3)]
    other_issue = create_thread("Issue", 9, iid="1")
    description = "Fixes #1, lib#1 and #77. See #2."
    request = create_thread("MergeRequest", 1, targetBranch="main", description=description, diffHeadSha=get_sha("a"))
    backport = create_thread("MergeRequest", 2, targetBranch="stable", description="Closes #3")
    files.add_records("issues", *issues)
    files.add_records("issues", other_issue, area=files.lib)
    files.add_records("merge_requests", request, backport)
    files.add_records(
        "commits", {"id": get_sha("b"), "message": "Closes https://gitlab.example.com/acme/app/-/issues/2"}
    )
    files.add_records(
        "pipelines", {"id": get_id("Ci::Pipeline", 1), "sha": get_sha("a"), "ref": "refs/merge-requests/1/head"}
    )
    files.add_records(
        "notes",
        create_note(issues[1], 1, ANN, "mentioned in merge request !1"),
        create_note(issues[1], 1, ANN, "mentioned in merge request !2", system=False),
        create_note(issues[1], 2, ANN, "marked this issue as a duplicate of #1"),
        create_note(issues[2], 3, ANN, "moved to acme/lib#1"),
    )
    files.add_records("notes", create_note(other_issue, 3, ANN, "moved from acme/app#3"), area=files.lib)
    rows = files.run_query("cross_references", "source_id, type, target_id, target_area")
    assert sorted(" ".join(each.removeprefix("gid://gitlab/") for each in row) for row in rows) == [
        "Ci::Pipeline/1 ran_for MergeRequest/1 Project/1",
        f"Ci::Pipeline/1 ran_for {get_sha('a')} Project/1",
        "Issue/2 duplicates Issue/1 Project/1",
        "Issue/3 moved_to Issue/9 Project/2",
        "MergeRequest/1 closes Issue/1 Project/1",
        "MergeRequest/1 closes Issue/9 Project/2",
        f"MergeRequest/1 contains {get_sha('a')} Project/1",
        "MergeRequest/1 mentions Issue/2 Project/1",
        f"{get_sha('b')} closes Issue/2 Project/1",
    ]


def test_deployment_metrics_measure_lead_time_failures_and_restoration(files):
    # The history is a, b, c, d, e. Commit n was written at hour n.
    commits = [
        {"id": get_sha(letter), "parent_ids": [get_sha("abcde"[n - 1])] * bool(n), "authored_date": get_time(n)}
        for n, letter in enumerate("abcde")
    ]
    files.add_records("commits", *commits)
    files.add_records(
        "merge_requests", create_thread("MergeRequest", 1, mergedAt=get_time(8), mergeCommitSha=get_sha("c"))
    )
    files.add_records("environments", {"id": 1, "name": "eu", "tier": "production"}, {"id": 2, "tier": "staging"})
    files.add_records(
        "issues", create_thread("Issue", 1, type="INCIDENT", createdAt=get_time(21), closedAt=get_time(23))
    )
    deployments = [(5, "a", "success"), (10, "c", "failed"), (11, "c", "success"), (20, "d", "success")]
    deployments += [(30, "e", "success"), (34, "d", "success"), (40, "e", "canceled")]
    files.add_records(
        "deployments",
        *(
            {
                "id": hours,
                "updated_at": get_time(hours),
                "sha": get_sha(letter),
                "status": status,
                "environment": {"id": 1},
            }
            for hours, letter, status in deployments
        ),
        {"id": 99, "updated_at": get_time(9), "sha": get_sha("c"), "status": "success", "environment": {"id": 2}},
    )
    columns = "commit_count, lead_time_seconds, commit_lead_time_seconds, is_failure, seconds_to_restore"
    assert files.run_query("deployment_metrics", columns, "ORDER BY finished_at") == [
        (None, None, None, False, None),
        (None, None, None, True, 1 * HOUR),
        (2, 3 * HOUR, 9.5 * HOUR, False, None),
        (1, None, 17 * HOUR, True, 2 * HOUR),
        (1, None, 26 * HOUR, True, 4 * HOUR),
        (0, None, None, False, None),
    ]


def test_commits_view_keeps_utc_offset(files):
    dates = ("2026-01-01T10:00:00.000+05:30", "2026-01-01T10:00:00-08:00", "2026-01-01T10:00:00Z", None)
    files.add_records("commits", *({"id": str(n), "authored_date": date} for n, date in enumerate(dates)))
    assert files.run_query("commits", "authored_offset_minutes", "ORDER BY id") == [(330,), (-480,), (0,), (None,)]
