"""`mrc conform`: black-box tests of any MRC design. These are the names that an adapter needs."""

from mrc_cocotb.conform.adapter import Adapter, Connection, Region

__all__ = ["Adapter", "Connection", "Region"]
