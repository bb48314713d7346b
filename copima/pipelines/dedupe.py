"""Removes the records that this crawl has already returned."""

from copima.core.tasks import ResponseBatch
from copima.pipelines.base import BatchPipeline


class DedupePipeline(BatchPipeline):
    """Passes each record to later pipelines and feeds once per crawl. Only new and changed records are written."""

    async def process_batch(self, batch: ResponseBatch) -> None:
        self.session.deduplicate_records(batch)
