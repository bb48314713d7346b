"""Runs `copima verify --sample`, and prints its result."""

from copima.auth.known_hosts import adopt_mirror_host
from copima.cli.terminal import print_message
from copima.config.load import Config
from copima.exceptions import UsageError
from copima.runner import run_in_new_process
from copima.spiders.verification import VerificationSpider
from copima.verification.mirror_reader import SampledMirror
from copima.verification.project import VerificationRun


def run_sample_verification(config: Config, sample_size: int, seed: int) -> int:
    """Run the verification, print its result, and return the exit code."""
    reader = SampledMirror(config.options.output, config.options.state_dir)
    config = adopt_mirror_host(config, reader.host)
    if config.options.host != reader.host:
        raise UsageError(f"{config.options.output} is a mirror of {reader.host}. Pass that URL to --host.")
    run = VerificationRun(reader, sample_size, seed)
    if exit_code := run_in_new_process(VerificationSpider, config, name="verify", verification_run=run):
        return exit_code
    for line in run.result.format_lines():
        print_message(line)
    return run.result.exit_code
