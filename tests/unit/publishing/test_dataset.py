import hashlib
import json
import stat

import pytest
import yaml
from harness import read_records
from mirror_builder import ALICE, HOST, MirrorBuilder, add_access_levels, extract_real_mirror

from copima.exceptions import UsageError
from copima.planning.saved import SavedPlan
from copima.publishing.checksums import list_checksum_faults
from copima.publishing.dataset import publish_mirror
from copima.publishing.redaction import AreaRedactor
from copima.publishing.report import encode_omissions, format_summary
from copima.storage.coverage import get_coverage
from copima.storage.lines import get_record_key
from copima.storage.reader import open_mirror
from copima.storage.verify import verify_files
from copima.streams import StreamKey

APP, SECRET = "acme/app", "acme/hush"


@pytest.fixture
def builder(tmp_path):
    """A mirror builder in which all private data contains "hush"."""
    builder = MirrorBuilder(tmp_path / "mirror")
    builder.add_project(APP, group={"id": builder.add_group("acme")["id"]})
    builder.add_project(SECRET, visibility="private")
    builder.add_thread(SECRET, title="hush")
    builder.add_record("", "users", id="gid://gitlab/User/2", username="hush", name="Bob Builder", state="active")
    thread = builder.add_thread(APP, description=f"Bob Builder and @alice saw {SECRET}#1", addedField="hush")
    builder.add_note(thread, "hush", internal=True)
    builder.add_note(thread, "Thanks", author=ALICE | {"emails": ["hush"]})
    builder.add_note(builder.add_thread(APP, title="hush", confidential=True), "hush")
    builder.add_record(APP, "history", resource="issues", record={"title": "hush"})
    builder.add_gap(APP, "labels", "failed", key="hush", detail="hush")
    builder.state.header.scope.plans = [SavedPlan({"scope.project": [SECRET]})]
    return builder


def publish_data_set(builder, name="public", key_name="key"):
    directory = builder.root.parent
    return publish_mirror(builder.write_mirror(), None, directory / name, key_name and directory / key_name)


