import json

import pytest
from fakes.github import GITHUB_TOKEN, FakeGitHub


@pytest.fixture
def github(shell):
    with FakeGitHub() as server:
        shell.environment |= {"COPIMA_GITHUB": server.url, "GITHUB_TOKEN": GITHUB_TOKEN}
        yield server


class PortalCommand:
    """A callable that runs `copima portal`, and returns the entries by full name, in the file's order."""

    def __init__(self, shell):
        self.shell, self.path, self.error_output = shell, shell.working_directory / "repos.json", ""

    def __call__(self, *arguments, **options):
        self.error_output = self.shell.run_command("portal", *arguments, **options).stderr
        return {entry["full_name"]: entry for entry in json.loads(self.path.read_bytes())}

    def run_and_expect_failure(self, *arguments, expected_exit_code=1, **options):
        """Run the command, assert that it leaves an existing file unchanged, and return its error output."""
        old_content = b'[{"id": 1, "_InnerSourceMetadata": {}}]'
        self.path.write_bytes(old_content)
        self.error_output = self.shell.run_command(
            "portal", *arguments, expected_exit_code=expected_exit_code, **options
        ).stderr
        assert self.path.read_bytes() == old_content
        assert [path.name for path in self.shell.working_directory.iterdir()] == ["repos.json"]
        return self.error_output


@pytest.fixture
def portal(shell):
    return PortalCommand(shell)


@pytest.fixture
def project(gitlab):
    """A function that creates a GitLab project with the topic and one commit."""

    def create_project(path, files=None, **fields):
        row = gitlab.world.ensure_project(path, **{"topics": ["inner-source"]} | fields)
        if files != {}:
            gitlab.world.push_commit(row, files=files)
        return row

    return create_project


XSS_PAYLOAD = "<img src=x onerror=window.ran=1>"
MALICIOUS_FILES = [
    {"language": XSS_PAYLOAD, "title": XSS_PAYLOAD, "motivation": f"</div><script>window.ran=1</script>{XSS_PAYLOAD}"},
    {"docs": "javascript:window.ran=1", "logo": "javascript:window.ran=1"},
    {"docs": " JaVa\tScript:window.ran=1", "logo": 'https://x.example/" onerror="window.ran=1'},
    {"title": 7, "motivation": ["x"], "logo": 3, "skills": "Rust", "contributions": {"a": 1}, "language": ["C"]},
    {"score": 10**6, "Score": 10**6, "participation": {}, "topics": "x", "guidelines": "../../x", "id": "');ran=1;('"},
    {"constructor.prototype.x": 1, "__proto__": {"x": 1}, "constructor": {"prototype": 1}, "valueOf": 1},
    {"team": "text", "list": [{"toString": 1}], "skills": [XSS_PAYLOAD, None]},
    {"team": {"a": {"b": 1}}, "other": {"valueOf": 1}},
    {"title": "=1+1", "motivation": 'a;=1+1\n@SUM(1);"=2', "skills": ["a", "=1+1"], "docs": "https://x.example/;=1"},
    b'{"title": NaN}',
    b"[" * 30_000,
    b'{"title": "\\ud800"}',
    b"\xff\xfe{\x00}\x00",
    b"",
]


@pytest.fixture
def malicious_repository_count(project, github):
    """Create a valid repository and one per malicious file on both platforms, and return their number."""
    valid_files = {"CONTRIBUTING.md": b"Welcome", "app.py": b"", "art/logo.svg": SVG}
    valid_files["innersource.json"] = b'{"title": "Valid", "logo": "art/logo.svg", "skills": ["Haskell"]}'
    project("lab/valid", valid_files, starCount=900)
    github.add_repository("hub/valid", valid_files, language="Go", stargazers_count=600)
    for index, content in enumerate(MALICIOUS_FILES):
        files = {"innersource.json": content if isinstance(content, bytes) else json.dumps(content).encode()}
        project(
            f"lab/malicious{index}",
            files,
            description=XSS_PAYLOAD,
            topics=["inner-source", XSS_PAYLOAD],
            name=XSS_PAYLOAD,
        )
        github.add_repository(f"hub/malicious{index}", files, description="=1+1", default_branch="=1+1#'")
    return 2 + 2 * len(MALICIOUS_FILES)


SVG = (
    b'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 9 9"><script>window.ran=1</script>'
    b'<circle cx="4.5" cy="4.5" r="4" fill="teal"/></svg>'
)
