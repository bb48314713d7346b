import re

from harness import CHECKOUT_DIRECTORY

from copima.gitlab.resources import RESOURCES
from copima.gitlab.resources.reference import replace_table


def test_resource_table_in_docs_matches_declarations():
    document = (CHECKOUT_DIRECTORY / "docs/resources.md").read_text("utf-8")
    assert document == replace_table(document), "Run: python -m copima.gitlab.resources.reference docs/resources.md"


def test_resources_list_prints_every_resource(shell):
    assert re.findall(r"^\w+$", shell.run_command("resources", "--list").stdout, re.MULTILINE) == list(RESOURCES)


def test_relative_links_in_docs_resolve_to_existing_files():
    for document in (CHECKOUT_DIRECTORY / "README.md", *(CHECKOUT_DIRECTORY / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", document.read_text("utf-8")):
            assert (document.parent / target).exists(), f"{document.name}: {target}"
