import re
import stat
from urllib.parse import unquote

import pytest
from mirror_builder import add_access_levels, extract_real_mirror

from copima.archive.report import page
from copima.archive.site import files
from copima.archive.site.build import build_site
from copima.exceptions import UsageError

APP = "acme/app"


@pytest.fixture(autouse=True)
def omit_chart_library(monkeypatch):
    monkeypatch.setattr(page, "read_chart_library", lambda: "")


@pytest.fixture
def site(tmp_path):
    return tmp_path / "site"


def update_site(builder, directory, is_public=None):
    return build_site(builder.write_mirror(), directory, is_public, print)


def read_files(directory, includes_state=False):
    paths = (path for path in directory.rglob("*") if includes_state or files.STATE_DIRECTORY not in path.parts)
    return {path.relative_to(directory).as_posix(): path.is_file() and path.read_bytes() for path in paths}


def read_page(directory, path):
    return (directory / path / "index.html").read_text()


def list_broken_links(directory):
    return [
        (path, url)
        for path in directory.rglob("index.html")
        for url in re.findall(r'<[a-z][^<>]* (?:href|src|action)="(\.[^"#?]*)', path.read_text())
        if not (path.parent / unquote(url)).is_file()
    ]


def add_private_records(builder):
    """Add private records to `builder`. Each contains the word "secret", which no public record does."""
    builder.add_project("acme/secret", visibility="private")
    builder.add_project("acme/closed", {"issues": "private"})
    builder.add_thread("acme/secret")
    builder.add_thread("acme/closed", title="secret feature")
    milestone = builder.add_record("acme", "milestones", iid="1", title="v1")
    public_thread = builder.add_thread(APP, description="See #2", milestone=milestone)
    link = builder.add_attachment(APP, "secret.txt", b"secret")
    builder.add_thread(APP, title="secret", description=f"[a]({link})", confidential=True, milestone=milestone)
    builder.add_note(public_thread, "secret note", internal=True)
    builder.add_note(public_thread, "mentioned in issue acme/secret#1", system=True)
    builder.add_gap("acme/secret", "commits", "denied")
    builder.get_records("", "users")[0]["name"] = "secret name"


def test_site_has_pages_at_gitlab_paths_and_no_broken_link(builder, site):
    milestone = builder.add_record(APP, "milestones", iid="1", title="v1")
    thread = builder.add_thread(APP, "merge_requests", labels=[{"title": "bug"}], milestone=milestone)
    thread["awardEmoji"] = [{"name": "tada", "user": {"username": "alice"}}]
    resolution = {"resolvable": True, "resolved": True, "resolvedBy": {"username": "alice"}}
    builder.add_note(thread, "**Fix**", position={"newPath": "a.py", "newLine": 7}, **resolution)
    builder.add_thread("acme", "epics")
    builder.add_record(APP, "releases", tagName="v1.0", name="First")
    for slug in ("home", "Home", "a/index.html", "../../../../../x", "ü ?#", "x" * 300):
        builder.add_record(APP, "wikis", slug=slug, title=slug, content="@alice")
    update_site(builder, site)
    html = read_page(site, f"{APP}/-/merge_requests/1")
    for expected_html in (">bug<", "🎉", ">resolved<", "a.py:7", "<strong>Fix</strong>", "milestones/1/index.html"):
        assert expected_html in html
    assert "Thread 1" in read_page(site, f"{APP}/-/milestones/1") + read_page(site, "groups/acme/-/epics/1")
    assert "First" in read_page(site, f"{APP}/-/releases/v1.0")
    assert len(list((site / APP / "-/wikis").rglob("index.html"))) == 7
    assert list_broken_links(site) == [] and not (site.parent / "x").exists()


def test_site_marks_private_records_and_is_readable_only_by_its_owner(builder, site):
    add_private_records(builder)
    update_site(builder, site)
    assert "Not public." in read_page(site, "acme/secret/-/issues/1")
    assert "only the project's members" in read_page(site, "acme/closed/-/issues/1")
    assert "Confidential." in read_page(site, f"{APP}/-/issues/2")
    assert ">internal note<" in read_page(site, f"{APP}/-/issues/1")
    assert "were denied" not in read_page(site, APP)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (site, *site.rglob("*.html"))} == {0}


