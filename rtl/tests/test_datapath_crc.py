"""The algebra behind the CRC logic, against zlib."""

import random
import zlib

import pytest

from mrc_rtl.datapath import crc


def from_zero(message: bytes) -> int:
    return zlib.crc32(message, 0xFFFFFFFF) ^ 0xFFFFFFFF


@pytest.mark.parametrize("multiple", crc.SPARSE_MULTIPLES)
def test_sparse_multiples_leave_no_remainder(multiple):
    assert from_zero(sum(1 << bit for bit in multiple).to_bytes(40, "little")) == 0


def test_advance_is_zlib_over_zeros_and_can_be_undone():
    message = random.Random(1).randbytes(9)
    assert crc.advance(from_zero(message), 40) == from_zero(message + bytes(5))
    assert crc.advance(from_zero(message + bytes(5)), -40) == from_zero(message)
