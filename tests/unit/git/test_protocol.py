import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from copima.git.program import GitError
from copima.git.protocol import extract_pack, read_advertisement

TIP = "a" * 40
SERVICE = b"001e# service=git-upload-pack\n0000"


def encode_packets(*payloads):
    return b"".join(b"%04x%s" % (len(payload) + 4, payload) for payload in payloads) + b"0000"


def test_read_advertisement_keeps_selected_refs_with_valid_names(tmp_path):
    names = ("heads/ü", "tags/v1^{}", "heads/../config", "heads/a.lock", "pipelines/1")
    lines = [f"{TIP} HEAD\0ofs-delta symref=HEAD:refs/heads/ü\n", *(f"{TIP} refs/{name}\n" for name in names)]
    (path := tmp_path / "response").write_bytes(SERVICE + encode_packets(*map(str.encode, lines)))
    advertisement = read_advertisement(path, lambda name: "pipelines" not in name)
    assert (advertisement.refs, advertisement.head) == ({"refs/heads/ü": TIP}, "refs/heads/ü")


@pytest.mark.parametrize("body", [b"", b"<html>", SERVICE, SERVICE + b"0040cut", SERVICE + encode_packets(b"ERR no")])
def test_read_advertisement_rejects_incomplete_response(tmp_path, body):
    (path := tmp_path / "response").write_bytes(body)
    with pytest.raises(GitError):
        read_advertisement(path, bool)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([b"\1", b"\2"]), st.binary(max_size=40), st.integers(0, 1500)), max_size=8))
def test_extract_pack_joins_data_band_in_place(tmp_path_factory, packets):
    path, payloads = tmp_path_factory.mktemp("pack") / "response", [band + data * n for band, data, n in packets]
    path.write_bytes(encode_packets(b"NAK\n", *payloads))
    extract_pack(path)
    assert path.read_bytes() == b"".join(payload[1:] for payload in payloads if payload[0] == 1)
