"""What a lane decides about each frame that it receives."""

from enum import IntEnum


class Verdict(IntEnum):
    """The drops are tested in this order; OVERFLOW may stand in for any other verdict."""

    REQUEST = 0
    """Passed to the responder: every opcode from 0xC0 to 0xDF that is not a response."""
    RESPONSE = 1
    """Passed to the requestor: ACK, SACK, NACK or endpoint response."""
    OVERFLOW = 2
    """The lane had no room."""
    MAC_ERROR = 3
    """`tuser` was set on the last beat."""
    RUNT = 4
    """Shorter than MIN_FRAME."""
    OVERSIZE = 5
    """Longer than MAX_FRAME."""
    FOREIGN = 6
    """Not MRC for this NIC. Header bytes past the end of the frame read as zero.

    MRC for this NIC is: our MAC; at most one VLAN tag (0x8100); optionally an outer IPv6 header,
    to any address, with next header 41, 4 or 43, the last followed by one SRH (one or two
    segments, type 4, none left, next header 41 or 4); IPv6 with next header 17, or IPv4 with
    protocol 17, no options and no fragmenting; the right version in each IP header; our address;
    our UDP port; an opcode from 0xC0 to 0xDF; transport version 0; our P_Key.
    """
    MALFORMED = 7
    """The IP length runs past the frame, or what follows the IP header is not a multiple of four
    bytes or is too short for the opcode's headers, a write's pad and the iCRC.

    A trimmed packet (a write or reliability probe whose outermost DSCP is one of the two trimmed
    values) is malformed only if the frame ends within the BTH, or 8 bytes after a probe's.
    """
    ICRC = 8
    """Wrong iCRC. A trimmed packet's is not checked."""
    NO_BUFFER = 9
    """In place of REQUEST: a write passed on without its payload, for which there was no room."""
    SLOW = 10
    """In place of FOREIGN once the slow path is open, for a frame to our MAC address or a group."""
    NO_SLOT = 11
    """In place of SLOW: the host's ring was full, or the lane's buffer half full."""
