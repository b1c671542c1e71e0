"""Every proof, by name."""

from verification.formal import buses, library, requestor, responder
from verification.formal.solver import Proof

PROOFS: dict[str, Proof] = {
    proof.__name__: proof
    for proof in (
        *(requestor.window, responder.bitmap, responder.count, library.pool, requestor.denied),
        *(library.forwarding, responder.region, buses.bursts, buses.strobes, buses.handshakes),
    )
}
