"""`scrapy crawl resources`. The step's tasks and handlers are in `copima.steps.resources`."""

from copima.spiders.mirroring import MirroringSpider
from copima.steps.resources.step import NAME


class ResourcesSpider(MirroringSpider):
    name = step = NAME
