"""A stream's views: one for each access context that has fetched it. The one that was opened last is active."""

from typing import NamedTuple

from msgspec import Struct

from copima.planning.access import AccessContext
from copima.storage.mirror import Mirror
from copima.storage.state import StreamView
from copima.streams import StreamKey

MAX_VIEWS = 8
# A note updates its thread's updatedAt only if that is a minute old (app/models/concerns/throttled_touch.rb), and a
# transaction can commit well after its timestamp.
WATERMARK_MARGIN_SECONDS = 300


class CrawlInfo(Struct, frozen=True):
    """The values that are constant for a whole crawl, including its resumed runs."""

    number: int
    # The account and its token, without the role and filters of a particular stream.
    access: AccessContext
    # The server's time at the start, less a margin. The next sync requests every change after it.
    watermark: float
    # The server's clock minus the local clock, in seconds.
    clock_offset: int
    # For a sync, the age in seconds at which a stream is listed in full again. None lists every stream in full.
    max_refresh_age: float | None = None
    # The crawl uses the areas that an earlier one has discovered.
    reuses_discovery: bool = False


class ViewMasks(NamedTuple):
    # The active view's bit, and the bits of all views whose rows it returns too.
    own: int = 0
    included: int = 0


def get_view_masks(mirror: Mirror, key: StreamKey) -> ViewMasks:
    state = mirror.state
    if not (stream := state.find_stream(*key)) or not stream.views:
        return ViewMasks()
    context = state.get_context(stream.views[-1])
    included = sum(view.bit for view in stream.views if context.includes(state.get_context(view)))
    return ViewMasks(stream.views[-1].bit, included)


def activate_view(mirror: Mirror, key: StreamKey, context: AccessContext) -> None:
    """Activate the view of `context`, creating it if necessary. Save the state before records are written."""
    state = mirror.state
    stream = state.get_stream(*key)
    if view := state.find_view(stream, context):
        stream.set_view(view)
        return
    if len(stream.views) >= MAX_VIEWS:  # the records that only the oldest view returned become unverified
        mirror.index.clear_bit(key, stream.views[0].bit)
        mirror.index.commit()
        stream.views = stream.views[1:]
    used_bits = {view.bit for view in stream.views}
    bit = next(1 << n for n in range(MAX_VIEWS) if 1 << n not in used_bits)
    context_id = state.get_context_id(context)
    stream.set_view(
        StreamView(context_id, bit=bit, is_current=False, evidence="unknown" if stream.file.size else "all")
    )
