"""Byte layouts of the headers, big-endian."""

from struct import Struct

ETHER_IPV4, ETHER_IPV6, ETHER_VLAN = 0x0800, 0x86DD, 0x8100
NEXT_IPV4, NEXT_UDP, NEXT_IPV6, NEXT_SRH = 4, 17, 41, 43
ECN_CAPABLE, ECN_CE = 2, 3
ACK_REQ, RTX, TS = 0x80, 0x20, 0x10  # 6.2.2.1, 7.5.5.3: in the byte before the PSN

IPV4 = Struct(">BBHHHBBHII")
IPV6 = Struct(">IHBB16s16s")
SRH = Struct(">BBBB4x16s")
UDP_BTH = Struct(">HHH2xBBHII")  # 6.2.2.1; the last two are 0 | QP and flags | PSN
METH = Struct(">HH")  # 6.2.2.4
TSETH = Struct(">HH")  # 6.2.2.3
RETH = Struct(">QII")  # 6.2.2.2
IMMDT = Struct(">I")
AETH = Struct(">I")
SETH = Struct(">xBhIHHIxBhQHHI")  # 7.5.5.5, with the CC_STATE of 7.5.5.4
NETH = Struct(">2xBxIHHIBxH")  # 7.5.5.6
PETH = Struct(">4xH2xHH")  # 7.5.5.7, less its last word, which is laid out as a TSETH
ERTH = Struct(">xB2xI4x")  # 7.5.6.1, likewise
EETH = Struct(">xB26xH6x")  # 7.5.6.2
