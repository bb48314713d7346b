import pytest

from copima.gitlab.references import REFERENCE_PATTERN, Reference, parse_reference, parse_web_path


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see #12.", [("acme/app", "issues", "12")]),
        ("修复#12和!034", [("acme/app", "issues", "12"), ("acme/app", "merge_requests", "34")]),
        ("lib#1 other/x.y!2", [("acme/lib", "issues", "1"), ("other/x.y", "merge_requests", "2")]),
        ("&5 other&6", [("acme", "epics", "5"), ("other", "epics", "6")]),
        ('%"v 1" ~bug', [("acme/app", "milestones", "v 1", True), ("acme/app", "labels", "bug", True)]),
        ("@a.b, acme/lib@1a2b3c4d", [("a.b",), ("acme/lib", "commits", "1a2b3c4d")]),
        ("alice@example.com #12a abc@deadbeef.org", []),
    ],
)
def test_parse_reference_resolves_text_relative_to_project(text, expected):
    references = [parse_reference(match, "acme/app") for match in REFERENCE_PATTERN.finditer(text)]
    assert references == [Reference(*each) for each in expected]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/acme/app/", Reference("acme/app")),
        ("/acme/app/-/merge_requests/34/diffs", Reference("acme/app", "merge_requests", "34")),
        ("/acme/app/issues/12", Reference("acme/app", "issues", "12")),
        ("/acme/app/-/work_items/12", Reference("acme/app", "issues", "12")),
        ("/groups/acme/-/work_items/5", Reference("acme", "epics", "5")),
        ("/acme/app/-/wikis/a/%C3%BC.b", Reference("acme/app", "wikis", "a/ü.b")),
        ("/acme/app/-/pipelines/1", None),
    ],
)
def test_parse_web_path_returns_record_that_page_shows(path, expected):
    assert parse_web_path(path) == expected
