"""`scrapy crawl users`. The step's tasks and handlers are in `copima.steps.users`."""

from copima.spiders.mirroring import MirroringSpider
from copima.steps.users.step import NAME


class UsersSpider(MirroringSpider):
    name = step = NAME
