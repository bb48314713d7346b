"""Replaces identities. It runs after the user's pipelines and hooks, so that it applies to the values that they add."""

from copima.core.tasks import ResponseBatch
from copima.pipelines.base import BatchPipeline


class PseudonymPipeline(BatchPipeline):
    async def process_batch(self, batch: ResponseBatch) -> None:
        if (pseudonymizer := self.spider.setup.pseudonymizer).fingerprint:
            for each in (*batch.record_batches, *batch.dropped_batches):
                each.records = [pseudonymizer.pseudonymize_record(each.resource, record) for record in each.records]
            batch.gaps = [pseudonymizer.pseudonymize_gap(gap) for gap in batch.gaps]
