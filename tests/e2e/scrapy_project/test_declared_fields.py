"""--pseudonymize applies what a plugin or --fields declares."""

from e2e.scrapy_project.support import list_files_containing
from harness import read_records

from copima.demo import plugin_support  # noqa: F401 (importing it registers its types)

PLUGIN = """
from copima.plugins import GraphQLResource

RESOURCES = [
    GraphQLResource(
        name="states",
        connection="terraformStates",
        node_type="TerraformState",
        fields=("name", "lockedAt", "lockedByUser.name"),
        personal_fields={"name": "username", "lockedByUser.name": "name", "lockedAt": "remove"},
    )
]
"""


def test_pseudonymize_replaces_declared_fields(shell, gitlab):
    world = gitlab.world
    project, user = world.ensure_project("acme/app"), world.add_row("users", username="zq7", name="Xylo Phone")
    world.add_row("terraform_states", project, name="zq7", lockedByUser=user, lockedAt="2025-01-01T00:00:00Z")
    world.add_row("issues", project, projectId=user.number, author=user)
    (shell.working_directory / "mine.py").write_text(PLUGIN)
    flags = ("--plugins", "mine.py", "--with", "states", "--fields", "issues.projectId=id,issues.author.name=name")
    shell.run_command("crawl", "--pseudonymize", "--steps", "areas,resources", *flags)
    ((state,), (issue,)) = (read_records(shell.output_directory / f"acme/app/{n}.jsonl") for n in ("states", "issues"))
    assert (state["name"], state["lockedByUser"]["name"]) == (issue["author"]["username"], issue["author"]["name"])
    assert "lockedAt" not in state and issue["author"]["id"].endswith(f"/{issue['projectId']}")
    assert not list_files_containing(shell.output_directory, "zq7") + list_files_containing(
        shell.output_directory, "Xylo"
    )
