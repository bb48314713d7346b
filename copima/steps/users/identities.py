"""Collects the users in a pseudonymized crawl's responses, and removes their names from the records stored earlier."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from copima.core.phases import Phase, Workflow
from copima.core.tasks import ResponseBatch, Task
from copima.privacy.identities import find_identities
from copima.privacy.identity_log import IdentityLog
from copima.privacy.pseudonymizer import NullPseudonymizer, Pseudonymizer
from copima.storage.mirror import Mirror


def add_identity_tracking(workflow: Workflow, mirror: Mirror, pseudonymizer: NullPseudonymizer) -> Workflow:
    """Return `workflow` unchanged unless the crawl is pseudonymized.

    The stored records are updated before every phase, because several phases compact files. A record that differs from
    its stored version only in a newly known name would otherwise move that version to the history.
    """
    if not isinstance(pseudonymizer, Pseudonymizer):
        return workflow
    log = IdentityLog(mirror, pseudonymizer)

    def collect_identities(batch: ResponseBatch) -> None:
        log.add_identities(find_identities(record for each in batch.record_batches for record in each.records))

    def begin_phase(phase: Phase) -> Iterable[Task] | None:
        log.update_stored_records()
        return phase.begin()

    return replace(
        workflow,
        phases=[phase._replace(begin=partial(begin_phase, phase)) for phase in workflow.phases],
        batch_processors=[*workflow.batch_processors, collect_identities],
    )
