"""`scrapy crawl areas`. The step's tasks and handlers are in `copima.steps.areas`."""

from copima.spiders.mirroring import MirroringSpider
from copima.steps.areas.step import NAME


class AreasSpider(MirroringSpider):
    name = step = NAME
