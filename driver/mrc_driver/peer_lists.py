"""The lists by which the NIC finds an SRv6 QP from its peer's address."""

from __future__ import annotations

from collections import OrderedDict, defaultdict

from mrc_driver.commands import Op, peer_list
from mrc_driver.device import Control
from mrc_driver.events import Ip


class PeerLists:
    """The NIC answers a peer's endpoint requests on the paths of the oldest such QP to it."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._lists: defaultdict[int, dict[Ip, OrderedDict[int, None]]] = defaultdict(dict)
        self._entries: defaultdict[int, dict[str, int]] = defaultdict(
            lambda: {"first": 0, "next": 0}
        )

    def add(self, ip: Ip, context: int) -> None:
        index = peer_list(self._control.config, int(ip))
        self._lists[index].setdefault(ip, OrderedDict())[context] = None
        self._write(index)

    def remove(self, ip: Ip, context: int) -> None:
        index = peer_list(self._control.config, int(ip))
        peers = self._lists[index]
        del peers[ip][context]
        if not peers[ip]:
            del peers[ip]
        self._write(index)

    def _write(self, index: int) -> None:
        """From the end of the list, so that the NIC never follows a link to a stale entry."""
        link = 0
        for contexts in reversed(self._lists[index].values()):
            context = next(iter(contexts))
            self._set(context, "next", link)
            link = context + 1
        self._set(index, "first", link)

    def _set(self, index: int, field: str, link: int) -> None:
        entry = self._entries[index]
        if entry[field] != link:
            entry[field] = link
            self._control.command(Op.SET_PEER, index, **entry)
