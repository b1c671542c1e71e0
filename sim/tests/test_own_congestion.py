"""A user's algorithm in the model's congestion-control slot."""

from mrc_golden.congestion.slot import Cause
from mrc_sim.engines.engine import Engine
from mrc_sim.runner import run_flows
from mrc_sim.scenario import parse_scenario

MTU = 1024


def run(algorithm, out, flows, **fabric):
    tables = {"nic": {"preset": "tiny", "mtu": MTU}, "fabric": fabric, "flow": flows}
    engine = Engine(parse_scenario({**tables, "limit_us": 50_000}))
    engine.congestion = algorithm
    result = run_flows(engine, lambda _: None, out=out, pcap=False)
    assert result.ok
    return result


def test_its_window_sets_the_rate_even_below_one_packet(tmp_path):
    def finish_us(cwnd):
        class Constant:
            def update(self, profile, feedback):
                return cwnd

        flow = {"src": 0, "dst": 1, "bytes": 100 * MTU}
        return run(Constant, tmp_path, [flow]).flows[0].finish_us

    assert finish_us(MTU // 8) > 4 * finish_us(MTU) > 16 * finish_us(8 * MTU)


def test_it_hears_of_marks_and_trims_and_brings_an_incast_through(tmp_path):
    heard = set()

    class Aimd:
        def update(self, profile, feedback):
            heard.update(name for name in ("ecn", "trimmed", "rtt") if getattr(feedback, name))
            if feedback.cause is Cause.START:
                self.cwnd = profile.cwnd
            elif feedback.ecn or feedback.lost:
                self.cwnd = max(self.cwnd - self.cwnd // 8, MTU)
            else:
                self.cwnd = min(self.cwnd + feedback.acked // 32, profile.cwnd)
            return self.cwnd

    flows = [{"src": src, "dst": 0, "bytes": 100 * MTU} for src in range(1, 9)]
    result = run(Aimd, tmp_path, flows, trimming=True)
    assert heard == {"ecn", "trimmed", "rtt"}
    assert result.fabric["trimmed"] and all(flow.completed == 1 for flow in result.flows)
