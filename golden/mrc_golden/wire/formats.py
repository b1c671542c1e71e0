"""Byte layouts of the headers, big-endian."""

from struct import Struct

ETHER_IPV4, ETHER_IPV6, ETHER_VLAN = 0x0800, 0x86DD, 0x8100
NEXT_IPV4, NEXT_UDP, NEXT_IPV6, NEXT_SRH = 4, 17, 41, 43
ECN_CAPABLE, ECN_CE = 2, 3
ACK_REQ, RTX, TS = 0x80, 0x20, 0x10

IPV4 = Struct(">BBHHHBBHII")
IPV6 = Struct(">IHBB16s16s")
SRH = Struct(">BBBB4x16s")
UDP_BTH = Struct(">HHH2xBBHII")  # the last two are 0 | QP and flags | PSN
METH = Struct(">HH")
TSETH = Struct(">HH")
RETH = Struct(">QII")
IMMDT = Struct(">I")
AETH = Struct(">I")
SETH = Struct(">xBhIHHIxBhQHHI")  # with CC_STATE
NETH = Struct(">2xBxIHHIBxH")
PETH = Struct(">4xH2xHH")  # these two end as a TSETH does
ERTH = Struct(">xB2xI4x")
EETH = Struct(">xB26xH6x")
