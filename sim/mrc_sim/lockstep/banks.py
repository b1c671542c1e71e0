"""The requestor's banks share its queues of inputs, and each takes its own in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from mrc_driver.config import FIRST_QP
from mrc_driver.trace import RequestorEvent
from mrc_golden.nic import Model


def bring_forward(model: Model, event: int, plane: int, context: int) -> None:
    """Put the oldest input for the bank of `context` at the head of the event's queue."""
    banks = model.config.bank_count
    queues, contexts = _inputs(model, event, plane)
    place = next((n for n, other in enumerate(contexts) if (other - context) % banks == 0), 0)
    if place and all(place < len(queue) for queue in queues):
        for queue in queues:
            queue.appendleft(queue[place])
            del queue[place + 1]


def _inputs(model: Model, event: int, plane: int) -> tuple[list[deque[Any]], Iterable[int]]:
    """The queues that the event takes from, and the context of each of their entries."""
    requestor = model.requestor
    match event:
        case RequestorEvent.WINDOW:
            return [requestor.windows], (context for context, _ in requestor.windows)
        case RequestorEvent.NOTE:
            return [model.shared.notes], (context for context, _ in model.shared.notes)
        case RequestorEvent.READ_FAULT:
            faults = requestor.read_faults[plane]
            return [faults], (packet.source_qp - FIRST_QP for packet in faults)
        case RequestorEvent.RESPONSE:
            responses = requestor.responses[plane]
            return [responses], (packet.dest_qp - FIRST_QP for packet in responses)
        case RequestorEvent.DOORBELL:
            return [requestor.doorbells], (doorbell["queue"] for doorbell in requestor.doorbells)
        case RequestorEvent.WQE:
            fetches = requestor.fetches
            return [fetches, requestor.ring_data], (qp.context for qp in fetches)
    return [], ()
