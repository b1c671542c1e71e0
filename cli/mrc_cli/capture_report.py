"""What `mrc check` prints. Plain lines, since there may be millions."""

from __future__ import annotations

from mrc_sim.captures import Report

_VERDICTS = {"ok": "OK", "violations": "FAILED", "inconclusive": "INCONCLUSIVE"}


def _counted(count: int, what: str) -> str:
    return f"{count:,} {what}{'' if count == 1 else 's'}"


def show_report(report: Report) -> None:
    for qp in report.qps:
        sender = qp.requestor + ("" if qp.requestor_qp is None else f" QP {qp.requestor_qp}")
        print(
            f"{sender} > {qp.responder} QP {qp.responder_qp}\n"
            f"  writes      {qp.packets:,} packets, {qp.payload_bytes:,} bytes;"
            f" {qp.marked:,} marked, {qp.trimmed:,} trimmed\n"
            f"  spray       {qp.evs:,} EVs; the busiest has {qp.busiest_ev_share:.1%}\n"
            f"  reordering  {qp.reordered:,} packets late, by up to {qp.reorder_depth:,} PSNs\n"
            f"  resends     {qp.resends:,}; {qp.duplicates:,} duplicates, {qp.probes:,} probes\n"
            f"  replies     {qp.sacks:,} SACKs, {qp.acks:,} ACKs, {qp.nacks:,} NACKs"
        )
    for found in report.violations():
        print(f"frame {found.frame}: {found.rule} (clause {found.clause}): {found.text}")
    for note in report.notes:
        print(f"Note: {note}")
    print(
        f"{_VERDICTS[report.verdict]}: {_counted(report.frames, 'frame')},"
        f" {report.mrc_frames:,} of them MRC, {_counted(len(report.qps), 'QP')},"
        f" {_counted(report.violation_count, 'violation')}"
    )
