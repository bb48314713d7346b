import pytest

from copima.gitlab import links
from copima.gitlab.areas import AreaInfo

SECRET = "0123456789abcdef" * 2
UPLOAD = f"/uploads/{SECRET}"
HOST, EXTERNAL_URL = "http://127.0.0.1:8080", "https://example.org/gitlab"
PROJECT = AreaInfo("gid://gitlab/Project/7", "acme/app", web_url=f"{EXTERNAL_URL}/acme/app")
BASE_URLS = links.list_base_urls(HOST, PROJECT)


def resolve_uploads(markdown):
    uploads = (links.resolve_upload(upload, PROJECT, BASE_URLS) for upload in links.iterate_uploads(markdown))
    return [(upload.get("owner"), upload["name"]) for upload in uploads if upload]


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        (f"![a]({UPLOAD}/a.png){{width=50%}}", (None, "a.png")),
        (f'[a](<{UPLOAD}/a b.png> "title")', (None, "a b.png")),
        (f"[a]({UPLOAD}/a_(1).png#page=2)", (None, "a_(1).png")),
        (f"[a][ref]\r\n\r\n[ref]: {UPLOAD}/gr%C3%BC%C3%9Fe.txt?inline=false", (None, "grüße.txt")),
        (f'<img width="9" src="{UPLOAD}/a&amp;b.png">', (None, "a&b.png")),
        (f"See {EXTERNAL_URL}/acme/app{UPLOAD}/a.png.", (None, "a.png")),
        (f"(at {EXTERNAL_URL}/ACME/App{UPLOAD}/a.png), or", (None, "a.png")),
        (f"Is it **{EXTERNAL_URL}/-/project/7{UPLOAD}/a.png**?", (None, "a.png")),
        (f"[a]({EXTERNAL_URL}/acme/sub/lib{UPLOAD}/a.png)", ("projects/acme%2Fsub%2Flib", "a.png")),
        (f"[a](/gitlab/-/project/8{UPLOAD}/a.png)", ("projects/8", "a.png")),
        (f"<{EXTERNAL_URL}/groups/acme/-{UPLOAD}/a.png>", ("groups/acme", "a.png")),
        (f"<{EXTERNAL_URL}/-/group/7{UPLOAD}/a.png>", ("groups/7", "a.png")),
    ],
)
def test_upload_link_resolves_to_its_owner_and_name(markdown, expected):
    assert resolve_uploads(markdown) == [expected]


@pytest.mark.parametrize(
    "markdown",
    [
        f"`[a]({UPLOAD}/a.png)`",
        f"```\n[a]({UPLOAD}/a.png)\n```",
        f"<!-- [a]({UPLOAD}/a.png) -->",
        f"{UPLOAD}/a.png",
        f"[a](https://example.net/gitlab/acme/app{UPLOAD}/a.png)",
        f"[a](https://example.org/acme/app{UPLOAD}/a.png)",
        f"[a]({EXTERNAL_URL}/acme/../app{UPLOAD}/a.png)",
        f"[a]({UPLOAD}/..%2F..%2Fvariables)",
    ],
)
def test_text_that_links_to_no_upload_of_instance_resolves_to_nothing(markdown):
    assert resolve_uploads(markdown) == []


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (f"/acme/app{UPLOAD}/a.zip", f"/api/v4/projects/7{UPLOAD}/a.zip"),
        ("/acme/app/-/jobs/5/artifacts/raw/dist/a.zip", "/api/v4/projects/acme%2Fapp/jobs/5/artifacts/dist/a.zip"),
        ("/api/v4/projects/7/packages/generic/a/1/a.zip", "/api/v4/projects/7/packages/generic/a/1/a.zip"),
        ("/api/v4/projects/7/variables", None),
        ("/api/v4/projects/7/packages/generic/%2e%2e/%2e%2e/variables", None),
        ("/api/v4/projects/7/repository/archive.zip", None),
    ],
)
def test_release_link_resolves_only_to_endpoint_for_files(path, expected):
    assert links.find_file_endpoint(EXTERNAL_URL + path, PROJECT, BASE_URLS) == expected
