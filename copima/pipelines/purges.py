"""Removes purged data from fetched records. It runs after the pseudonymizer, on the stored form."""

from functools import cached_property

from copima.core.tasks import ResponseBatch
from copima.gitlab.resources import get_nesting_depth
from copima.pipelines.base import BatchPipeline
from copima.privacy.purge.log import load_finished_purges
from copima.privacy.purge.rules import PurgeRules
from copima.records import RecordBatch
from copima.storage.dropping import delete_content
from copima.storage.lines import get_record_key
from copima.streams import StreamKey


class PurgePipeline(BatchPipeline):
    @cached_property
    def _rules(self) -> PurgeRules | None:
        mirror = self.session.mirror
        purges = load_finished_purges(mirror.root)
        return PurgeRules(purges, mirror.manifest.host) if purges else None

    async def process_batch(self, batch: ResponseBatch) -> None:
        if not (rules := self._rules):
            return
        purged_keys = set()
        for each in sorted(batch.record_batches, key=lambda each: get_nesting_depth(each.resource)):
            records, each.records, purged = each.records, [], RecordBatch(each.area_id, each.resource, [])
            for record in records:
                name = record.get("_file")
                if rules.is_purged(each.resource, record) or (
                    name and rules.has_secret(self.session.mirror.get_directory(each.area_id) / name)
                ):
                    rules.add_record(each.resource, record)  # its children are purged with it
                    purged_keys.add((each.area_id, get_record_key(each.resource, record)))
                    purged.records.append(record)
                    delete_content(self.session.mirror, StreamKey(each.area_id, each.resource), record)
                else:
                    each.records.append(rules.erase_fields(each.resource, record))
            batch.dropped_batches += [purged] if purged.records else []
        batch.next_tasks = [
            task
            for task in batch.next_tasks
            if not task.parent_id or (task.stream.area_id, task.parent_id) not in purged_keys
        ]
        batch.gaps = [rules.erase_in_gap(gap) for gap in batch.gaps]
