"""Real repositories for the fake GitLab to serve."""

import hashlib
import os
import subprocess
from contextlib import closing, contextmanager
from itertools import count
from types import SimpleNamespace

from harness import Shell, read_records

from copima.demo import USER_TOKEN, Executable, FakeGitLab, Submodule, Symlink, adopt_repository
from copima.demo.clock import HOUR, format_timestamp

ENVIRONMENT = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
ADA, BO = b"Ada Example <ada@example.org>", b"Bo Example <bo@example.org>"
GIT_OPTIONS = ("--files", "--with", "commit_files,commit_diffs,file_sizes")


def run_git(directory, *arguments, stdin=b""):
    command = ["git", "-C", directory, *arguments]
    return subprocess.run(command, input=stdin, env=ENVIRONMENT, stdout=subprocess.PIPE, check=True).stdout.decode()


def create_lines(line_count, prefix="line"):
    return "".join(f"{prefix} {number}\n" for number in range(line_count)).encode()


def _encode_data(content):
    return b"data %d\n%s\n" % (len(content), content)


def _encode_change(path, content):
    quoted_path = b'"%s"' % b"".join(b"\\%03o" % byte for byte in os.fsencode(path))
    if content is None:
        return b"D %s\n" % quoted_path
    if isinstance(content, Submodule):
        return b"M 160000 %s %s\n" % (content, quoted_path)
    return b"M %s inline %s\n%s" % (getattr(content, "mode", "100644").encode(), quoted_path, _encode_data(content))


class ServedRepository:
    """The repository of a project, or the wiki of an area. The server serves changes after `publish`."""

    def __init__(self, world, area, directory, *, is_wiki=False, object_format="sha1"):
        self.world, self.area, self.directory, self.is_wiki = world, area, directory, is_wiki
        self.lfs_objects, self._timestamps, self._refs = {}, count(1_600_000_000, 60), set()
        directory.mkdir(parents=True)
        run_git(directory, "init", "--quiet", "--initial-branch=main", f"--object-format={object_format}")

    def add_commit(
        self,
        files,
        message=b"Update\n",
        *,
        ref="refs/heads/main",
        parents=None,
        author=ADA,
        zone=b"+0000",
        encoding=b"",
    ):
        """Add a commit to `ref` and return its id. Without `parents`, its parent is the tip of `ref`."""
        parents = ([f"{ref}^0"] if ref in self._refs else []) if parents is None else parents
        date = b"%d %s" % (next(self._timestamps), zone)
        stream = [b"commit %s\nmark :1\nauthor %s %s\ncommitter %s %s\n" % (ref.encode(), author, date, BO, date)]
        stream += [b"encoding %s\n" % encoding] * bool(encoding) + [_encode_data(message)]
        stream += [b"%s %s\n" % (b"merge" if index else b"from", each.encode()) for index, each in enumerate(parents)]
        stream += [_encode_change(path, content) for path, content in files.items()]
        self._refs.add(ref)
        return run_git(
            self.directory, "fast-import", "--quiet", "--force", stdin=b"".join([*stream, b"\nget-mark :1\n"])
        ).strip()

    def add_annotated_tag(self, name, commit_id):
        header = b"tag %s\nfrom %s\ntagger %s 1600009999 +0200\n" % (name.encode(), commit_id.encode(), ADA)
        run_git(self.directory, "fast-import", "--quiet", "--force", stdin=header + _encode_data(b"A release\n"))

    def add_lfs_object(self, content):
        """Store `content` as an LFS object, and return its pointer."""
        self.lfs_objects[object_id := hashlib.sha256(content).hexdigest()] = content
        return f"version https://git-lfs.github.com/spec/v1\noid sha256:{object_id}\nsize {len(content)}\n".encode()

    def publish_commits(self):
        adopt_repository(self.area, self.directory, is_wiki=self.is_wiki).lfs_objects = self.lfs_objects
        self.world.clock.advance_time(HOUR + 1)
        self.world.update_row(self.area, lastActivityAt=format_timestamp(self.world.clock.get_time()))
        return self


