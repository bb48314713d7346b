"""The second stage, through the interface that a crawl uses."""

import re
from functools import cache

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from copima.privacy.identities import Identity, find_identities
from copima.privacy.pseudonymizer import Pseudonymizer, create_prefilter
from copima.privacy.pseudonyms import PseudonymGenerator
from copima.records import Gap

KEY, HOST = b"a key for these tests", "https://git.example.org"
GENERATOR = PseudonymGenerator(KEY)
CANARY = re.compile("zq|山田", re.IGNORECASE)
USERS = (
    Identity("zqann", "Zqanna Zqlee"),
    Identity("zq.bob", "Zqmüller, Zqbob (Support)"),
    Identity("zqjo42", "Zqjosé B. Zq'Neil"),
    Identity("yamada", "山田太郎"),
    *map(Identity, ("dev", "test", "app", "main", "commit", "may", "blocked")),
)


def create_pseudonymizer(identities):
    pseudonymizer = Pseudonymizer(KEY, HOST)
    pseudonymizer.set_namespaces({"acme": True}, ())
    pseudonymizer.add_identities(identities)
    return pseudonymizer


@cache
def get_pseudonymizer():
    return create_pseudonymizer(USERS)


def pseudonymize_note(body, **fields):
    return get_pseudonymizer().pseudonymize_record("notes", {"body": body, **fields})["body"]


def pseudonymize_branch(name):
    return get_pseudonymizer().pseudonymize_record("branches", {"name": name})["name"]


@pytest.mark.parametrize(
    "name", ["Zqanna Zqlee", "zqanna zqlee", "Zqlee, Zqanna", "zqann", "Zqanna", "Zqanna X. Zqlee"]
)
@pytest.mark.parametrize(
    "notation",
    [
        "NAME <EMAIL>",
        "NAME<EMAIL>",
        '"NAME" <EMAIL>',
        "NAME &lt;EMAIL&gt;",
        "NAME (EMAIL)",
        "NAME [EMAIL]",
        "NAME EMAIL",
        "NAME - EMAIL",
        "NAME: EMAIL",
        "ask NAME at EMAIL.",
        "EMAIL (NAME)",
        "<EMAIL> NAME",
        "[NAME](mailto:EMAIL)",
        '<a href="mailto:EMAIL">NAME</a>',
        "| NAME | EMAIL |",
        '{"name": "NAME", "email": "EMAIL"}',
        "Name: NAME\nEmail: EMAIL",
        "On Monday, NAME <EMAIL> wrote:",
        "Signed-off-by: NAME <EMAIL>",
        "NAME (@zqann)",
        "@zqann (NAME)",
        f"[NAME]({HOST}/zqann)",
    ],
)
def test_name_beside_address_is_replaced_in_each_notation(notation, name):
    assert not CANARY.search(pseudonymize_note(notation.replace("NAME", name).replace("EMAIL", "zq@example.org")))


@pytest.mark.parametrize(
    "text",
    [
        "Thanks, Zqanna Zqlee! ZQANNA ZQLEE's idea, with zq.bob and zqjo42.",
        "@Zqanna Zqlee, Zqbob Zqmüller and Zqjosé Zq'Neil",
        "山田太郎さん、请看zq.bob的",
        "Merge branch 'zqann-fix' into 'main'",
        "Merge branch 'main' of git.example.org:acme/app into zqann-fix",
        "Merge remote-tracking branch 'origin/zqann'",
        "Merge pull request #1 from zqann/fix",
        "Revert \"Merge branch 'fix_zqann'\"",
        "added 1 commit\n\n<ul><li>0e0cbfcd - Merge branch 'zqann' into main</li></ul>",
        "changed target branch from `zqann` to `zqann-2`",
        "git checkout zqann-fix",
        "*Created by: zqann*",
        "/home/zqann/.ssh, C:\\Users\\zqann and https://github.com/zqann",
        "registry.example.org/zqann/app:latest",
        f"{HOST}/acme/app/-/compare/main...zqann-fix {HOST}/acme/app/-/tags/fix%2Fzqann",
        f"{HOST}/acme/app/-/tree/zqbob-zqm%C3%BCller {HOST}/api/v4/projects/zqann%2Fapp",
        "![cv](/uploads/0123/zqanna_zqlee.pdf)",
    ],
)
def test_known_name_in_text_is_replaced(text):
    assert not CANARY.search(pseudonymize_note(text))


