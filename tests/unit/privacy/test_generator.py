from hypothesis import given, settings
from hypothesis import strategies as st

from copima.privacy.pseudonyms import PseudonymGenerator

GENERATOR = PseudonymGenerator(b"a key for these tests")


def test_pseudonyms_equal_those_of_format_1():
    assert GENERATOR.fingerprint == "42387d174abf391a"
    assert GENERATOR.hash_username("Zq") == "user-c8777b11f9aeadd5"
    assert GENERATOR.hash_name(" Zq Name") == "Person 59878270132dd79a"
    assert GENERATOR.hash_email("zq@example.org") == "52efc0806969acae@pseudonym.invalid"
    assert GENERATOR.hash_value("ip", "203.0.113.9") == "ip-9c0a8311755f77f7"
    assert GENERATOR.permute_id(7) == 98785901341096


@settings(derandomize=True, max_examples=200)
@given(st.integers(0, 2**48 - 1))
def test_id_pseudonym_is_reversible_with_key(user_id):
    assert GENERATOR.permute_id(GENERATOR.permute_id(user_id), is_inverse=True) == user_id
