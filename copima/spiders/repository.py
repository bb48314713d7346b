"""`scrapy crawl repository`. The step's tasks and handlers are in `copima.steps.repository`."""

from copima.spiders.mirroring import MirroringSpider
from copima.steps.repository.step import NAME


class RepositorySpider(MirroringSpider):
    name = step = NAME
