"""Compares a repository's tips with those from which its stored commits were read."""

from typing import NamedTuple

from copima.core.tasks import ResponseBatch
from copima.planning.saved import Sealer
from copima.steps.repository.refs import RepositoryRefs
from copima.steps.targets import StreamTarget
from copima.storage.streams import StreamTracker
from copima.streams import NO_METADATA, StreamMetadata


class TipComparison(NamedTuple):
    # Commit ids by sealed ref name.
    tips: dict[str, str]
    # The metadata has no tips if the stored commits are unreliable.
    known: StreamMetadata

    @property
    def is_unchanged(self) -> bool:
        return self.tips == self.known.ref_tips


class CommitUpdater:
    def __init__(self, tracker: StreamTracker, sealer: Sealer) -> None:
        self._tracker, self._sealer = tracker, sealer

    def compare_tips(self, target: StreamTarget, refs: RepositoryRefs) -> TipComparison:
        view = self._tracker.find_current_view(target.key, target.context, target.options)
        tips = {self._sealer.seal(name): tip for name, tip in refs.tips.items()}
        return TipComparison(tips, view.metadata if view else NO_METADATA)

    def begin_update(self, target: StreamTarget, refs: RepositoryRefs, batch: ResponseBatch) -> TipComparison:
        comparison = self.compare_tips(target, refs)
        metadata = StreamMetadata(comparison.tips, refs.default_tip)
        batch.effects += self._tracker.create_plan_effects(target.key, metadata, comparison.is_unchanged)
        return comparison
