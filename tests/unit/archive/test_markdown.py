import re
from html.parser import HTMLParser

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mirror_builder import HOST

from copima.archive.content import MirrorContent
from copima.archive.site.catalog import Catalog
from copima.archive.site.links import AreaContext, Linker
from copima.archive.site.markdown import MAX_ELEMENT_COUNT, render_markdown
from copima.storage.reader import open_mirror

APP = "acme/app"
FRAGMENTS = [
    *("<script>", "</script>", "<img src=", "<a href=", "<svg onload=", "<iframe src=", "<style>", "<video poster="),
    *(
        "<p style=",
        "<form action=",
        "<math>",
        "<!--",
        "-->",
        "![x](",
        "[x](",
        ")",
        ">",
        '"',
        "'",
        "`",
        "\n\n",
        " ",
        "\\",
    ),
    *("//remote.test/x", "https://remote.test/x", "JaVa\tscript:x", "data:text/html,x", "#1", "@alice", "&quot;", "~x"),
]


def create_linker(builder, wiki_slug=None):
    catalog = Catalog(MirrorContent(open_mirror(builder.write_mirror())))
    return Linker(catalog, AreaContext(APP, False, [HOST], "main"), "index.html", wiki_slug)


def list_urls(html):
    return re.findall(r'(?:href|src)="([^"]*)"', html)


def test_markdown_links_references_and_instance_urls_inside_the_site(builder):
    builder.add_thread(APP)
    builder.add_thread(APP, "merge_requests")
    builder.add_thread("acme", "epics")
    builder.add_record("acme", "milestones", iid="3", title="v 1")
    linker = create_linker(builder)
    issue = "./acme/app/-/issues/1/index.html"
    expected_urls = {
        "见#1": [issue],
        "app!1 &1": ["./acme/app/-/merge_requests/1/index.html", "./groups/acme/-/epics/1/index.html"],
        '@Alice %"v 1"': ["./alice/index.html", "./groups/acme/-/milestones/3/index.html"],
        f"{HOST}/acme/app/-/issues/1#note_5": [f"{issue}#note_5"],
        "[x](/acme/app/issues/1)": [issue],
        f"{HOST}/acme/app/-/pipelines/1": [f"{HOST}/acme/app/-/pipelines/1"],
        "[x](docs/a.md)": [f"{HOST}/acme/app/-/blob/main/docs/a.md"],
        "`#1` \\#1 #2 @nobody setup.py\n```\n#1\n```": [],
    }
    assert {text: list_urls(render_markdown(text, linker)) for text in expected_urls} == expected_urls


def test_markdown_resolves_wiki_links_as_gitlab_does(builder):
    for slug in ("home", "guide/first-steps"):
        builder.add_record(APP, "wikis", slug=slug, title=slug)
    html = render_markdown("[a](home) [b](./first-steps) [[guide/first steps]]", create_linker(builder, "guide/x"))
    assert [url.partition("wikis/")[2] for url in list_urls(html)] == [
        "home/index.html",
        *["guide/first-steps/index.html"] * 2,
    ]


def test_markdown_embeds_stored_images_and_links_to_remote_ones(builder):
    image, svg, page = (builder.add_attachment(APP, name, b"<x/>") for name in ("a.png", "b.svg", "c.html"))
    html = render_markdown(f"![]({image}) ![]({svg}) [c]({page}) ![d](//remote.test/d.png)", create_linker(builder))
    assert re.findall(r'<img src="([^"]*)', html) == [f"./{APP}{image}", "data:image/svg+xml;base64,PHgvPg=="]
    assert 'c_html.bin" download="c.html"' in html and 'href="https://remote.test/d.png"' in html


@pytest.mark.parametrize(
    ("text", "expected_html"),
    [
        ("- [x] done", 'type="checkbox"'),
        (">>>\nquote\n>>>", "<blockquote>"),
        ("| a |\n|---|\n| b |", "<td>b</td>"),
        ("<details><summary>More</summary>x</details>", "<summary>More</summary>"),
        (":tada:", "🎉"),
        ("# Title", 'id="user-content-title"'),
        ("<div>" * (MAX_ELEMENT_COUNT + 1), "&lt;div&gt;"),
        ("|a" * 1000 + "\n" + "|-" * 1000 + "\nx" * 1000, "<pre>|a"),
        ("> " * 200 + "x", "<pre>&gt;"),
    ],
    ids=lambda text: text[:12],
)
def test_markdown_renders_gitlab_syntax_up_to_its_limits(builder, text, expected_html):
    assert expected_html in render_markdown(text, create_linker(builder))


class InertHtmlChecker(HTMLParser):
    def handle_starttag(self, tag, attributes):
        assert tag not in ("script", "style", "svg", "math", "iframe", "form", "img", "video")
        for name, value in attributes:
            assert name in ("href", "title", "class", "rel", "id") or value.startswith("--color:#"), (tag, name)
            assert name != "href" or value.startswith(("./", "#", "https://"))


def test_markdown_has_no_script_or_remote_resource_for_any_markup(builder):
    builder.add_thread(APP, title='"><script>')
    builder.add_record(APP, "labels", title="x", color="#fff")
    linker = create_linker(builder)

    @settings(max_examples=400, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.sampled_from(FRAGMENTS), max_size=12))
    def check_fragments(fragments):
        InertHtmlChecker().feed(str(render_markdown("".join(fragments), linker)))

    check_fragments()
