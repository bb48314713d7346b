"""Hashes the ref names that the state stores to compare tips. After a purge, digests replace the names."""

from pathlib import Path

from msgspec.structs import replace

from copima.planning.saved import Sealer
from copima.privacy.purge.log import compute_digest, read_purges
from copima.storage.state import MirrorState

DIGEST_PREFIX = "purged-"


class _HashingSealer:
    fingerprint: str | None = None

    def seal(self, text: str) -> str:
        return text if text.startswith(DIGEST_PREFIX) else DIGEST_PREFIX + compute_digest(text)

    def unseal(self, text: str) -> str:
        return text


def select_ref_sealer(root: Path, sealer: Sealer) -> Sealer:
    """Return a hashing sealer after a purge, or else `sealer`. A pseudonymized mirror already encrypts ref names."""
    has_purges = any(not purge.is_history_only for purge in read_purges(root)[0])
    return _HashingSealer() if has_purges and not sealer.fingerprint else sealer


def hash_ref_names(state: MirrorState) -> None:
    seal = _HashingSealer().seal
    for area in () if state.header.pseudonym_fingerprint else (*state.areas.values(), *state.removed_areas):
        for stream in area.streams.values():
            for view in stream.views:
                if tips := view.metadata.ref_tips:
                    metadata = replace(view.metadata, ref_tips={seal(name): tip for name, tip in tips.items()})
                    stream.views = tuple(replace(v, metadata=metadata) if v is view else v for v in stream.views)
