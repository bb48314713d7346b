"""Tests against GitHub's and GitLab's published schemas, and in the real portal.

COPIMA_PORTAL_MATERIAL names a directory with third-party files: `innersource-portal`, a checkout of
SAP/project-portal-for-innersource, and `github`, with GitHub's schema.graphql, api.github.com.json and ghes-3.17.json.
"""

import json
import os
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import graphql
import pytest
from harness import SHARED_DIRECTORY

from copima.portal.github_api import GitHubApi

MATERIAL_DIRECTORY = Path(os.environ.get("COPIMA_PORTAL_MATERIAL", ""))
needs_material = pytest.mark.skipif(not MATERIAL_DIRECTORY.name, reason="COPIMA_PORTAL_MATERIAL is not set")


def load_schema(path):
    return graphql.build_schema(path.read_text("utf-8"), assume_valid=True)


@pytest.mark.shared
@pytest.mark.parametrize(("edition", "versions"), [("old", ["15.3-ce", "16.3-ee"]), ("ee", ["17.5-ee", "18.8-ee"])])
def test_queries_are_valid_against_gitlab_schemas(portal, gitlab, project, edition, versions):
    gitlab.settings.edition = edition
    project("a/app")
    portal()
    queries = [call.query for call in gitlab.request_log if "projects(" in call.query and not call.errors]
    assert len(queries) == 2
    for version in versions:
        schema = load_schema(SHARED_DIRECTORY / f"gitlab/schemas/{version}.graphql")
        errors = [error.message for query in queries for error in graphql.validate(schema, graphql.parse(query))]
        assert [
            error for error in errors if version != "17.5-ee" or not re.search("'(archived|markedForDeletion)'", error)
        ] == []


@needs_material
def test_requests_are_valid_against_github_schemas(portal, github):
    for index in range(12):
        github.add_repository(f"o/r{index}", pending_response_count=1)
    portal("--org", "o")
    api = GitHubApi.from_url(github.url)
    queries = {call.query for call in github.request_log if call.is_graphql} | {
        api.health_checks[api.graphql_url].body["query"]
    }
    schema = load_schema(MATERIAL_DIRECTORY / "github/schema.graphql")
    assert [graphql.validate(schema, graphql.parse(query)) for query in queries] == [[], [], []]
    for name in ("api.github.com", "ghes-3.17"):
        spec = json.loads((MATERIAL_DIRECTORY / f"github/{name}.json").read_bytes())
        assert "get" in spec["paths"][api.health_checks[api.rest_url].path]
        for call in (call for call in github.request_log if not call.is_graphql):
            route = re.sub("/repos/[^/]+/[^/]+", "/repos/{owner}/{repo}", call.path.removeprefix("/api/v3"))
            parameters = [
                spec["components"]["parameters"][parameter["$ref"].rpartition("/")[2]]
                if "$ref" in parameter
                else parameter
                for parameter in spec["paths"][route][call.method.lower()]["parameters"]
            ]
            assert call.params.keys() <= {parameter["name"] for parameter in parameters if parameter["in"] == "query"}
        fields = spec["components"]["schemas"]["repo-search-result-item"]["properties"]
        assert github.repositories["o/r0"].item.keys() <= fields.keys()


@pytest.fixture
def site_url(shell):
    shutil.copytree(MATERIAL_DIRECTORY / "innersource-portal", shell.working_directory, dirs_exist_ok=True)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=shell.working_directory)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def page(site_url):
    from playwright.sync_api import sync_playwright

    # No name resolves, so the logos' hosts get no request.
    flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield browser.new_page(viewport={"width": 1400, "height": 1000})
        browser.close()


@needs_material
@pytest.mark.slow
def test_real_portal_renders_sorts_and_searches_malicious_entries(
    portal, malicious_repository_count, site_url, page, tmp_path
):
    def get_visible_names():
        return page.locator("#cards .repoLink a").all_inner_texts()

    entries, errors = portal(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(site_url)
    page.wait_for_selector(".card")
    assert get_visible_names() == list(entries)
    first = page.locator(".card").first
    assert first.locator(".card-action a").get_attribute("href").endswith("/lab/valid/-/blob/main/CONTRIBUTING.md")
    page.wait_for_load_state("networkidle")
    page.screenshot(path=tmp_path / "portal.png")
    logo = first.locator(".card-media img").evaluate("image => image.naturalWidth && image.src")
    assert "/data/repos-logos/" in logo
    assert all(link.startswith("https://") for link in page.eval_on_selector_all("#cards a", "a => a.map(x => x.href)"))

    page.eval_on_selector_all(".tooltipped", "all => all.forEach(x => M.Tooltip.getInstance(x).open())")
    for name, entry in entries.items():
        page.locator(".card", has=page.get_by_text(name, exact=True)).dispatch_event("click")
        assert page.text_content("#modal-details .repoLink") == name
        assert f"Activity Score: {entry['_InnerSourceMetadata']['score']}" in page.text_content("#modal-details")
    assert page.evaluate("window.ran") is None
    page.goto("about:blank")  # the dialogs leave an overlay that takes the focus
    page.goto(site_url)
    page.wait_for_selector(".card")
    with page.expect_download() as download:
        page.evaluate("repos_to_csv()")
    rows = download.value.path().read_text("utf-8").split("\n")
    assert len(rows) == malicious_repository_count + 1 and not any(re.search(r'(^|[;,])"*[=+@]', row) for row in rows)

    for order in ("name", "watchers_count", "open_issues_count", "forks_count", "stargazers_count", "score"):
        page.select_option("#sort", order, force=True)
        assert len(get_visible_names()) == malicious_repository_count
    assert get_visible_names()[0] == "lab/valid"
    page.select_option("#sort", "full_name", force=True)
    assert get_visible_names() == sorted(entries)
    page.fill("#search", "haskell")
    page.dispatch_event("#search", "keyup")
    assert sorted(get_visible_names()) == ["hub/valid", "lab/valid"]
    page.select_option("#filter", "Go", force=True)
    assert get_visible_names() == ["hub/valid"]
    assert page.evaluate("[window.ran, ({}).x]") == [None, None]

    page.goto(logo)
    assert page.evaluate("window.ran") is None
    page.goto(f"{site_url}#display=list&details={entries['lab/valid']['id']}")
    assert page.locator("#modal-details h4").text_content() == "Valid"
    assert page.locator("#rows tr").count() == malicious_repository_count
    assert errors == []
