"""Fetches the server's counts into a temporary mirror."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from copima.config.load import Config
from copima.config.options import Options
from copima.runner import run_in_new_process
from copima.spiders.survey import SurveySpider
from copima.steps.setup import CrawlSetup, prepare_crawl
from copima.steps.survey import ServerCounts, Survey


def run_survey(config: Config, survey: Survey, create_setup: Callable[[Options, bool], CrawlSetup]) -> ServerCounts:
    """Return the server's counts. `create_setup` takes the temporary mirror's options, and whether a token is set."""
    with TemporaryDirectory(prefix="copima-") as directory:
        # By default, a pseudonymized mirror's index is in the user's data directory, where it would remain.
        output, state_directory = Path(directory, "mirror"), Path(directory, "state")
        output.mkdir()
        options = replace(config.options, output=output, state_dir=state_directory, retry_failed=False, progress=False)
        exit_code = run_in_new_process(
            SurveySpider,
            replace(config, options=options),
            name="survey",
            survey=survey,
            create_setup=lambda has_token: create_setup(options, has_token),
        )
    if not survey.result:
        raise typer.Exit(exit_code)
    return survey.result


def fetch_counts_for_estimate(config: Config) -> ServerCounts:
    def create_setup(options: Options, has_token: bool) -> CrawlSetup:
        return prepare_crawl("crawl", replace(options, pseudonymize=False), (), has_token, None)

    return run_survey(config, Survey(), create_setup)
