"""The loop that serves clients, and lets the NICs' time pass in between."""

from __future__ import annotations

import math
import resource
import selectors
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from mrc_driver import PortsChanged, registers
from mrc_driver.served.line import is_own
from mrc_sim.live.client import Client, Gone, Opened
from mrc_sim.live.listener import listening
from mrc_sim.live.station import Demand, Station, World

MOST_CLIENTS = 4096
_PENDING_S = 0.1
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Server:
    def __init__(self, world: World, announce: Callable[[str], None]) -> None:
        self._world, self._announce = world, announce
        self._selector = selectors.DefaultSelector()
        self._clients: dict[Client, None] = {}
        self._ports = {station: _ports_up(station) for station in world.stations}
        self._ending = False

    def serve(self, path: Path) -> None:
        """Until a signal ends it. Then every client is gone."""
        # Each ring is an open file.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        with ExitStack() as stack:
            stack.callback(self._selector.close)
            stack.callback(self._hang_up)
            signals = stack.enter_context(_signals())
            listener = stack.enter_context(listening(path))
            self._watch(signals.fileno(), self._end)
            self._watch(listener.fileno(), partial(self._accept, listener))
            for file, on_readable in self._world.files.items():
                self._watch(file, on_readable)
            last = len(self._world.stations) - 1
            self._announce(f"Serving mrc0{f' to mrc{last}' * bool(last)} at {path}")
            while not self._ending:
                self._turn()
            for client in list(self._clients):
                self._drop(client)

    def _turn(self) -> None:
        self._tend()
        sleep_s = self._world.step(self._demand())
        if any(client.waiting for client in self._clients):
            sleep_s = min(_PENDING_S, math.inf if sleep_s is None else sleep_s)
        for key, _ in self._selector.select(sleep_s):
            key.data()

    def _watch(self, file: int, on_readable: Callable[[], None]) -> None:
        self._selector.register(file, selectors.EVENT_READ, on_readable)

    def _end(self) -> None:
        self._ending = True

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            connection, _ = listener.accept()
            if not is_own(connection) or len(self._clients) >= MOST_CLIENTS:
                return connection.close()
            client = Client(connection, self._world)
            self._clients[client] = None
            self._watch(connection.fileno(), partial(self._for_client, client, client.read))
        return None

    def _for_client(self, client: Client, action: Callable[[], None]) -> None:
        try:
            action()
        except Gone as gone:
            if gone.args:
                self._announce(f"Dropped a client: {gone}")
            self._drop(client)

    def _drop(self, client: Client) -> None:
        self._selector.unregister(client.connection)
        del self._clients[client]
        client.close()

    def _hang_up(self) -> None:
        """After a mismatch the NICs cannot be tidied, but no client may be left waiting."""
        for client in self._clients:
            client.connection.close()
            if client.opened:
                client.opened.rings.close()
                for channel in client.opened.held.channels.values():
                    channel.close()

    def _opened(self) -> list[Opened]:
        return [client.opened for client in self._clients if client.opened]

    def _tend(self) -> None:
        everyone = self._opened()
        for station in self._world.stations:
            for event in station.nic.poll_events():
                qp = getattr(event, "qp", None)
                for opened in everyone:
                    if opened.held.station is station and (qp is None or qp in opened.held.qps):
                        opened.rings.hear(event, self._ports[station])
                        opened.driver.hear(event)
                if isinstance(event, PortsChanged) and event.peer is None:
                    self._ports[station] = event.ports
        for opened in everyone:
            opened.rings.tend()
            opened.driver.tend()
        for client in [client for client in self._clients if client.waiting]:
            self._for_client(client, client.ask_again)

    def _demand(self) -> Demand:
        everyone = self._opened()
        return Demand(
            working=any(opened.driver.sleeping or opened.held.working for opened in everyone),
            connected=any(opened.held.connected for opened in everyone),
            due_us=min((opened.driver.due_us for opened in everyone), default=math.inf),
            awaited=[
                held.cq
                for opened in everyone
                for held in opened.held.cqs.values()
                if (held.armed and not held.cq.unreleased)
                or (not held.lent and opened.driver.waiting)
            ],
        )


def _ports_up(station: Station) -> frozenset[int]:
    links = station.nic.control.get(registers.LINK)
    return frozenset(n + 1 for n in range(station.nic.config.planes) if links >> n & 1)


@contextmanager
def _signals() -> Iterator[socket.socket]:
    """A socket that can be read once the user wants an end, so that no step is cut short."""
    ours, theirs = socket.socketpair()
    with ours, theirs, ExitStack() as stack:
        theirs.setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(theirs.fileno()))
        for number in _ENDING:
            # Under nohup a closed terminal is no reason to end.
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield ours
