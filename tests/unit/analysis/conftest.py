import json

import pytest

from copima.analysis.views import open_views


class MirrorFiles:
    """A mirror that a test writes line by line. It has no @state/, so readers derive the state from the files."""

    def __init__(self, root):
        self.root, self.paths = root, {}
        root.mkdir()
        (root / "manifest.yaml").write_text("{format: 2, id: test, host: 'https://gitlab.example.com'}")
        self.app, self.lib = self.add_project(1, "acme/app"), self.add_project(2, "acme/lib")

    def add_project(self, number, path):
        area_id = f"gid://gitlab/Project/{number}"
        record = {"id": area_id, "fullPath": path, "webUrl": f"https://gitlab.example.com/{path}"}
        self.paths[area_id] = path
        for directory in ("", path):
            self._append_lines(f"./{directory}/projects.jsonl", [record | {"repository": {"rootRef": "main"}}])
        return area_id

    def add_records(self, resource, *records, area=None):
        if resource == "users":
            self._append_lines("users.jsonl", records)
        else:
            area = area or self.app
            self._append_lines(f"{self.paths[area]}/{resource}.jsonl", [record | {"_area": area} for record in records])

    def _append_lines(self, name, records):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.root / name).open("a") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)

    def run_query(self, view, columns="*", suffix="ORDER BY ALL", **options):
        with open_views(self.root, **options) as views:
            views.load_views(view)
            self.warnings = views.get_warnings()
            return views.db.sql(f"SELECT {columns} FROM {view} {suffix}").fetchall()


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return MirrorFiles(tmp_path / "mirror")
