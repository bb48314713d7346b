"""The client's side of a fetch over smart HTTP, in version 0 of the protocol (gitprotocol-http, gitprotocol-pack).

It takes two requests, where version 2 takes three: one lists the refs, and one returns a pack.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from copima.git.program import GitError

ADVERTISEMENT_PATH, UPLOAD_PACK_PATH = "info/refs?service=git-upload-pack", "git-upload-pack"
UPLOAD_PACK_HEADERS = {
    "Content-Type": "application/x-git-upload-pack-request",
    "Accept": "application/x-git-upload-pack-result",
}
# Without thin-pack, the pack is self-contained. The side band carries errors, and keeps an idle connection open.
REQUESTED_CAPABILITIES = ("side-band-64k", "ofs-delta", "no-progress")
PACK_BAND, ERROR_BAND = b"\1", b"\3"
REF_LINE = re.compile(r"([0-9a-f]{40}|[0-9a-f]{64}) (\S+)", re.ASCII)
# The rules of git-check-ref-format.
INVALID_REF_NAME = re.compile(r"^(?!refs/)|[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|/\.|\.lock(/|$)|[/.]$")


@dataclass
class Advertisement:
    # Object ids by ref name.
    refs: dict[str, str] = field(default_factory=dict)
    # The ref that HEAD points to, if that exists.
    head: str | None = None
    capabilities: tuple[str, ...] = ()

    @property
    def object_format(self) -> str:
        return "sha256" if "object-format=sha256" in self.capabilities else "sha1"


def _iterate_packets(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the payload of each pkt-line up to the next flush packet."""
    while (header := file.read(4)) != b"0000":
        size = int(header, 16) - 4 if re.fullmatch(rb"[0-9a-fA-F]{4}", header) else -1
        if size < 0 or len(payload := file.read(size)) < size:
            raise GitError("the response is cut short, or is not in Git's protocol")
        if payload.startswith((b"ERR ", ERROR_BAND)):
            message = payload.removeprefix(b"ERR ").removeprefix(ERROR_BAND).decode(errors="replace").strip()
            raise GitError(f"the server reports: {message[:300]}")
        yield payload


def read_advertisement(path: Path, is_selected: Callable[[str], object]) -> Advertisement:
    """Parse the response to ADVERTISEMENT_PATH, and keep the refs whose names `is_selected` accepts."""
    result = Advertisement()
    with path.open("rb") as file:
        if [packet.strip() for packet in _iterate_packets(file)] != [b"# service=git-upload-pack"]:
            raise GitError("the response is not a list of refs")
        for packet in _iterate_packets(file):
            line, _, capabilities = packet.decode(errors="surrogateescape").removesuffix("\n").partition("\0")
            result.capabilities += tuple(capabilities.split(" ")) if capabilities else ()
            if (match := REF_LINE.fullmatch(line)) and is_selected(match[2]) and not INVALID_REF_NAME.search(match[2]):
                result.refs[match[2]] = match[1]
    heads = (each.removeprefix("symref=HEAD:") for each in result.capabilities if each.startswith("symref=HEAD:"))
    result.head = next((name for name in heads if name in result.refs), None)
    return result


def _encode_packet(line: str) -> bytes:
    return f"{len(line) + 5:04x}{line}\n".encode()


def build_pack_request(advertisement: Advertisement, wanted_ids: Iterable[str], stored_ids: Iterable[str]) -> bytes:
    """Return the body that requests everything reachable from `wanted_ids` but not from `stored_ids`."""
    requested = (*REQUESTED_CAPABILITIES, f"object-format={advertisement.object_format}")
    lines = [f"want {object_id}" for object_id in wanted_ids]
    lines[0] += "".join(f" {each}" for each in requested if each in advertisement.capabilities)
    haves = [f"have {object_id}" for object_id in stored_ids]
    return b"".join([*map(_encode_packet, lines), b"0000", *map(_encode_packet, [*haves, "done"])])


def extract_pack(path: Path) -> None:
    """Reduce the response in `path` to its pack. This is done in place, so it needs no further disk space."""
    with path.open("rb") as response, path.open("r+b") as pack:
        for packet in _iterate_packets(response):
            if packet.startswith(PACK_BAND):
                pack.write(packet[1:])
        pack.truncate()
