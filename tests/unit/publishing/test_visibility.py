import pytest
from mirror_builder import CRAWL_SECONDS, CRAWLED_AT, MirrorBuilder, add_access_levels, extract_real_mirror

from copima.planning.access import AccessContext
from copima.publishing.visibility import OmissionReason, PublicView
from copima.records import GapCode
from copima.storage.lines import get_record_key
from copima.storage.reader import open_mirror
from copima.storage.state import Checkpoint, StreamView
from copima.streams import StreamKey

APP = "acme/app"


@pytest.fixture
def builder(tmp_path):
    builder = MirrorBuilder(tmp_path)
    builder.add_group("acme")
    builder.add_project(APP)
    return builder


def classify_records(builder, path, resource):
    view = PublicView(open_mirror(builder.write_mirror()))
    return list(view.classify_records(StreamKey(builder.area_ids[path], resource)))


def list_reasons(builder, path, resource):
    return [decision.reason for decision in classify_records(builder, path, resource)]


@pytest.mark.parametrize(
    ("project_fields", "expected_reason"),
    [
        ({}, None),
        ({"visibility": "internal"}, OmissionReason.AREA),
        ({"visibility": None}, OmissionReason.AREA),
        ({"access_levels": {"issues": "private"}}, OmissionReason.FEATURE),
        ({"issuesAccessLevel": {"stringValue": "PRIVATE"}}, OmissionReason.FEATURE),
        ({"issuesEnabled": False}, OmissionReason.FEATURE),
        ({"access_levels": {"issues": None}}, OmissionReason.UNKNOWN_FEATURE),
        ({"access_levels": {"issues": None}, "issuesAccessLevel": {"stringValue": "ENABLED"}}, None),
    ],
)
def test_view_keeps_issue_only_if_project_and_feature_are_public(builder, project_fields, expected_reason):
    builder.add_project("acme/other", **project_fields)
    builder.add_thread("acme/other")
    assert list_reasons(builder, "acme/other", "issues") == [expected_reason]


def test_view_omits_wiki_if_access_level_is_older_than_its_pages(builder):
    builder.add_record(APP, "wikis", slug="home")
    assert list_reasons(builder, APP, "wikis") == [None]
    builder.state.header.checkpoints[2] = Checkpoint(CRAWLED_AT, CRAWL_SECONDS + 60)
    builder.get_stream(APP, "wikis").set_view(StreamView(checkpoint_id=2))
    assert list_reasons(builder, APP, "wikis") == [OmissionReason.UNKNOWN_FEATURE]


def test_view_omits_confidential_and_internal_records_and_those_without_the_flag(builder):
    public, *others = (builder.add_thread(APP, confidential=flag) for flag in (False, True, None))
    for flag in (False, True, None):
        builder.add_note(public, "Text", internal=flag)
    for thread in others:
        builder.add_note(thread, "Text")
    confidential, parent = OmissionReason.CONFIDENTIAL, OmissionReason.PARENT
    assert list_reasons(builder, APP, "issues") == [None, confidential, confidential]
    assert list_reasons(builder, APP, "notes") == [None, confidential, confidential, parent, parent]


def test_view_keeps_system_note_only_if_its_action_is_known_and_its_references_are_public(builder):
    builder.add_project("acme/secret", visibility="private")
    builder.add_thread("acme/secret")
    thread, _ = builder.add_thread(APP), builder.add_thread(APP, confidential=True)
    expected = {
        "mentioned in issue #1": True,
        "assigned to @alice": True,
        "mentioned in commit 0123456789abcdef": True,
        "mentioned in issue #2": False,
        "mentioned in issue #3": False,
        "mentioned in issue secret#1": False,
        "marked this issue as related to acme/secret#1": False,
        "mentioned in commit acme/secret@0123456789abcdef": False,
        "moved to https://gitlab.example.com/acme/secret/-/issues/1": False,
        "added 1 contact": False,
    }
    for body in expected:
        builder.add_note(thread, body, system=True)
    assert {record["body"]: not reason for record, reason in classify_records(builder, APP, "notes")} == expected


