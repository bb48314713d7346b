"""The spider of `copima sample`. It has no name, because it is not a step of a crawl."""

from collections.abc import Callable

from copima.sampling.draw import Sample, SampleDrawer
from copima.spiders.api import ApiSpider


class SamplingSpider(ApiSpider):
    project_sample: Sample
    # The argument is True if there is a token.
    save_sample: Callable[[bool], None]

    async def run(self) -> None:
        await SampleDrawer(self.project_sample, self.send_request).draw_sample()
        self.save_sample(bool(self.selected_account))
        self.is_done = True
