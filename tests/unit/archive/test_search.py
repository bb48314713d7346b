import sqlite3

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from copima.archive import search, tokens
from copima.archive.search import SearchQuery, open_index
from copima.exceptions import UsageError
from copima.storage.cache import delete_cache, get_cache_directory

APP = "acme/app"


def find_documents(root, text, is_public=False, **filters):
    with open_index(root, is_public) as index:
        return index.find_documents(SearchQuery(text, **filters))


def find_references(root, text, **options):
    return [hit.reference.format_text() for hit in find_documents(root, text, **options).hits]


@pytest.mark.parametrize(
    ("text", "query", "expected_match"),
    [
        ("无法登录系统", "登录", "登录"),
        ("无法登录系统", "统", "统"),
        ("ログインできないCIの問題", "ci", "CI"),
        ("データベース接続", "ﾃﾞｰﾀﾍﾞｰｽ", "データベース"),
        ("로그인이 안됩니다", "로그인", "로그인"),
        ("Le re\u0301sume\u0301", "RESUME", "résumé"),
        ("Die Strasse in Lodz", "straße łódź", "Strasse"),
        ("run foo-bar now", "foo-bar", "foo-bar"),
        ("time out here", '"time out"', "time out"),
        ("the timeouts", "time*", "timeouts"),
        ("this OR NOT that", "NOT (that", "NOT"),
        ("登出记录", "登录", None),
        ("out of time", '"time out"', None),
        ("the timeouts", "time", None),
    ],
)
def test_search_matches_words_and_marks_them_in_snippet(builder, text, query, expected_match):
    builder.add_thread(APP, description=text)
    hits = find_documents(builder.write_mirror(), query).hits
    assert [hit.snippet[1] for hit in hits] == ([expected_match] if expected_match else [])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text("登录系ログイ한글", min_size=1), min_size=3, max_size=3), st.text())
def test_match_expression_finds_any_cjk_substring_and_is_valid_for_any_query(parts, query):
    database = sqlite3.connect(":memory:")
    database.execute(f'CREATE VIRTUAL TABLE terms USING fts5 (body, tokenize = "{tokens.TOKENIZER}")')
    database.execute("INSERT INTO terms VALUES (?)", [tokens.tokenize_text("".join(parts))])
    sql = "SELECT count(*) FROM terms(?)"
    assert database.execute(sql, [tokens.build_match_expression(tokens.parse_terms(parts[1]))]).fetchone() == (1,)
    if terms := tokens.parse_terms(query):
        database.execute(sql, [tokens.build_match_expression(terms)])
        assert "".join(tokens.create_snippet("text", terms)) == "text"
    database.close()


def test_search_ranks_title_first_and_applies_each_filter(builder):
    builder.add_project("acme/app2")
    thread = builder.add_thread(APP, description="A long text that mentions a deadlock once", state="closed")
    builder.add_thread("acme/app2", "merge_requests", title="Deadlock", state="merged")
    builder.add_note(thread, "Another deadlock", author={"username": "Bob"})
    builder.add_note(thread, "mentioned deadlock", system=True)
    builder.add_record(APP, "wikis", slug="faq", title="FAQ", content="On a deadlock, restart")
    builder.add_record(APP, "commits", id="a" * 40, message="Fix deadlock", author_name="Zoë", author_email="z@x.test")
    root = builder.write_mirror()

    def find_types(**filters):
        return [hit.type for hit in find_documents(root, "deadlock", **filters).hits]

    assert find_types()[0] == "merge_request" and len(find_types()) == len(find_types(areas=["ACME/"])) == 5
    assert sorted(find_types(areas=[f"https://gitlab.example.com/{APP}"])) == ["commit", "issue", "note", "wiki"]
    assert find_types(types=["MRs", "wiki"]) == ["merge_request", "wiki"]
    assert sorted(find_types(states=["closed"])) == ["issue", "note"]
    assert find_types(authors=["@bob"]) == ["note"]
    assert find_types(authors=["zoe"]) == find_types(authors=["z@x.test"]) == ["commit"]


@pytest.mark.parametrize(
    ("text", "filters", "expected_message"),
    [("?!", {}, "must have a word"), ("a", {"types": ["bug"]}, "--type"), ("a", {"areas": ["acme/ap"]}, "--area")],
)
def test_search_rejects_invalid_query(builder, text, filters, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        find_documents(builder.write_mirror(), text, **filters)


def test_search_follows_sync_and_manual_edit(builder):
    thread = builder.add_thread(APP, title="First")
    root = builder.write_mirror()
    assert find_references(root, "first") == ["acme/app#1"]
    thread["title"] = "Second"
    builder.write_mirror()
    assert (find_references(root, "first"), find_references(root, "second")) == ([], ["acme/app#1"])
    (root / APP / "issues.jsonl").write_text("")
    assert find_references(root, "second") == []


def test_public_index_omits_thread_once_it_is_confidential(builder):
    thread = builder.add_thread(APP, title="Exploit")
    assert find_references(builder.write_mirror(), "exploit", is_public=True) == ["acme/app#1"]
    thread["confidential"] = True
    assert find_references(builder.write_mirror(), "exploit", is_public=True) == []
    assert find_documents(builder.root, "exploit").hits[0].restriction == "confidential"


def test_index_is_rebuilt_if_damaged_and_is_deleted_with_the_cache(builder, tmp_path):
    builder.add_thread(APP, title="Secret")
    find_references(root := builder.write_mirror(), "secret")
    (get_cache_directory(root) / "archive-search.sqlite").write_text("not a database" * 100)
    assert find_references(root, "secret") == ["acme/app#1"]
    delete_cache(root)
    assert [path.name for path in tmp_path.rglob("*.*") if path.is_file() and b"Secret" in path.read_bytes()] == [
        "issues.jsonl"
    ]


def test_search_ranks_title_matches_if_there_are_too_many_matches(builder, monkeypatch):
    monkeypatch.setattr(search, "MAX_RANKED_MATCHES", 3)
    thread = builder.add_thread(APP, title="Common")
    for _ in range(5):
        builder.add_note(thread, "a common word")
    assert find_documents(builder.write_mirror(), "common").hits[0].type == "issue"


def test_search_warns_only_of_gaps_in_the_searched_types(builder):
    builder.add_gap(APP, "commits", "denied")
    assert find_documents(builder.write_mirror(), "a").warnings == ["commits: denied"]
    assert find_documents(builder.root, "a", types=["issue"]).warnings == []
