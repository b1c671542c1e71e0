"""One QP's messages: keeping its ring full, and checking each completion and its data."""

from __future__ import annotations

from collections import deque

from mrc_driver import Completion, CompletionOp, Status
from mrc_driver.rings import MAX_RING
from mrc_sim.errors import Violation
from mrc_sim.result import UNFINISHED
from mrc_sim.scenario.places import DEEPEST_RING
from mrc_sim.traffic.buffers import Arena, Pattern
from mrc_sim.traffic.connection import Request
from mrc_sim.traffic.tally import FlowTally

_LISTS_PER_RING = 16


class Stream:
    """The messages of one QP. Message N uses place N modulo `places`.

    `sharers` is the number of QPs at the busier of its two hosts.
    """

    def __init__(
        self,
        flow: FlowTally,
        pattern: Pattern,
        sources: Arena,
        targets: Arena,
        places: int,
        sharers: int,
    ) -> None:
        self._flow, self._run, self._pattern = flow, flow.run, pattern
        self._spec = spec = flow.spec
        self._places = [
            (sources.take(spec.bytes, spec.src_offset), targets.take(spec.bytes, spec.dst_offset))
            for _ in range(places)
        ]
        self._posted = self._answered = self._succeeded = self._received = 0
        self._immediate = spec.op == "write_imm"
        self._ended = False
        self._posted_us: deque[float] = deque()
        self._before: Stream | None = None
        self._after: Stream | None = None

        # Twice this many receives for each of a host's QPs must fit one completion ring.
        self._depth = min(places, DEEPEST_RING, MAX_RING // 2 // sharers)
        self._connection = flow.run.network.open_connection(
            Request(spec, self._depth, sharers, flow.meter, self._sent, self._receive_completed)
        )
        flow.qp_numbers.append(self._connection.number)

    def follow(self, before: Stream) -> None:
        """Send message N + 1 only when that stream's message N has arrived."""
        self._before, before._after = before, self

    def post(self) -> None:
        if self._run.stopped or self._ended or self._succeeded < self._answered:
            return
        ready = self._before._received + 1 if self._before else self._spec.count
        limit = min(self._spec.count, ready, self._answered + self._depth)
        # As programs do, refill a deep ring in lists, with one doorbell for each.
        if limit < min(self._spec.count, ready, self._posted + self._depth // _LISTS_PER_RING):
            return
        while self._posted < limit:
            number = self._posted
            source, target = self._places[number % len(self._places)]
            self._pattern.fill(source.memory, source.address, source.length)
            target.clear()
            self._posted += 1
            self._posted_us.append(self._run.network.now_us)
            self._connection.write(number, source, target, more=self._posted < limit)

    def check_places(self) -> None:
        for number in range(max(0, self._posted - len(self._places)), self._posted):
            self._check(number, whole=number < self._succeeded)

    def _check(self, number: int, whole: bool = True) -> None:
        source, target = self._places[number % len(self._places)]
        if wrong := target.difference_from(source) if whole else target.damaged_guard():
            self._flow.wrong_data(f"message {number} of QP {self._connection.number}: {wrong}")

    def _sent(self, completion: Completion) -> None:
        flow = self._flow
        if self._run.stopped:
            return
        self._expect(completion, CompletionOp.WRITE, self._answered)
        self._answered += 1
        if completion.status is Status.SUCCESS:
            if self._succeeded != completion.wr_id:
                raise Violation(f"{flow.label}: {completion} follows a failed completion")
            self._check(completion.wr_id)
            self._succeeded += 1
            flow.completed += 1
            elapsed_us = self._run.network.now_us - self._posted_us.popleft()
            self._run.durations_us.append(elapsed_us)
            self.post()
        else:
            flow.failure = flow.failure or completion.status.name
            flow.flushed += completion.status is Status.WR_FLUSH_ERR
        self._end_if_done()

    def _receive_completed(self, completion: Completion) -> None:
        if self._run.stopped or completion.status is not Status.SUCCESS:
            return
        number, spec = self._received, self._spec
        self._expect(completion, CompletionOp.RECEIVE, number)
        if (completion.immediate, completion.length) != (number, spec.bytes):
            self._flow.wrong_data(f"receive {number} completed as {completion}")
        # Once the sender has completed, the place is checked and may be in use again.
        if number >= self._answered:
            self._check(number)
        self._received += 1
        if self._received == spec.count:
            self._flow.stream_received()
        if self._after:
            self._after.post()
        self._end_if_done()

    def _end_if_done(self) -> None:
        # A failure leaves the rest of a ring with nothing to wait for.
        stream: Stream | None = self
        while stream and stream._done():
            stream._ended = True
            if stream._succeeded < stream._spec.count:
                stream._flow.failure = stream._flow.failure or UNFINISHED
            stream._flow.stream_ended()
            stream = stream._after

    def _done(self) -> bool:
        if self._ended or self._answered < self._posted:
            return False
        if self._succeeded < self._answered:
            return True
        if self._immediate and self._received < self._succeeded:
            return False
        return self._posted == self._spec.count or bool(self._before and self._before._ended)

    def _expect(self, completion: Completion, op: CompletionOp, number: int) -> None:
        if (completion.op, completion.wr_id) != (op, number):
            raise Violation(
                f"{self._flow.label}: {op.value} {number} should complete next, not {completion}"
            )
