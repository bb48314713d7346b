import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mirror_builder import ALICE, HOST, MirrorBuilder, extract_real_mirror

from copima.exceptions import UsageError
from copima.privacy.purge.command import find_remaining_copies, purge_mirror
from copima.privacy.purge.log import PURGE_LOG_FILE, Purge
from copima.privacy.purge.phrases import create_phrase
from copima.privacy.purge.rules import PurgeRules, compute_user_digest
from copima.privacy.purge.targets import PurgeRequest, create_plan
from copima.storage.reader import open_mirror
from copima.storage.verify import verify_files

APP, SHA = "acme/app", "1a2b3c4d" * 5
SPELLINGS = [
    ("username", "dev"),
    ("username", "ann-lee"),
    ("name", "Zoë Ng"),
    ("name", "root"),
    ("name", "z@example.org"),
]
PHRASES = {create_phrase(*each) for each in (*SPELLINGS, ("secret", "s3cr3t_t0k3n=="))}
RULES = PurgeRules([Purge(user_ids={compute_user_digest(7)}, phrases=PHRASES)], HOST)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"@Dev, {HOST}/dev and dev/tool#1", f"@[purged], {HOST}/[purged] and [purged]/tool#1"),
        ("ZOË NG, zoë-ng and ann-lee-fix", "[purged], [purged] and [purged]-fix"),
        ("root <z@example.org>, z%40example.org", "[purged] <[purged]>, [purged]"),
        ("7-dev@users.noreply.example.com", "7-[purged]@users.noreply.example.com"),
        ("TOKEN=s3cr3t_t0k3n==", "TOKEN=[purged]=="),
        ("a dev on /dev/null, @dev.ops, @devon, dev@example.org, jo.z@example.org, root, Ann Lee", None),
    ],
)
def test_rules_erase_phrase_only_where_it_names_the_user(text, expected):
    assert RULES.erase_fields("notes", {"id": "1", "body": text})["body"] == (expected or text)


def test_rules_keep_other_people_shared_branches_and_file_paths():
    commit = {"id": SHA, "author_name": "root", "author_email": "dev@example.org"}
    records = {"commits": commit, "branches": {"name": "dev"}, "tree": {"path": "dev/ann-lee.txt"}}
    records["users"] = {"id": "gid://gitlab/User/8", "username": "ann-lee-2", "name": "Zoë Ng"}
    assert {name: RULES.erase_fields(name, record) for name, record in records.items()} == records
    assert RULES.erase_fields("commits", commit | {"author_email": "Z@example.org"})["author_name"] == "[purged]"


def test_rules_remove_references_to_purged_user():
    user = {"id": "gid://gitlab/User/7", "username": "renamed"}
    issue = {"id": "1", "author": user, "assignees": [user, ALICE], "awardEmoji": [{"name": "tada", "user": user}]}
    assert RULES.erase_fields("issues", issue) == {"id": "1", "author": None, "assignees": [ALICE], "awardEmoji": []}
    event = RULES.erase_fields("events", {"id": 7, "author_id": 7, "author_username": "dev", "target_id": 7})
    assert event == {"id": 7, "author_id": None, "author_username": "[purged]", "target_id": 7}


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sets(st.lists(st.sampled_from(["dev", "Dev", "ann", "lee", "x", "/", "-", "@"]), max_size=6).map("".join)))
def test_erasing_is_idempotent_and_keeps_distinct_refs_distinct(refs):
    keys = {RULES.erase_fields("branches", {"name": ref})["name"] for ref in refs}
    assert len(keys) == len(refs)
    assert {RULES.erase_in_key("branches", key) for key in keys} == keys


@pytest.fixture
def mirror(tmp_path):
    builder = MirrorBuilder(tmp_path)
    builder.add_group("acme")
    for path in (APP, "acme/app-2"):
        builder.add_project(path)
        issue = builder.add_thread(path, id=f"gid://gitlab/Issue/{len(path)}")
        builder.add_note(issue, "Text", id=f"gid://gitlab/DiffNote/{len(path)}")
        builder.add_record(path, "events", target_type="DiffNote", target_id=len(path))
    for sha in (SHA, SHA[:-1] + "0"):
        builder.add_record(APP, "commits", id=sha)
    builder.add_record(APP, "branches", name="fix:1", commit={"id": SHA, "message": "Text"})
    return open_mirror(builder.write_mirror())


@pytest.mark.parametrize(
    ("reference", "expected_counts"),
    [
        ("Acme/App#1", {"issues": 1, "notes": 1, "events": 1}),
        (f"<{HOST}/acme/app/-/work_items/1?tab=x>", {"issues": 1, "notes": 1, "events": 1}),
        (f"{HOST}/acme/app/-/issues/1#note_8", {"notes": 1, "events": 1}),
        ("acme/app:issues:1", {"issues": 1, "notes": 1, "events": 1}),
        ("gid://gitlab/DiffNote/8", {"notes": 1, "events": 1}),
        (f"acme/app@{SHA}", {"commits": 1}),
        ("acme/app:branches:fix:1", {"branches": 1}),
        (f"{HOST}/acme/app-2.git", {"projects": 1, "project_features": 1, "issues": 1, "notes": 1, "events": 1}),
    ],
)
def test_plan_has_named_record_with_its_children_and_copies(mirror, reference, expected_counts):
    plan = create_plan(mirror, PurgeRequest([reference]), None)
    assert +plan.deleted_counts == expected_counts
    assert plan.edited_counts == ({"branches": 1} if "commits" in expected_counts else {})


@pytest.mark.parametrize(
    ("purge_request", "expected_message"),
    [
        (PurgeRequest(["acme/app#2"]), "not in the mirror"),
        (PurgeRequest(["#1"]), "no group or project"),
        (PurgeRequest([""]), "names no group"),
        (PurgeRequest([f"{HOST}/"]), "names no group"),
        (PurgeRequest([f"{HOST}/acme/app/-/issues"]), "names no group"),
        (PurgeRequest([f"{HOST}/acme/app/-/issues/1#top"]), "unknown anchor"),
        (PurgeRequest(["https://example.org/acme/app"]), "is not on"),
        (PurgeRequest([f"acme/app@{SHA[:7]}"]), "matches 2 records"),
        (PurgeRequest(["acme/app:tickets:1"]), "not a resource"),
        (PurgeRequest([ALICE["id"]]), "--user"),
        (PurgeRequest(users=["bob"]), "no username or address"),
        (PurgeRequest(users=[""]), "no username or address"),
        (PurgeRequest(users=["None"]), "no username or address"),
        (PurgeRequest(secrets=["a-b-c"]), "fewer than 8"),
    ],
)
def test_plan_refuses_request_that_names_no_single_target(mirror, purge_request, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        create_plan(mirror, purge_request, None)


@pytest.mark.shared
def test_purge_of_real_mirror_removes_user_and_comment(tmp_path, monkeypatch):
    monkeypatch.setattr("os.umask", lambda mask: 0)
    root = extract_real_mirror("owner", tmp_path)
    plan = purge_mirror(
        root, None, tmp_path / "key", PurgeRequest(["open/app#4"], ["outsider"], erases_words=True), lambda plan: None
    )
    assert not verify_files(open_mirror(root))
    assert list(find_remaining_copies(root, None, plan)) == []
    assert [path for path in root.rglob("*") if path.is_file() and b"outsider" in path.read_bytes().lower()] == []
    assert [path.name for path in root.glob("open/app/*.jsonl") if b'"hush"' in path.read_bytes()] == []
    assert (root / PURGE_LOG_FILE).stat().st_size
