"""The spider of `copima verify --sample`. It has no name, because it is not a step of a crawl."""

from importlib.metadata import entry_points

from copima.hooks import ENTRY_POINTS
from copima.spiders.api import ApiSpider
from copima.verification.project import VerificationRun
from copima.verification.sample import verify_sample


class VerificationSpider(ApiSpider):
    verification_run: VerificationRun

    async def run(self) -> None:
        # Hooks are never imported or called here. Their presence only explains missing and modified records.
        has_hooks = self.options.hooks or entry_points(group=ENTRY_POINTS)
        self.verification_run.has_hooks = bool(has_hooks) or self.verification_run.reader.has_record_hooks
        await verify_sample(self.verification_run, self.send_request)
        self.is_done = True
