from copima.api.crawling import IncompleteCrawlError as IncompleteCrawlError
from copima.api.crawling import run_crawl as run_crawl
from copima.api.crawling import run_sync as run_sync
from copima.api.mirror import CoverageWarning as CoverageWarning
from copima.api.mirror import Mirror as Mirror
from copima.api.mirror import open_mirror as open_mirror
from copima.api.types import Area as Area
from copima.api.types import Changes as Changes
from copima.api.types import Coverage as Coverage
from copima.api.types import Gap as Gap
from copima.api.types import RunResult as RunResult
from copima.exceptions import CopimaError as CopimaError
from copima.exceptions import UsageError as UsageError

__version__: str
