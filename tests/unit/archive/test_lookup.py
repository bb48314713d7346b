import pytest
from mirror_builder import HOST

from copima.archive.lookup import find_record
from copima.exceptions import CopimaError

SHA = "1a2b3c4d" * 5


@pytest.fixture
def root(builder):
    builder.add_project("acme/lib")
    builder.add_thread("acme/app", iid="112", title="Other")
    builder.add_thread("acme/app", iid="12", title="Issue")
    builder.add_thread("acme/lib", iid="12", title="Library issue")
    builder.add_thread("acme/app", "merge_requests", iid="34", title="Merge request")
    builder.add_thread("acme", "epics", iid="5", title="Epic")
    builder.add_record("acme/app", "commits", id="f" * 40, title="Child", parent_ids=[SHA])
    builder.add_record("acme/app", "commits", id=SHA, title="Commit")
    builder.add_record("acme/app", "wikis", slug="a/ü", title="Page")
    builder.add_gap("acme/lib", "merge_requests", "denied")
    return builder.write_mirror()


def test_find_record_accepts_each_form_of_reference(root):
    expected_titles = {
        "acme/app#12": "Issue",
        " ACME/App#12 ": "Issue",
        "app#12": "Issue",
        "!34": "Merge request",
        "&5": "Epic",
        "acme&5": "Epic",
        "1A2B3C4D": "Commit",
        f"acme/app@{SHA}": "Commit",
        f"{HOST}/acme/app/-/issues/12#note_7": "Issue",
        f"{HOST}/acme/app/-/work_items/12": "Issue",
        f"{HOST}/acme/app/merge_requests/34/diffs?view=inline": "Merge request",
        f"{HOST}/groups/acme/-/epics/5": "Epic",
        f"{HOST}/acme/app/-/commit/{SHA}": "Commit",
        f"{HOST}/acme/app/-/wikis/a/%C3%BC": "Page",
    }
    assert {text: find_record(root, text).record["title"] for text in expected_titles} == expected_titles


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("#12", "matches 2 records.*acme/app#12, acme/lib#12"),
        ("acme/app#13", "not among the issues of acme/app that the account could read"),
        ("acme/lib!1", "merge requests of acme/lib were denied"),
        ("acme/none#1", "no group or project acme/none"),
        ("acme#1", "is a group, which has no issues"),
        ("acme/app", "names no issue"),
        ("https://other.example.com/acme/app/-/issues/12", "this is a mirror of https://gitlab.example.com"),
        ("https://[/acme/app/-/issues/12", "this is a mirror of"),
    ],
)
def test_find_record_explains_why_it_finds_nothing(root, text, expected_message):
    with pytest.raises(CopimaError, match=expected_message):
        find_record(root, text)
