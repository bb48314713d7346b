"""The spider of --dry-run and `verify`. It has no name, because it is not a step of a crawl."""

from collections.abc import Callable

from copima.spiders.session import SessionSpider
from copima.steps.crawl import open_session
from copima.steps.setup import CrawlSetup
from copima.steps.survey import Survey


class SurveySpider(SessionSpider):
    survey: Survey
    # The argument is True if there is a token.
    create_setup: Callable[[bool], CrawlSetup]

    async def run(self) -> None:
        self.setup = self.create_setup(bool(self.selected_account))
        server = await self.fetch_server_info()
        self.session = open_session(self.setup, server, "survey")
        self.session.set_workflow(self.survey.create_workflow(self.session, self.setup, server))

    def closed(self, reason: str) -> None:
        if session := self.session:
            self.session, self.is_done = None, session.is_finished
            session.close()
