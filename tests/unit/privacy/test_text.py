import pytest

from copima.privacy.pseudonyms import PseudonymGenerator
from copima.privacy.text import TextPseudonymizer

GENERATOR = PseudonymGenerator(b"a key for these tests")
TEXT_PSEUDONYMIZER = TextPseudonymizer(GENERATOR, ["https://git.example.org/root"], {"acme"}, {"zq_owner"})


@pytest.mark.parametrize(
    "text",
    [
        "thanks @zq_a.",
        "(@Zq_a) and **@zq_b**",
        "_@zq_a_ 请看@zq_b的 @a/@zq_c",
        "> * Signed-off-by: Zq Name <zq@laptop>",
        "written by Zq Zq-Name <zq@example.org> and zq\\@example.org on zq@laptop",
        '[me](/root/zq_a) href="/zq_b" https://git.example.org/root/admin/users/zq_c?author=zq_d https://zq.gitlab.io',
        "mailto:zq+tag@example.co.uk",
        "Reviewed-by: Zq Name",
        "Co-authored-by: Zq O'Name <12-zq@users.noreply.example.org>\r",
        "https://git.example.org/root/zq_a/app/-/issues/1",
        "https://git.example.org/root/users/zq_a/activity",
        "https://git.example.org/root/acme/app/-/issues?author_username=zq_a",
        "Merge branch 'main' of git.example.org:zq_a/app",
        "git@git.example.org:zq_a/zq_a.git",
        "mentioned in merge request zq_a/app!12",
        "registry.example.org/zq_owner/app:latest",
        "Merge branch 'zq_a-develop-patch-12345' and 'origin/zq_a-main-patch-12345'",
        "changed title from **Ask @{-zq_a-}** to **Ask @a{+zq+}**",
        'Ask @<span class="idiff left right deletion">zq_a</span>',
        "?not[author_username][]=zq_a&approved_by_usernames%5B%5D=zq_b&author=Al%20Zq",
        "https://zq_a.pages.example.org/tool https://crm.example.org/contacts/zq@example.org",
        "Zq van der Zq <a@example.org>",
        "https://git.example.org/other/uploads/user/avatar/5/zq.png",
        "https://git.example.org/root/api/v4/users/zq_a/projects ![](/uploads/-/system/user/avatar/5/zq.png)",
    ],
)
def test_text_pseudonymizer_replaces_identities(text):
    assert "zq" not in TEXT_PSEUDONYMIZER.pseudonymize_text(text).lower()


@pytest.mark.parametrize(
    "text",
    [
        "@acme/team, @all",
        "thanks @all. See @here.",
        "https://git.example.org/root/acme/app!1",
        "logo@2x.png in src/app.py at 12:30:45",
        "std::vector, 1.2.3",
        "![shot](/uploads/0123/a.png) react@18.2.0 checkout@v4 [docs](/acme/app)",
        "https://git.example.org/root/acme/zq_owner/-/merge_requests/5/diffs#3f2a, docs/my%20file",
        "Changelog: fixed\nRelated-to: #13\nCloses: https://example.org/1",
    ],
)
def test_text_pseudonymizer_keeps_text_without_identities(text):
    assert TEXT_PSEUDONYMIZER.pseudonymize_text(text) == text


@pytest.mark.parametrize("branch", ["zq_a-main-patch-12345", "zq_owner/fix", "x/zq_owner", "zq_owner", "acme/zq_owner"])
@pytest.mark.parametrize("base_url", ["https://git.example.org/root", "/root", "https://other.example.org"])
def test_text_pseudonymizer_replaces_branch_name_consistently_in_url(base_url, branch):
    assert (
        TEXT_PSEUDONYMIZER.pseudonymize_text(f"{base_url}/acme/app/-/tree/{branch}")
        == f"{base_url}/acme/app/-/tree/{TEXT_PSEUDONYMIZER.pseudonymize_text(branch)}"
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("assigned to @zq_", f"assigned to @{GENERATOR.hash_username('zq_')}"),
        ("_thanks @zq_", f"_thanks @{GENERATOR.hash_username('zq')}_"),
        (
            "cc: @zq the parser crashes on empty input",
            f"cc: @{GENERATOR.hash_username('zq')} the parser crashes on empty input",
        ),
        (
            "https://git.example.org/root/api/v4/users/5",
            f"https://git.example.org/root/api/v4/users/{GENERATOR.permute_id(5)}",
        ),
        ("?author_id=5", f"?author_id={GENERATOR.permute_id(5)}"),
        ("http://203.0.113.9/", f"http://{GENERATOR.hash_value('ip', '203.0.113.9')}/"),
    ],
)
def test_text_pseudonymizer_replaces_only_identity_with_its_pseudonym(text, expected):
    assert TEXT_PSEUDONYMIZER.pseudonymize_text(text, replace_ips=False) == expected
