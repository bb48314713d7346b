import json
import re
import signal

import httpx
import pytest
from harness import wait_until

APP = "acme/app"


def test_show_prints_discussions_with_positions_and_escapes_control_characters(shell, builder):
    thread = builder.add_thread(
        APP, "merge_requests", title="Fix\x1b[2J", description="修正", labels=[{"title": "bug"}]
    )
    discussion = {"discussion": {"id": "1"}, "resolvable": True, "resolved": True, "resolvedBy": {"username": "bob"}}
    builder.add_note(thread, "Why?", position={"newPath": "a.py", "newLine": 7}, **discussion)
    builder.add_note(thread, "Hidden", internal=True, createdAt="2026-01-06T10:00:00Z")
    builder.add_note(thread, "Because\n@bob", createdAt="2026-01-07T10:00:00Z", **discussion)
    builder.write_mirror()
    assert shell.run_command("show", "acme/app!1").stdout.splitlines() == [
        *("Fix\\x1b[2J", "acme/app!1 · open", "Author:        @alice", "Created:       2026-01-05 10:00 UTC"),
        *("Labels:        bug", "", "│ 修正", ""),
        *("a.py:7 · resolved by @bob", "@alice · 2026-01-05 10:00 UTC", "│ Why?"),
        *("    @alice · 2026-01-07 10:00 UTC", "    │ Because", "    │ @bob", ""),
        *("@alice · 2026-01-06 10:00 UTC · internal note", "│ Hidden"),
    ]
    assert "is not in the mirror" in shell.run_command("show", "acme/app#1", expected_exit_code=1).stderr


def test_search_prints_references_that_show_accepts(shell, builder):
    builder.add_record(APP, "wikis", slug="a b", title="FAQ", content="A deadlock")
    builder.add_record(APP, "commits", id="ab" * 20, title="Fix deadlock", message="Fix deadlock")
    builder.write_mirror()
    assert "acme/app@abababababab  Fix deadlock" in shell.run_command("search", "deadlock").stdout
    hits = json.loads(shell.run_command("search", "deadlock", "--type", "wiki,commit", "--json").stdout)
    assert [hit["snippet"] in shell.run_command("show", hit["reference"]).stdout for hit in hits] == [True, True]


@pytest.mark.parametrize("arguments", [("show", "a/b#1"), ("search", "word"), ("site",)])
def test_command_creates_nothing_if_there_is_no_mirror(shell, arguments):
    assert "holds no mirror" in shell.run_command(*arguments, expected_exit_code=2).stderr
    assert not [*shell.working_directory.iterdir(), *shell.home_directory.iterdir()]


def test_public_site_has_wiki_after_the_suggested_command(shell, gitlab):
    gitlab.world.add_row("wikis", gitlab.world.ensure_project(APP, visibility="public"), slug="home")
    shell.run_command("crawl", "--only", "issues,wikis")
    command = re.search("`copima (.*)`", shell.run_command("site", "--public").stdout)[1]
    assert not (shell.working_directory / "site" / APP / "-/wikis").exists()
    shell.run_command(*command.split())
    shell.run_command("site", "--public")
    assert (shell.working_directory / "site" / APP / "-/wikis/home/index.html").exists()


@pytest.mark.parametrize("is_public", [False, True])
def test_serve_searches_whole_mirror_and_serves_only_the_site(shell, builder, is_public):
    builder.add_thread(APP, title="Deadlock")
    builder.add_thread(APP, title="Deadlock", confidential=True)
    builder.add_record(APP, "commits", id="ab" * 20, message="Fix deadlock")
    builder.write_mirror()
    process = shell.start_command("site", "--serve", *["--public"] * is_public)
    log = process.log_directory / "out"
    match = wait_until(lambda: log.exists() and re.search(r"(http://127\.0\.0\.1:\d+/)\S*", log.read_text()))
    with httpx.Client(base_url=match[0], trust_env=False, follow_redirects=True) as client:
        results = client.get("-/api/search?q=deadlock").json()["results"]
        expected_references = {"acme/app#1", "acme/app@abababababab"} | (set() if is_public else {"acme/app#2"})
        assert {result["reference"] for result in results} == expected_references
        for path in (results[0]["url"], f"{APP}/-/issues/1", f"{APP}/-/work_items/1/designs"):
            assert "Deadlock" in client.get(path).text
        for path in (".copima-site/files.sqlite", "%2e%2e/output/manifest.yaml", "%00", "-/"):
            assert client.get(path).status_code == 404
        assert client.get("", headers={"Host": "other.example.com"}).status_code == 403
        assert client.get(match[1]).status_code == (200 if is_public else 403)
    process.send_signal(signal.SIGINT)
    process.wait()
