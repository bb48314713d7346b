"""The fake's downloads reproduce GitLab's edge cases, on which the crawler's tests depend."""

import io
import tarfile

import requests

from copima.demo import USER_TOKEN, Executable, FakeGitLab, Submodule, Symlink

AUTH_HEADERS = {"Authorization": f"Bearer {USER_TOKEN}"}


def test_archive_applies_gitattributes_and_file_modes(gitlab):
    project = gitlab.world.ensure_project("acme/app")
    git_attributes = b"tests export-ignore\n*.bat eol=crlf\nVERSION export-subst\n"
    files = {".gitattributes": git_attributes, "tests/a.py": b"", "bin/a.bat": b"a\n", "VERSION": b"$Format:%H$"}
    files |= {"run": Executable(b"x"), "link": Symlink(b"../out"), "lib": Submodule(b"1" * 40)}
    sha = gitlab.world.push_commit(project, files=files)
    url = f"{gitlab.url}/api/v4/projects/{project.number}/repository"
    with tarfile.open(fileobj=io.BytesIO(requests.get(f"{url}/archive.tar.gz", headers=AUTH_HEADERS).content)) as tar:
        members = {member.name.partition("/")[2]: member for member in tar}
        assert [tar.extractfile(members[name]).read() for name in ("bin/a.bat", "VERSION")] == [b"a\r\n", sha.encode()]
    assert members.keys() == {"", ".gitattributes", "bin", "bin/a.bat", "VERSION", "run", "link", "lib"}
    assert (members["link"].linkname, members["lib"].isdir(), members["run"].mode) == ("../out", True, 0o775)
    modes = {entry["path"]: entry["mode"] for entry in requests.get(f"{url}/tree", headers=AUTH_HEADERS).json()}
    assert [modes[name] for name in ("run", "link", "lib")] == ["100755", "120000", "160000"]


def test_object_storage_requires_signature_and_rejects_token(gitlab):
    project = gitlab.world.ensure_project("acme/app")
    job = gitlab.world.add_row("jobs", gitlab.world.add_row("pipelines", project), artifacts=b"zip")
    with FakeGitLab(gitlab.world) as storage:
        gitlab.settings.storage_origin = storage.url
        url = f"{gitlab.url}/api/v4/projects/{project.number}/jobs/{job.number}/artifacts"
        signed_url = requests.get(url, headers=AUTH_HEADERS, allow_redirects=False).headers["Location"]
        assert signed_url.startswith(storage.url)
        assert requests.get(signed_url).content == b"zip"
        assert requests.get(signed_url, headers=AUTH_HEADERS).status_code == 400
        assert requests.get(signed_url.partition("?")[0]).status_code == 403