def add_irregular_history(repository):
    """Add the edge cases of real histories: merges, renames, type changes, other encodings and attributes."""
    add_commit, text = repository.add_commit, create_lines(40)
    files = {"a.txt": text, "weak.txt": create_lines(20, "weak"), "logo.png": b"\x89PNG\0\1", "link": b"a\n"}
    root = add_commit(files | {"data/table.csv": b"1\n2\n", "no newline": b"x"}, b"Begin\n", zone=b"+0530")
    message = b"A subject on\ntwo lines\n\nBody.\n\nReviewed-by: %s\nReviewed-by: %s\n  folded\n" % (BO, ADA)
    files = {"a.txt": None, "docs/b c.txt": text + b"more\n"}
    renamed = add_commit(files, message, author=b"ada <old@example.org>", zone=b"-0800")
    side_files = {'tab\t"quote"\nand ü.txt': b"diff --git a/x b/x\ncommit 0\n", "crlf.txt": b"a\r\nb\r\n"}
    side = add_commit(side_files, b"On the side\r\nnext\r\n", ref="refs/heads/fix/ü#1", parents=[root])
    add_commit(side_files, b"Merge branch\n", parents=[renamed, side])
    add_commit({}, b"")
    add_commit({"weak.txt": None, "weaker.txt": create_lines(9, "weak") + create_lines(11, "new")}, b"40 % similar")
    add_commit({"link": Symlink(b"a.txt"), "crlf.txt": Executable(b"a\r\nb\r\n"), "logo.png": None, "empty": b""})
    add_commit({"latin.txt": "grüße\n".encode("latin-1")}, "Grüße".encode("latin-1"), author=b"J\xf6rg <j@example.org>")
    add_commit({}, "Grüße, mislabelled".encode(), encoding=b"ISO-8859-1")
    modules = b'[submodule "vendor"]\n\tpath = vendor\n\turl = http://127.0.0.1:9/vendor.git\n\tignore = all\n'
    add_commit({".gitmodules": modules, "vendor": Submodule(root.encode()), "data/table.csv": b"1\n3\n"})
    attributes = {".gitattributes": b"*.txt diff=probe filter=probe\n", "data/.gitattributes": b"*.csv -diff\n"}
    add_commit(attributes | {".mailmap": ADA + b" <old@example.org>\n"}, b"See: a line\n\nFixes: #1\n")
    token = USER_TOKEN.encode()
    add_commit({"index.html": token}, b"A second root\n\nToken: " + token, ref="refs/heads/pages")
    repository.add_annotated_tag("v1.0", add_commit({"tagged": b"1\n"}, ref="refs/tags/light", parents=[root]))
    for path, content in attributes.items():  # the fake applies those in its work tree
        (repository.directory / path).parent.mkdir(exist_ok=True)
        (repository.directory / path).write_bytes(content)
    return repository.publish_commits()


@contextmanager
def start_git_server(directory, **settings):
    """Yield a fake GitLab that serves Git, a shell that points to it, and a function that adds a repository."""
    with FakeGitLab(serves_git=True, **settings) as gitlab, closing(Shell(directory)) as shell:
        shell.set_server(gitlab, USER_TOKEN)
        world = gitlab.world

        def add_repository(path="acme/app", visibility="public", **options):
            area = world.find_area(path) or world.ensure_project(path, visibility=visibility)
            name = path + ".wiki" * options.get("is_wiki", False)
            return ServedRepository(world, area, directory / "server" / name, **options)

        yield SimpleNamespace(gitlab=gitlab, world=world, shell=shell, add_repository=add_repository)


def list_request_paths(gitlab, substring):
    return [request.path for request in gitlab.request_log if substring in request.path]


def read_commit_ids(area_directory):
    return {commit["id"] for commit in read_records(area_directory / "commits.jsonl")}