def test_public_site_has_no_private_text_also_if_built_over_private_site(builder, site, tmp_path):
    add_private_records(builder)
    update_site(builder, site)
    result = update_site(builder, site, is_public=True)
    content = read_files(site, includes_state=True)
    assert [path for path, text in content.items() if "secret" in path or b"secret" in (text or b"")] == []
    assert "See #2" in read_page(site, f"{APP}/-/issues/1") and result.omitted_records.total() == 5
    update_site(builder, tmp_path / "fresh", is_public=True)
    assert read_files(site) == read_files(tmp_path / "fresh") and list_broken_links(site) == []
    assert site.stat().st_mode == (tmp_path / "fresh").stat().st_mode == (site / "acme").stat().st_mode
    with pytest.raises(UsageError, match="is a public site"):
        update_site(builder, site)


@pytest.mark.parametrize("is_public", [pytest.param(False, marks=pytest.mark.slow), True])
def test_updated_site_equals_fresh_site_after_each_change(builder, site, tmp_path, is_public):
    library = builder.add_project("acme/lib")
    milestone = builder.add_record("acme", "milestones", iid="1", title="v1")
    label = builder.add_record("acme", "labels", title="bug", color="#111111")
    thread = builder.add_thread(APP, description="lib#1 lib#2 @bob", labels=[{"title": "bug"}])
    builder.add_note(thread, "mentioned in issue lib#1", system=True)
    target = builder.add_thread("acme/lib", milestone=milestone)
    changes = [
        lambda: None,
        lambda: target.update(title="Renamed"),
        lambda: builder.add_thread("acme/lib"),
        lambda: label.update(color="#222222") or builder.add_record("", "users", username="bob"),
        lambda: target.update(confidential=True),
        lambda: library.update(visibility="private"),
        lambda: builder.get_records("acme/lib", "issues").clear(),
        lambda: (site / APP / "index.html").unlink(),
    ]
    for index, apply_change in enumerate(changes):
        apply_change()
        update_site(builder, site, is_public)
        update_site(builder, tmp_path / str(index), is_public)
        assert read_files(site) == read_files(tmp_path / str(index)), index


def test_site_update_writes_only_the_files_that_change(builder, site):
    thread, _ = builder.add_thread(APP), builder.add_thread(APP)
    update_site(builder, site)
    assert update_site(builder, site).written_count == 0
    builder.add_note(thread, "New")
    assert update_site(builder, site).written_count == 4  # the thread, two search files and the report


def test_site_update_removes_private_text_after_interrupted_build(builder, site, monkeypatch):
    add_private_records(builder)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "MAX_PENDING_FILES", 1)
        patch.setattr("copima.archive.site.build.render_report", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        update_site(builder, site)
    update_site(builder, site, is_public=True)
    assert b"secret" not in b"".join(filter(None, read_files(site, includes_state=True).values()))


def test_site_never_changes_files_that_it_did_not_write(builder, site, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/notes.txt").write_text("user data")
    for directory in (tmp_path / "other", tmp_path / "other/notes.txt", builder.root / "site"):
        with pytest.raises(UsageError, match="--to"):
            update_site(builder, directory)
    thread = builder.add_thread(APP)
    update_site(builder, site)
    for path in ("CNAME", f"{APP}/-/issues/1/index.html"):
        (site / path).write_text("user data")
    thread["title"] = "Renamed"
    for is_public in (False, True):
        with pytest.raises(UsageError, match="modified by someone else"):
            update_site(builder, site, is_public)
    assert (site / "CNAME").read_text() == read_page(site, f"{APP}/-/issues/1") == "user data"


def test_site_omits_attachment_that_differs_from_its_record(builder, site):
    builder.add_thread(APP, description=f"[a]({builder.add_attachment(APP, 'a.txt', b'a')})")
    next(builder.root.rglob("a.txt")).write_text("b")
    assert "missing or damaged" in update_site(builder, site).warnings[-1] and not list(site.rglob("a.txt"))


@pytest.mark.shared
def test_site_of_real_mirror_has_no_broken_link_and_no_public_page_that_visitor_lacks(builder, tmp_path):
    owner, visitor = (extract_real_mirror(name, tmp_path) for name in ("owner", "visitor"))
    build_site(owner, tmp_path / "site", False, print)
    assert list_broken_links(tmp_path / "site") == []
    add_access_levels(owner, visitor)
    build_site(owner, tmp_path / "site", True, print)
    build_site(visitor, tmp_path / "expected", False, print)
    content = read_files(tmp_path / "site", includes_state=False)
    assert "open/app/-/issues/3/index.html" in content and content.keys() <= read_files(tmp_path / "expected").keys()
    assert not re.search(b"acme/secret|Confidential issue|Internal remark", b"".join(filter(None, content.values())))
