"""The parts of a tree's update that do not depend on the transport.

With sizes or contents, the entries are staged and emitted once their sizes are known, so that each is written once.
"""

import orjson

from copima.core.staging import StagingStore
from copima.core.tasks import ResponseBatch, StagedValue
from copima.core.transports import LocalTask
from copima.records import Record
from copima.steps.base import Handlers
from copima.steps.repository.files import FileStore, get_tree_namespace
from copima.steps.repository.refs import RepositoryRefs
from copima.steps.targets import StreamTarget
from copima.storage.mirror import Mirror
from copima.storage.streams import StreamTracker
from copima.streams import StreamKey, StreamMetadata

EMIT_BATCH_SIZE = 2000


class TreeTask(LocalTask, frozen=True):
    area_id: str

    @property
    def stream(self) -> StreamKey:
        return StreamKey(self.area_id, "tree")


class EmitTree(TreeTask, frozen=True):
    after_path: str = ""


def stage_entry(area_id: str, entry: Record) -> StagedValue:
    return StagedValue(get_tree_namespace(area_id), "entry", entry["path"], body=orjson.dumps(entry))


def stage_size(area_id: str, blob_id: str, size: int) -> StagedValue:
    return StagedValue(get_tree_namespace(area_id), "size", blob_id, str(size))


class TreeUpdater:
    def __init__(self, mirror: Mirror, staging: StagingStore, tracker: StreamTracker) -> None:
        self._mirror, self._staging, self._tracker = mirror, staging, tracker
        self.files = FileStore(mirror, staging, tracker)
        self.handlers = Handlers(local={EmitTree: self._emit_tree})

    def has_damaged_files(self, streams: dict[str, StreamTarget]) -> bool:
        return "files" in streams and self.files.has_damaged_files(streams["files"])

    def has_current_tip(self, streams: dict[str, StreamTarget], refs: RepositoryRefs) -> bool:
        targets = (streams[name] for name in ("tree", "files") if name in streams)
        views = (self._tracker.find_current_view(target.key, target.context, target.options) for target in targets)
        return bool(refs.default_tip) and all(view and view.metadata.default_tip == refs.default_tip for view in views)

    def begin_update(self, streams: dict[str, StreamTarget], refs: RepositoryRefs, batch: ResponseBatch) -> bool:
        """Begin the tree's update, and return False if the tree does not have to be read."""
        if "tree" not in streams:
            return False
        if not any(name.startswith("branches/") for name in refs.tips):
            files = streams.get("files")
            if files and "branches" not in refs.errors and self._tracker.is_confirmation(files.key):
                self.files.delete_files(refs.area_id, retained_paths=())
            return False
        is_unchanged = self.has_current_tip(streams, refs) and not self.has_damaged_files(streams)
        for target in (streams[name] for name in ("tree", "files") if name in streams):
            metadata = StreamMetadata(default_tip=refs.default_tip)
            batch.effects += self._tracker.create_plan_effects(target.key, metadata, is_unchanged)
        return not is_unchanged

    def stage_stored_sizes(self, area_id: str, batch: ResponseBatch) -> dict[str, int]:
        """Stage and return the sizes in the stored tree by blob id. A blob's size never changes."""
        entries = self._mirror.iterate_records(StreamKey(area_id, "tree"))
        sizes = {entry["id"]: entry["size"] for entry in entries if "size" in entry}
        batch.staged_values += [stage_size(area_id, blob_id, size) for blob_id, size in sizes.items()]
        return sizes

    def _emit_tree(self, task: EmitTree, batch: ResponseBatch) -> None:
        area_id, namespace = task.area_id, get_tree_namespace(task.area_id)
        entries = list(
            map(orjson.loads, self._staging.iterate_bodies(namespace, "entry", task.after_path, EMIT_BATCH_SIZE))
        )
        sizes = self._staging.get_values(namespace, "size", (entry["id"] for entry in entries))
        stored_paths = self._staging.get_values(namespace, "stored", (entry["path"] for entry in entries))
        for entry in entries:
            entry |= {"size": int(sizes[entry["id"]])} if entry["id"] in sizes else {}
            batch.add_record(task.stream, entry | {"_area": area_id})
            if stored_path := stored_paths.get(entry["path"]):
                record = {name: entry.get(name) for name in ("path", "id", "mode", "size")}
                batch.add_record(StreamKey(area_id, "files"), record | {"_file": stored_path, "_area": area_id})
        if len(entries) == EMIT_BATCH_SIZE:
            batch.next_tasks.append(task.create_follow_up(after_path=entries[-1]["path"]))
        else:
            batch.cleared_namespaces.append(namespace)