def test_view_drops_private_fields_and_references_to_omitted_records(builder):
    secret = builder.add_project("acme/secret", visibility="private")
    builder.add_project("acme/fork", statistics={"commitCount": 1}, forkedFrom={"id": secret["id"]}, addedByHook=1)
    fork = classify_records(builder, "", "projects")[-1].record
    assert fork["forkedFrom"] is None and not fork.keys() & {"statistics", "addedByHook"}
    builder.add_thread(APP, epic={"id": builder.add_thread("acme", "epics", confidential=True)["id"]})
    assert classify_records(builder, APP, "issues")[0].record["epic"] is None


def test_view_omits_group_members_if_they_can_include_those_of_invited_groups(builder):
    builder.add_record("acme", "members", user={"id": "gid://gitlab/User/1"})
    assert list_reasons(builder, "acme", "members") == [None]
    builder.state.header.contexts[0] = AccessContext("1", includes_inherited=True)
    assert list_reasons(builder, "acme", "members") == [OmissionReason.RESOURCE]


def test_view_keeps_only_attachments_and_users_that_public_records_name(builder):
    bob = builder.add_record("", "users", id="gid://gitlab/User/2", username="bob", state="active")
    builder.add_thread(APP, description=f"[a]({builder.add_attachment(APP, 'a.txt', b'a')})")
    builder.add_thread(APP, description=f"[b]({builder.add_attachment(APP, 'b.txt', b'b')})", confidential=True)
    builder.add_thread(APP, author={"id": bob["id"], "username": "bob"}, confidential=True)
    for path, resource in ((APP, "attachments"), ("", "users")):
        assert list_reasons(builder, path, resource) == [None, OmissionReason.UNREFERENCED]


def test_view_omits_thread_if_author_is_banned_or_unknown_in_administrator_mirror(builder):
    builder.add_thread(APP, author=builder.add_record("", "users", username="spammer", state="banned"))
    builder.add_thread(APP, author={"id": "gid://gitlab/User/9", "username": "unknown"})
    assert list_reasons(builder, APP, "issues") == [OmissionReason.AUTHOR, None]
    builder.state.header.contexts[0] = AccessContext("1", is_admin=True)
    assert list_reasons(builder, APP, "issues") == [OmissionReason.AUTHOR] * 2


@pytest.mark.parametrize(
    "make_stale",
    [
        lambda builder: builder.add_gap(APP, "issues", "denied"),
        lambda builder: builder.add_gap("", "groups", "denied", "acme", code=GapCode.AREA_NOT_FOUND),
        lambda builder: builder.get_stream(APP, "issues").set_view(StreamView(checkpoint_id=1, unverified_count=1)),
    ],
)
def test_view_omits_stored_issue_if_last_crawl_could_not_see_it(builder, make_stale):
    builder.add_thread(APP)
    make_stale(builder)
    assert list_reasons(builder, APP, "issues") == [OmissionReason.STALE]


@pytest.mark.shared
@pytest.mark.parametrize("has_access_levels", [False, True])
def test_view_of_real_owner_mirror_has_nothing_that_visitor_lacks(tmp_path, has_access_levels):
    roots = [extract_real_mirror(name, tmp_path) for name in ("owner", "visitor")]
    if has_access_levels:
        add_access_levels(*roots)
    owner, visitor = map(open_mirror, roots)
    view, public_resources = PublicView(owner), set()
    for area, resource, _ in owner.state.iterate_streams():
        stream = StreamKey(area.id, resource)
        for record in view.iterate_records(stream):
            visitor_records = {get_record_key(resource, record): record for record in visitor.iterate_records(stream)}
            expected = visitor_records[get_record_key(resource, record)]
            assert all(each in expected["awardEmoji"] for each in record.pop("awardEmoji", None) or ())
            record.pop("queuedDuration", None)  # it grows with the clock while a job is pending
            assert {name: value for name, value in record.items() if value and value != expected.get(name)} == {}
            public_resources.add(resource)
    assert "projects" in public_resources
    assert ({"issues", "notes", "wikis", "commits", "attachments"} <= public_resources) == has_access_levels