@pytest.mark.parametrize(
    "text",
    [
        "The test on the dev server may be blocked by this app.",
        f"{HOST}/acme/app/-/commit/0e0cbfcd, [dev](/acme/dev), acme/app!1 and @acme/dev",
        "Merge branch 'fix' into 'main'\n\nAdd a test\n\nSee merge request acme/app!12",
        "Thanks, Zqanna",
    ],
)
def test_common_word_and_area_path_are_kept(text):
    assert pseudonymize_note(text) == text


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("approved by zqann", f"approved by {GENERATOR.hash_username('zqann')}"),
        ("mentioned in commit 0e0cbfcd", "mentioned in commit 0e0cbfcd"),
        ("changed due date to May 5, 2027", "changed due date to May 5, 2027"),
        ("changed title from **Add a test** to **Add tests**", "changed title from **Add a test** to **Add tests**"),
    ],
)
def test_system_note_loses_names_and_keeps_its_wording(body, expected):
    assert pseudonymize_note(body, system=True) == expected


def test_author_is_replaced_in_own_text():
    assert not CANARY.search(pseudonymize_note("zqann here.\n\nCheers, Zqanna", author={"username": "zqann"}))
    commit = {"author_name": "Zqanna Zqlee", "message": "Zqanna's draft"}
    assert not CANARY.search(get_pseudonymizer().pseudonymize_record("commits", commit)["message"])


def test_name_in_text_has_same_pseudonym_as_user():
    user = get_pseudonymizer().pseudonymize_record("users", {"username": "zqann", "name": "Zqanna Zqlee"})
    assert pseudonymize_note("Ask Zqanna Zqlee about zqann/fix") == f"Ask {user['name']} about {user['username']}/fix"


@pytest.mark.parametrize(
    "ref",
    [
        *("zqann", "zqann/fix", "Zqann/JIRA-1", "fix-for-zqann", "12_zqann_fix", "acme/zqann", "v1.0-zqann", "zqann/*"),
        *("zqanna-zqlee/fix", "ZqannaZqlee", "zqjose.zqneil", "zqbob-zqmuller", "zqann-main-patch-12345", "山田太郎"),
    ],
)
def test_ref_is_replaced_equally_in_every_field(ref):
    expected = pseudonymize_branch(ref)
    assert not CANARY.search(expected) and " " not in expected
    for resource, field in (
        *(("tags", "name"), ("protected_branches", "name"), ("environments", "name"), ("wikis", "slug")),
        *(("merge_requests", "sourceBranch"), ("pipelines", "ref"), ("releases", "tagName"), ("deployments", "ref")),
    ):
        assert get_pseudonymizer().pseudonymize_record(resource, {field: ref})[field] == expected
    assert get_pseudonymizer().pseudonymize_gap(Gap("", "branches", "failed", "", ref)).key == expected


@pytest.mark.parametrize(
    ("resource", "record"),
    [
        ("merge_requests", {"title": "Draft: Zqann fix login", "sourceBranch": "zqann-fix-login"}),
        ("releases", {"name": "zqann", "tagName": "zqann", "tagPath": "/acme/app/-/tags/zqann"}),
        ("environments", {"name": "review/zq.bob", "slug": "review-zq-b-1a2b3c", "external_url": "https://zq-b.test"}),
        ("container_repositories", {"name": "zqann", "path": "acme/app/zqann", "location": "r.test/acme/app/zqann"}),
    ],
)
def test_value_derived_from_ref_is_replaced(resource, record):
    assert not CANARY.search(str(get_pseudonymizer().pseudonymize_record(resource, record)))


def test_enumerations_area_names_and_file_paths_are_kept():
    pseudonymizer = create_pseudonymizer([*USERS, Identity("", "Merge Request Event")])
    for resource, record in (
        ("pipelines", {"source": "merge_request_event", "status": "blocked"}),
        ("groups", {"id": "gid://gitlab/Group/1", "fullPath": "acme/zq.bob", "path": "zq.bob", "name": "zq.bob"}),
        ("tree", {"path": "src/test/zq.bob", "name": "zq.bob"}),
        ("merge_request_files", {"path": "src/test/a", "old_path": "src/dev/a"}),
    ):
        assert pseudonymizer.pseudonymize_record(resource, record) == record


