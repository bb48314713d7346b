"""Runs the checks of `copima verify`, and prints their results."""

from collections import Counter
from contextlib import suppress

from copima.auth.known_hosts import adopt_mirror_host
from copima.cli.terminal import print_message
from copima.config.load import Config
from copima.config.options import Options
from copima.exceptions import COMPLETE, INCOMPLETE, UsageError
from copima.gitlab.resources import RESOURCES
from copima.planning.saved import SEALED_OPTIONS, create_plan, has_sealed_options
from copima.privacy.keys import load_key
from copima.privacy.pseudonymizer import NullPseudonymizer, Pseudonymizer
from copima.publishing.checksums import list_checksum_faults
from copima.reporting.comparison import Comparison, compare_counts
from copima.storage.coverage import describe_coverage, summarize_coverage
from copima.storage.data_sets import is_data_set
from copima.storage.gaps import list_gap_lines
from copima.storage.mirror import require_same_host
from copima.storage.paths import HISTORY
from copima.storage.reader import MirrorReader, open_mirror
from copima.storage.verify import verify_files

MAX_LISTED_FAULTS = 5


def verify_mirror(config: Config, is_offline: bool) -> int:
    """Run the checks, print their results, and return the exit code."""
    mirror = open_mirror(config.options.output, config.options.state_dir)
    if is_data_set(mirror.manifest) and not is_offline:
        raise UsageError(f"{mirror.root} is a published data set, which omits records on purpose. Add --offline.")
    if not is_offline:
        config = adopt_mirror_host(config, mirror.manifest.host)
        require_same_host(mirror.root, mirror.manifest, str(config.options.host))
    steps = mirror.get_steps()
    general_faults = [f"step {name} is {step.state}" for name, step in steps.items() if step.state != "complete"]
    general_faults += [] if steps else ["no step has run"]
    if mirror.state.header.is_rebuilt:
        general_faults.append("the mirror's checksums are lost, so edited and missing lines cannot be detected")
    if is_data_set(mirror.manifest):
        general_faults += list_checksum_faults(mirror.root)[:MAX_LISTED_FAULTS]
    faults = verify_files(mirror)
    for gap in (gap for gap in list_gap_lines(mirror.state) if gap.reason == "failed"):
        faults[gap.resource].append(f"{gap.full_path or 'the instance'}: {gap.detail}")
    comparison = Comparison() if is_offline else _compare_with_server(config, mirror)
    for resource, sentences in comparison.faults.items():
        faults[resource] += sentences
    _print_table(mirror, comparison, faults)
    for fault in general_faults:
        print_message(f"Fault: {fault}.")
    if general_faults or any(faults.values()):
        print_message(
            "The data set has changed since it was published. Get a new copy."
            if is_data_set(mirror.manifest)
            else "The mirror has faults, or the server has changed since. `copima crawl` repairs both."
        )
        return INCOMPLETE
    print_message(
        "The files match their checksums" + ("." if is_offline else ", and the mirror matches the server's counts.")
    )
    return COMPLETE


def _load_pseudonymizer(options: Options, mirror: MirrorReader) -> NullPseudonymizer:
    """Return the mirror's pseudonymizer, or a null one without its key. Only a saved scope with names needs the key."""
    from copima.steps.setup import get_key_file

    if fingerprint := mirror.manifest.pseudonyms:
        with suppress(UsageError):
            pseudonymizer = Pseudonymizer(load_key(get_key_file(options), may_create=False), mirror.manifest.host)
            if pseudonymizer.fingerprint == fingerprint:
                return pseudonymizer
    return NullPseudonymizer()


def _compare_with_server(config: Config, mirror: MirrorReader) -> Comparison:
    from copima.cli.surveying import run_survey
    from copima.steps.setup import CrawlSetup, require_anonymous_access
    from copima.steps.survey import Survey

    saved_scope, pseudonymizer = mirror.state.header.scope, _load_pseudonymizer(config.options, mirror)
    lacks_key = bool(mirror.manifest.pseudonyms) and not pseudonymizer.fingerprint
    if lacks_key and has_sealed_options(saved_scope):
        raise UsageError(
            f"The scope of {mirror.root} is encrypted. Pass its key as --pseudonym-key-file, or pass --offline."
        )
    plan = create_plan(config.options, saved_scope, pseudonymizer, config.sources.keys() & {*SEALED_OPTIONS, "shard"})

    def create_setup(options: Options, has_token: bool) -> CrawlSetup:
        if not has_token:
            require_anonymous_access(config.options, plan, mirror.manifest)
        return CrawlSetup("crawl", options, plan, pseudonymizer)

    counts = run_survey(config, Survey(mirror.state), create_setup)
    if lacks_key and len(mirror.manifest.accounts) == 1:
        counts.rename_account(mirror.manifest.accounts[0].partition("/")[0])
    return compare_counts(mirror, counts, any(part.scope.is_memberships for part in plan.parts))


def _print_table(mirror: MirrorReader, comparison: Comparison, faults: dict[str, list[str]]) -> None:
    record_counts, coverage = mirror.state.count_records(), summarize_coverage(mirror.state)
    print_message(f"{'Resource':<24}{'Mirror':>11}{'Server':>11}  Result")
    for name in (*RESOURCES, HISTORY):
        sentences, statuses = faults.get(name, []), coverage.get(name, Counter())
        is_complete = statuses.keys() <= {"complete"}
        if is_complete and not (record_counts[name] or sentences or comparison.server_counts[name]):
            continue
        server_count = f"{comparison.server_counts[name]:,}" if name in comparison.server_counts else "-"
        notes = [] if is_complete else [describe_coverage(statuses)]
        notes += [f"{count:,} {cause}" for cause, count in (+comparison.explained[name]).items()]
        result = "; ".join(["FAULT" if sentences else "ok", *notes])
        print_message(f"{name:<24}{record_counts[name]:>11,}{server_count:>11}  {result}")
        for sentence in sentences[:MAX_LISTED_FAULTS]:
            print_message(f"    {sentence}")
        if len(sentences) > MAX_LISTED_FAULTS:
            print_message(f"    and {len(sentences) - MAX_LISTED_FAULTS:,} more")
