"""Opens the site and the report in Chromium and Firefox."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest
from browsers import start_chromium, start_firefox
from harness import wait_until
from mirror_builder import CRAWL_SECONDS, CRAWLED_AT, MirrorBuilder, extract_real_mirror

from copima.archive.site.build import build_site
from copima.archive.site.server import SiteServer
from copima.planning.access import FetchOptions
from copima.storage.state import Checkpoint, StreamView

pytestmark = pytest.mark.slow
APP, PHONE_WIDTH, DESKTOP_WIDTH = "acme/app", 390, 1280
SCRIPT = "window.injected=1"
ATTACHMENTS = {
    "page.html": f"<script>{SCRIPT}</script>",
    "image.svg": f'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><script>{SCRIPT}</script></svg>',
}


@contextmanager
def run_server(server):
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("browser")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
        yield directory


@pytest.fixture(scope="module")
def other_origin(directory):
    """The URL of a server that no page may contact, and the list of its requests."""
    request_lines = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            request_lines.append(self.requestline)
            self.send_error(404)

    with run_server(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as url:
        yield url, request_lines


@pytest.fixture(scope="module")
def payload(other_origin):
    return (
        f'</script></title>"><img src="{other_origin[0]}/a" onerror="{SCRIPT}"><script>{SCRIPT}</script>$data{"W" * 80}'
    )


@pytest.fixture(scope="module")
def site(directory, payload, other_origin):
    builder = MirrorBuilder(directory / "mirror")
    builder.add_group("acme", name=payload, description=payload)
    for path in (APP, "acme/denied", "acme/recent", "__proto__/constructor"):
        builder.add_project(path)
    builder.add_gap("acme/denied", "issues", "denied", detail=payload)
    builder.get_stream(APP, "merge_requests").views = ()
    since_options = FetchOptions(children=("notes",), since=CRAWL_SECONDS - 60 * 86_400)
    builder.state.header.checkpoints[2] = Checkpoint(CRAWLED_AT, CRAWL_SECONDS, options=since_options)
    builder.get_stream("acme/recent", "issues").set_view(StreamView(checkpoint_id=2))
    builder.add_thread("acme/recent", createdAt=CRAWLED_AT)
    links = " ".join(f"![]({builder.add_attachment(APP, name, text.encode())})" for name, text in ATTACHMENTS.items())
    user = builder.add_record("", "users", username="mallory", name=payload, bio=payload)
    text = f"{links} ![]({other_origin[0]}/b) @mallory\n\n{payload}\n\n```\n{'wide ' * 99}\n```"
    thread = builder.add_thread(APP, title=payload, description=text, labels=[{"title": payload}], author=user)
    builder.add_note(
        thread, f"无法登录 Résumé {payload}", position={"newPath": payload}, awardEmoji=[{"name": payload}]
    )
    for month in range(1, 8):
        builder.add_thread(APP, createdAt=f"2026-{month:02}-01T00:00:00Z")
    builder.add_record(APP, "pipelines", status="SUCCESS", createdAt=CRAWLED_AT)
    for date in ("1970-01-01", "2004-03-01", *["2026-06-01"] * 2000):
        builder.add_record(APP, "commits", committed_date=date)
    builder.add_record(
        APP, "commits", id="ab" * 20, title="Fix deadlock", message="deadlock", committed_date=CRAWLED_AT
    )
    build_site(builder.write_mirror(), directory / "site", None, print)
    return directory / "site"


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def running_browser(request, tmp_path_factory):
    is_chromium = request.param == "chromium"
    with start_chromium() if is_chromium else start_firefox(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def browser(running_browser, other_origin):
    running_browser.errors.clear()
    running_browser.requested_urls.clear()
    yield running_browser
    assert running_browser.errors == other_origin[1] == []
    assert all(url.startswith(("file:", "data:", "http://127.0.0.1:")) for url in running_browser.requested_urls)


@pytest.fixture
def page(browser, site):
    """The report in Playwright, for the tests that need a keyboard, a mouse or a touch screen."""
    browser.open_url((site / "index.html").as_uri())
    return browser.page


chromium_only = pytest.mark.parametrize("running_browser", ["chromium"], indirect=True)


def read_text(browser, selector):
    return browser.evaluate_script(f"document.querySelector({selector!r}).textContent")


def assert_page_fits_and_is_inert(browser):
    assert browser.evaluate_script("document.documentElement.scrollWidth <= innerWidth && !window.injected")
    labels = "[...document.querySelectorAll('g.xtick')].map(each => each.getBoundingClientRect())"
    for first, second in pairwise(browser.evaluate_script(f"{labels}.map(box => box.toJSON())")):
        assert first["right"] <= second["left"] or first["top"] != second["top"], "axis labels overlap"


def search_site(browser, site_url, query):
    browser.open_url(f"{site_url}/search/index.html?{query}")
    wait_until(lambda: "match" in read_text(browser, "#status"), 20)
    return browser.evaluate_script("[...document.querySelectorAll('#results > li > :first-child')].map(a => a.href)")


def select_area(browser, path):
    browser.evaluate_script(f"location.hash = '#/{path}'")
    wait_until(lambda: read_text(browser, "#selection") == path, 20)


@pytest.mark.parametrize("width", [PHONE_WIDTH, DESKTOP_WIDTH])
def test_pages_show_payload_as_text_and_fit_the_screen(browser, site, payload, width):
    for path in ("", "explore", "acme", "mallory", f"{APP}/-/issues", f"{APP}/-/issues/1"):
        browser.open_url((site / path / "index.html").as_uri(), width)
        assert payload in read_text(browser, "main"), path
        assert_page_fits_and_is_inert(browser)
    browser.evaluate_script("document.images[0].scrollIntoView()")
    wait_until(lambda: browser.evaluate_script("[...document.images].map(each => each.naturalWidth)") == [9], 20)


def test_attachments_are_not_served_as_documents_by_a_static_host(browser, site):
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with run_server(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as url:
        browser.open_url(f"{url}/{APP}/-/issues/1")
        paths = [path.relative_to(site) for path in site.glob(f"{APP}/uploads/*/*")]
        for path in paths:
            request = f"(r => (r.open('GET', '/{path}', false), r.send(), r))(new XMLHttpRequest())"
            assert browser.evaluate_script(f"{request}.getResponseHeader('content-type')") == "application/octet-stream"
    assert len(paths) == len(ATTACHMENTS)


@chromium_only
def test_not_found_page_redirects_other_gitlab_urls_of_a_thread(running_browser, site):
    page = running_browser.page

    class Handler(SimpleHTTPRequestHandler):
        error_message_format = (site / "404.html").read_text()

    with run_server(ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site))) as url:
        for path in ("issues/2", "-/work_items/2", "-/issues/2/designs"):
            page.goto(f"{url}/{APP}/{path}#note_1", wait_until="commit")
            page.wait_for_url(f"{url}/{APP}/-/issues/2/index.html#note_1")


def test_search_page_finds_comments_and_projects_without_a_server(browser, site):
    (url,) = search_site(browser, site.as_uri(), f"q=登录+resume&area={APP}")
    assert "/issues/1/index.html#note_" in url and read_text(browser, "mark") == "登录"
    assert_page_fits_and_is_inert(browser)
    assert search_site(browser, site.as_uri(), "q=denied") == [(site / "acme/denied/index.html").as_uri()]


def test_search_page_finds_commits_with_the_server(browser, site):
    server = SiteServer(site.with_name("mirror"), site, False, 0)
    with run_server(server) as url:
        assert search_site(browser, url + server.prefix.rstrip("/"), "q=deadlock") == [None]
        assert "Fix deadlock" in read_text(browser, "#results")


def test_report_draws_missing_records_as_unknown_instead_of_zero(browser, site):
    browser.open_url(f"{(site / 'index.html').as_uri()}#/{APP}")
    assert browser.evaluate_script("getElement('banner').className") == "notice warning"
    cells = "[...document.querySelectorAll('#tree .selected td')].slice(2).map(cell => cell.textContent)"
    assert browser.evaluate_script(cells) == ["8", "not fetched", "2,003"]
    assert browser.evaluate_script("getElement('merge_requests').hidden")
    assert browser.evaluate_script("sumValues(getElement('commits').data[0].y)") == 2002
    assert "1 not drawn" in read_text(browser, "figure:has(#commits)")
    select_area(browser, "acme/denied")
    assert browser.evaluate_script(cells) == ["denied", "0", "0"]
    select_area(browser, "acme/recent")
    assert browser.evaluate_script(cells)[0] == "≥ 1"
    assert "Open issues last updated before 2026-05-16 are missing" in read_text(browser, "figure:has(#age)")


@chromium_only
def test_report_keeps_focus_in_tree_and_puts_selection_in_url(page):
    page.focus("#tree tr:has(a[href='#/acme']) .toggle")
    for expected_state in ("false", "true"):
        page.keyboard.press("Enter")
        assert page.get_attribute(":focus", "aria-expanded") == expected_state
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    page.wait_for_selector("#tree .selected a[href='#/acme/app']:focus")
    assert page.url.endswith("#/acme/app")
    page.fill("#search", "recent")
    assert page.inner_text("#tree a") == "recent" and page.inner_text("#tree small") == "acme/recent"


@chromium_only
def test_report_zooms_to_whole_months_and_has_reset_button(page):
    page.select_option("#period", "12")
    page.locator("#issues").scroll_into_view_if_needed()
    bars = [each.bounding_box() for each in page.locator("#issues .point").all()]
    page.mouse.move(bars[-3]["x"] + 5, bars[-3]["y"] + 5)
    page.mouse.down()
    page.mouse.move(bars[-1]["x"] + 20, bars[-3]["y"] + 5, steps=5)
    page.mouse.up()
    page.wait_for_selector("#reset-zoom")
    ticks, bars = page.locator("#issues g.xtick").all(), page.locator("#issues .point").all()
    assert [tick.text_content() for tick in ticks] == ["May 2026", "Jun 2026", "Jul 2026"]
    for tick, bar in zip(ticks, bars, strict=True):
        tick_center, bar_center = (box["x"] + box["width"] / 2 for box in (tick.bounding_box(), bar.bounding_box()))
        assert tick_center == pytest.approx(bar_center, abs=3)
    assert "unfinished month" in page.text_content("#commits") and "Issues / month" in page.text_content("#issues")
    page.click("#reset-zoom")
    assert page.locator("#issues .point").count() == 12


@chromium_only
def test_report_scrolls_on_swipe_over_chart_and_follows_dark_theme(browser, site):
    options = {"viewport": {"width": PHONE_WIDTH, "height": 700}, "has_touch": True, "is_mobile": True}
    with browser.page.context.browser.new_context(color_scheme="dark", **options) as context:
        page = context.new_page()
        page.goto((site / "index.html").as_uri())
        page.locator("#issues").scroll_into_view_if_needed()
        start, y = page.evaluate("scrollY"), page.locator("#issues").bounding_box()["y"] + 80
        session = context.new_cdp_session(page)
        for index, event_type in enumerate(["touchStart", *["touchMove"] * 8]):
            points = [{"x": 200, "y": y - 20 * index}]
            session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
        wait_until(lambda: page.evaluate("scrollY") > start + 50, 20)
        assert page.evaluate("getElement('issues').layout.paper_bgcolor") < "#4"


@chromium_only
def test_report_banner_is_green_for_complete_mirror_with_many_projects(browser, directory):
    builder = MirrorBuilder(directory / "many")
    for number in range(300):
        builder.add_project(f"all/app{number}")
    build_site(builder.write_mirror(), directory / "many-site", None, print)
    browser.open_url((directory / "many-site/index.html").as_uri())
    assert browser.page.locator("#banner.success").count() == 1 and browser.page.locator("#tree tr").count() < 200


@pytest.mark.shared
def test_pages_of_real_mirror_fit_the_screen(browser, directory, tmp_path):
    build_site(extract_real_mirror("owner", tmp_path), tmp_path / "site", None, print)
    for path, width in (("", PHONE_WIDTH), ("", 1024), ("open/app/-/merge_requests/7", PHONE_WIDTH)):
        browser.open_url((tmp_path / "site" / path / "index.html").as_uri(), width)
        assert_page_fits_and_is_inert(browser)
        assert browser.evaluate_script(
            "[...document.querySelectorAll('.scroll')].every(e => e.scrollWidth <= e.clientWidth)"
        )
