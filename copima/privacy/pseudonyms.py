"""Derives pseudonyms from the key. Users join data across releases by them, so their values must never change."""

import hmac
import re
from functools import lru_cache

# Ids have 48 bits, so they are exact in readers that hold numbers as doubles.
HALF_ID_BITS, FEISTEL_ROUND_COUNT = 24, 8
CACHE_SIZE = 100_000
EMAIL_DOMAIN = "@pseudonym.invalid"
NAME_PSEUDONYM = "(?:user-|Person )[0-9a-f]{16}"
PSEUDONYM = re.compile(
    rf"(?:user-|Person |avatar-|text-|ip-|id-)[0-9a-f]{{16}}|[0-9a-f]{{16}}{re.escape(EMAIL_DOMAIN)}"
)
# No Git ref can contain a tilde.
KEY_SUFFIX = re.compile(r"~[0-9a-f]{12}\Z")


class PseudonymGenerator:
    """Derives pseudonyms. Letter case and surrounding whitespace do not affect a pseudonym."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._get_digest = lru_cache(CACHE_SIZE)(self.compute_digest)
        self.permute_id = lru_cache(CACHE_SIZE)(self._permute_id)
        self.fingerprint = self.compute_digest("fingerprint", "")

    def compute_digest(self, kind: str, text: str) -> str:
        return hmac.digest(self._key, f"{kind}\0{text.strip().casefold()}".encode(), "sha256")[:8].hex()

    def hash_username(self, username: str) -> str:
        return f"user-{self._get_digest('username', username)}"

    def hash_name(self, name: str) -> str:
        return f"Person {self._get_digest('name', name)}"

    def hash_email(self, address: str) -> str:
        return self._get_digest("email", address) + EMAIL_DOMAIN

    def hash_value(self, kind: str, text: str) -> str:
        return f"{kind}-{self._get_digest(kind, text)}"

    def create_key_suffix(self, real_key: str) -> str:
        """Return a suffix that distinguishes `real_key` from other spellings that have the same pseudonym."""
        return f"~{self.compute_digest('key', real_key.encode().hex())[:12]}"

    def _permute_id(self, number: int, is_inverse: bool = False) -> int:
        """Apply a Feistel permutation. No two ids collide, and a crawl can request a user by the stored id."""
        left, right = divmod(number % (1 << 2 * HALF_ID_BITS), 1 << HALF_ID_BITS)
        for index in reversed(range(FEISTEL_ROUND_COUNT)) if is_inverse else range(FEISTEL_ROUND_COUNT):
            left, right = right, left ^ int(self.compute_digest("id", f"{index} {right}")[: HALF_ID_BITS // 4], 16)
        return right << HALF_ID_BITS | left