def test_owner_of_embedded_project_is_replaced_although_unknown():
    namespace = {"id": 8, "kind": "user", "name": "Zq Owner", "path": "zq", "full_path": "zq"}
    namespace |= {"web_url": f"{HOST}/zq", "avatar_url": "https://www.gravatar.com/avatar/zq1"}
    project = {"name": "zq", "path": "zq", "name_with_namespace": "Zq Owner / zq", "path_with_namespace": "zq/zq"}
    project |= {"ssh_url_to_repo": "git@ssh.example.org:zq/zq.git", "namespace": namespace}
    pseudonymizer = Pseudonymizer(KEY, HOST)
    pseudonymizer.set_namespaces({"zq": False}, ())
    result = pseudonymizer.pseudonymize_record("environments", {"name": "production", "project": project})
    assert not CANARY.search(str(result))
    assert result["project"]["namespace"]["id"] == GENERATOR.permute_id(8)
    assert result["project"]["name_with_namespace"].startswith(GENERATOR.hash_name("Zq Owner"))
    assert pseudonymizer.replace_known_names("environments", result) == result


def test_no_reply_address_gets_pseudonymized_user_id():
    commit = {"author_email": "7-zqann@users.noreply.git.example.org", "committer_email": "7-zq@example.org"}
    result = get_pseudonymizer().pseudonymize_record("commits", commit)
    assert result["author_email_user_id"] == GENERATOR.permute_id(7)
    assert result["author_email_username"] == GENERATOR.hash_username("zqann")
    assert "committer_email_user_id" not in result


def test_find_identities_skips_names_of_tokens_and_machines():
    records = [
        {"notes": [{"author": {"username": "ann", "name": "Ann"}}], "user": {"username": "bob"}},
        {"username": "project_2_bot_0f", "name": "ci"},
        {"author_name": "Cy Young", "committer_name": "build"},
        {"namespace": {"kind": "user", "path": "di", "full_path": "di", "name": "Di"}},
    ]
    expected = {("ann", "Ann"), ("bob", ""), ("project_2_bot_0f", ""), ("", "Cy Young"), ("di", "Di")}
    assert find_identities(records) == expected


# Few words, so that the aliases overlap and contain each other.
WORDS = ["ann", "lee", "park", "bo"]
OVERLAPPING_USERS = st.builds(
    Identity,
    st.lists(st.sampled_from(WORDS), max_size=3).map("-".join),
    st.lists(st.sampled_from(WORDS), max_size=3).map(" ".join),
)
SPELLINGS = st.sampled_from([*WORDS, *WORDS, "Ann", "LEE", "Park", "fix", "main-patch-12345", "山"])
REF_SEPARATORS = ["-", "-", "-", "/", ".", "_", "", "@"]
TEXT_SEPARATORS = [" ", " ", " ", ", ", " @", " <a@example.org> ", " (a@example.org) ", "\n", f" {HOST}/acme/"]


def create_text_strategy(separators):
    pieces = st.lists(st.tuples(st.sampled_from(separators), SPELLINGS).map("".join), max_size=7)
    return st.tuples(SPELLINGS, pieces.map("".join)).map("".join)


@pytest.mark.slow
@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(OVERLAPPING_USERS, min_size=2, max_size=5),
    create_text_strategy(REF_SEPARATORS),
    create_text_strategy(REF_SEPARATORS + TEXT_SEPARATORS),
    st.sampled_from(WORDS),
    st.booleans(),
)
def test_result_does_not_depend_on_when_users_become_known(identities, ref, text, author, is_system):
    record = {"ref": ref, "body": text, "author": {"username": author}, "system": is_system}
    pseudonymizer = create_pseudonymizer(())
    stored = pseudonymizer.pseudonymize_record("events", record)
    for identity in identities:
        if create_prefilter(pseudonymizer.add_identities([identity]))(orjson.dumps(stored)):
            stored = pseudonymizer.replace_known_names("events", stored)
    assert stored == create_pseudonymizer(reversed(identities)).pseudonymize_record("events", record)
    assert stored == pseudonymizer.replace_known_names("events", stored)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(OVERLAPPING_USERS, max_size=4), create_text_strategy(REF_SEPARATORS))
def test_distinct_refs_keep_distinct_keys(identities, ref):
    pseudonymizer = create_pseudonymizer(identities)

    def get_key(name):
        return pseudonymizer.pseudonymize_record("branches", {"name": name})["name"]

    refs = {ref, ref.lower(), ref.upper(), ref.title(), ref.replace("-", "_"), ref.replace("-", "."), get_key(ref)}
    assert len(set(map(get_key, refs))) == len(refs)
