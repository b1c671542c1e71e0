"""Every proof, by name."""

from functools import partial

from verification.formal import buses, contracts, library, requestor, responder
from verification.formal.solver import Proof

_OF_RESPONDER = (
    responder.bitmap,
    responder.count,
    responder.region,
    responder.stages,
    contracts.commit,
)

PROOFS: dict[str, Proof] = {
    proof.__name__: proof
    for proof in (
        *(requestor.window, requestor.denied, requestor.bank),
        *(library.pool, library.slots, library.forwarding),
        *(buses.bursts, buses.strobes, buses.handshakes),
    )
}
PROOFS["nscc"] = contracts.nscc
for _proof in _OF_RESPONDER:
    PROOFS[_proof.__name__] = _proof
    PROOFS[f"{_proof.__name__}_overlapped"] = partial(_proof, overlap=True)