def read_files(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def list_validation_errors(root):
    import frictionless

    return frictionless.validate(str(root / "datapackage.json")).flatten(["type", "note"])


def test_publish_writes_nothing_private_and_no_real_name(builder, tmp_path):
    publication = publish_data_set(builder)
    content = repr(read_files(tmp_path / "public")).lower()
    assert [word for word in ("hush", "alice", "bob builder") if word in content] == []
    (issue,), (user,) = (read_records(tmp_path / "public" / name) for name in (f"{APP}/issues.jsonl", "users.jsonl"))
    assert issue["author"] == {"id": user["id"], "username": user["username"]}
    assert issue["description"].endswith(f"@{user['username']} saw [omitted]")
    assert "it is confidential, internal or private: 1 issues, 1 notes" in "".join(
        format_summary(publication, tmp_path)
    )
    omission = {"fullPath": SECRET, "resource": "issues", "reason": "area", "count": 1}
    assert omission in map(json.loads, encode_omissions(publication).splitlines())


def test_publish_gives_same_bytes_for_same_key_only(builder, tmp_path):
    for name, key_name in (("first", "key"), ("second", "key"), ("third", "other.key")):
        publish_data_set(builder, name, key_name)
        for records in builder.records.values():
            records.reverse()
    assert read_files(tmp_path / "first") == read_files(tmp_path / "second") != read_files(tmp_path / "third")


def test_data_set_is_a_valid_mirror_with_checksums_provenance_and_citation(builder, tmp_path):
    publish_data_set(builder)
    data_set = open_mirror(root := tmp_path / "public")
    assert not verify_files(data_set)
    statuses = [get_coverage(data_set.state, builder.area_ids[APP], name).status for name in ("issues", "labels")]
    assert statuses == ["complete", "truncated"]
    files = read_files(root)
    checksums = {name: digest for digest, name in map(str.split, files.pop("SHA256SUMS").decode().splitlines())}
    assert yaml.safe_load(files.pop("CITATION.cff"))["title"] == "Public activity on gitlab.example.com, 2026-07-15"
    assert checksums == {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    provenance = json.loads(files["provenance.json"])
    assert (provenance["host"], provenance["coverage"]["notes"]["records"]) == (HOST, 1)
    assert b"| `body` | string | 1 | The note's text" in files["CODEBOOK.md"]
    assert len({stat.S_IMODE((root / name).stat().st_mode) for name in (*files, "CITATION.cff")}) == 1
    (root / "CODEBOOK.md").write_text("Edited")
    (root / "users.jsonl").unlink()
    assert list_checksum_faults(root) == ["CODEBOOK.md differs from SHA256SUMS", "users.jsonl is missing"]


def test_data_package_is_valid_if_records_have_different_fields(builder, tmp_path):
    builder.add_project("CITATION.cff/lib", group={"id": builder.add_group("CITATION.cff")["id"]})
    builder.add_thread("CITATION.cff/lib", description="")
    builder.add_thread(APP, weight=3, labels=[])
    publish_data_set(builder)
    assert list_validation_errors(tmp_path / "public") == []


def test_publish_copies_linked_attachment_only_without_pseudonyms(builder, tmp_path):
    link, _ = (builder.add_attachment(APP, name, name.encode()) for name in ("shot.png", "hush.png"))
    builder.add_thread(APP, description=f"![shot]({link})")
    for name, key_name, expected_contents in (("plain", None, [b"shot.png"]), ("public", "key", [])):
        publish_data_set(builder, name, key_name)
        assert [path.read_bytes() for path in (tmp_path / name).rglob("*.png")] == expected_contents


def test_publish_reports_list_as_truncated_if_its_file_has_lost_lines(builder, tmp_path):
    builder.write_mirror().joinpath(APP, "notes.jsonl").write_text("")
    publish_mirror(builder.root, None, tmp_path / "public", None)
    assert get_coverage(open_mirror(tmp_path / "public").state, builder.area_ids[APP], "notes").status == "truncated"


@pytest.mark.parametrize(
    ("name", "key_name", "expected_message"),
    [("mirror/public", "key", "inside the mirror"), ("public", "public/key", "must be outside"), (".", None, "empty")],
)
def test_publish_refuses_unsafe_paths_and_writes_nothing(builder, tmp_path, name, key_name, expected_message):
    files = read_files(builder.write_mirror())
    with pytest.raises(UsageError, match=expected_message):
        publish_data_set(builder, name, key_name)
    assert (read_files(builder.root), list(tmp_path.iterdir())) == (files, [builder.root])


def test_publish_refuses_mirror_without_public_area(tmp_path):
    builder = MirrorBuilder(tmp_path / "mirror")
    builder.add_group("acme", visibility="internal")
    with pytest.raises(UsageError, match="no group or project that is known to be public"):
        publish_data_set(builder)
    assert list(tmp_path.iterdir()) == [builder.root]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("See Acme/Hush#1, hush!2 and acme/hush.", "See [omitted], [omitted] and [omitted]."),
        (f"[x]({HOST}/acme/hush/-/issues/1#note_2) [y](/acme/hush)", "[x]([omitted]) [y]([omitted])"),
        ("git@gitlab.example.com:acme/hush.git @docs/team docs/app@0123abc", "[omitted] [omitted] [omitted]"),
        (f"{HOST}/groups/docs/-/epics/1", "[omitted]"),
        (f"hush docs docs/README.md acme/hush-2 acme/app#1 {HOST}/acme/app https://example.org/acme/hush", None),
    ],
)
def test_redactor_removes_only_references_to_omitted_areas(text, expected):
    record = AreaRedactor({SECRET, "docs"}, [HOST]).redact_record("tags", {"commit": {"message": text}}, APP)
    assert record["commit"]["message"] == (expected or text)


def assert_is_subset(value, expected):
    if isinstance(value, dict):
        for name in value.keys() - {"queuedDuration"}:  # that one grows with the clock while a job is pending
            assert_is_subset(value[name], expected.get(name))
    elif isinstance(value, list):
        assert [each for each in value if each not in expected] == []
    else:
        assert value in (None, expected)


@pytest.mark.shared
@pytest.mark.parametrize("has_access_levels", [False, True])
def test_data_set_of_real_owner_mirror_has_nothing_that_visitor_lacks(tmp_path, has_access_levels):
    owner_root, visitor_root = (extract_real_mirror(name, tmp_path) for name in ("owner", "visitor"))
    if has_access_levels:
        add_access_levels(owner_root, visitor_root)
    for name, key_file in (("plain", None), ("public", tmp_path / "key")):
        publish_mirror(owner_root, None, tmp_path / name, key_file)
        assert list_validation_errors(tmp_path / name) == []
        assert not verify_files(open_mirror(tmp_path / name))
    data_set, visitor = open_mirror(tmp_path / "plain"), open_mirror(visitor_root)
    for area, resource, _ in data_set.state.iterate_streams():
        stream = StreamKey(area.id, resource)
        visitor_records = {get_record_key(resource, record): record for record in visitor.iterate_records(stream)}
        for record in data_set.iterate_records(stream):
            assert_is_subset(record, visitor_records[get_record_key(resource, record)])
    assert data_set.state.count_records()["issues"] == 173 * has_access_levels
    content = repr(read_files(tmp_path / "public")).lower()
    private_words = (
        "acme/",
        "corp/",
        "partners",
        "inner-app",
        "hush",
        "confidential issue",
        "@example.org",
        "outsider",
    )
    assert [word for word in (*private_words, "owner person", "dev person") if word in content] == []
