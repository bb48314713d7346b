"""The results of a verification, and their summary."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

from copima.exceptions import COMPLETE, INCOMPLETE
from copima.utils.text import format_table

MAX_EXAMPLE_COUNT = 5  # per resource and outcome


class Outcome(Enum):
    EQUAL = "Equal"
    CHANGED = "Changed since"  # the server's timestamps show a change after the crawl
    UNVERIFIED = "Unverified"  # a mismatch with a possible explanation that cannot be checked, or a skipped list
    DIFFERENT = "Different"
    FAILED = "Failed"  # a request failed


@dataclass
class VerificationResult:
    project_count: int = 0
    request_count: int = 0
    counts: dict[str, Counter[Outcome]] = field(default_factory=dict)  # by resource
    examples: dict[tuple[Outcome, str], list[str]] = field(default_factory=dict)  # by outcome and resource

    def add_outcome(self, resource: str, outcome: Outcome, example: str = "") -> None:
        self.counts.setdefault(resource, Counter())[outcome] += 1
        if example:
            examples = self.examples.setdefault((outcome, resource), [])
            examples[:] = sorted([*examples, example])[:MAX_EXAMPLE_COUNT]  # independent of the order of responses

    def count_outcome(self, outcome: Outcome) -> int:
        return sum(counts[outcome] for counts in self.counts.values())

    @property
    def exit_code(self) -> int:
        has_errors = self.count_outcome(Outcome.DIFFERENT) or self.count_outcome(Outcome.FAILED)
        return INCOMPLETE if has_errors or not self.count_outcome(Outcome.EQUAL) else COMPLETE

    def format_lines(self) -> Iterator[str]:
        yield f"Sampled {self.project_count:,} projects with {self.request_count:,} requests."
        rows = [[name, *(f"{counts[o]:,}" for o in Outcome)] for name, counts in sorted(self.counts.items())]
        yield from format_table([["Resource", *(o.value for o in Outcome)], *rows], "<" + ">" * len(Outcome))
        for outcome in (Outcome.UNVERIFIED, Outcome.FAILED, Outcome.DIFFERENT):
            for resource in sorted(resource for resource in self.counts if (outcome, resource) in self.examples):
                examples = self.examples[outcome, resource]
                yield f"{outcome.value} ({resource}):"
                yield from (f"    {example}" for example in examples)
                if omitted_count := self.counts[resource][outcome] - len(examples):
                    yield f"    and {omitted_count:,} more"
        yield from self._format_conclusion()

    def _format_conclusion(self) -> Iterator[str]:
        if difference_count := self.count_outcome(Outcome.DIFFERENT):
            yield f"Differences between the mirror and the REST API: {difference_count:,}. Run `copima crawl`."
            yield "If the crawl used hooks that drop or modify records, pass the same --hooks to verify."
        elif self.count_outcome(Outcome.FAILED):
            yield "Some requests failed, so the sample is not fully verified. Run the command again."
        elif not self.count_outcome(Outcome.EQUAL):
            yield "No record could be compared. Increase --sample, or check the token."
        else:
            unverified_count = self.count_outcome(Outcome.UNVERIFIED)
            remark = f" {unverified_count:,} could not be verified, for the reasons above." if unverified_count else ""
            yield f"No differences: {self.count_outcome(Outcome.EQUAL):,} records match the REST API.{remark}"
