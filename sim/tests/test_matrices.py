"""htsim's connection matrices, and the triggers that they bring."""

import pytest

from mrc_sim.runner import simulate, simulate_rtl
from mrc_sim.scenario import ScenarioError, load_scenario

CHAIN = """\
Nodes 5
Connections 7
Triggers 3
# Two flows fire a barrier, and each of its two flows lets one more go.
0->1 id 1 start 0 size 30000 send_done_trigger 1
2->1 id 2 start 40 size 1000 send_done_trigger 1
1->2 id 3 trigger 1 size 2000 send_done_trigger 2
1->3 id 4 trigger 1 size 90000 send_done_trigger 2
3->0 id 5 trigger 2 size 100
2->0 id 6 trigger 2 size 100 recv_done_trigger 3
0->3 id 7 trigger 3 size 100
trigger id 1 barrier count 2
trigger id 2 multishot
trigger id 3 oneshot
"""


def load(tmp_path, text, *settings, encoding="utf-8"):
    (tmp_path / "m.cm").write_bytes(text.encode(encoding))
    return load_scenario(tmp_path / "m.cm", ["nic.preset=tiny", *settings])


@pytest.mark.parametrize("engine", ["golden", "rtl"])
def test_each_kind_of_trigger_starts_its_flows_at_the_right_moment(engine, tmp_path):
    scenario = load(tmp_path, CHAIN)
    result = (
        simulate_rtl(scenario, tmp_path, check=True)
        if engine == "rtl"
        else simulate(scenario, tmp_path)
    )
    one, two, three, four, five, six, seven = result.flows
    assert result.ok and scenario.fabric.hosts == 5 and (one.start_us, two.start_us) == (0, 40)
    assert one.finish_us < two.finish_us == three.start_us == four.start_us
    assert five.start_us == three.finish_us < four.finish_us == six.start_us
    assert six.start_us < seven.start_us < six.finish_us
    assert seven.goodput_gbps == pytest.approx(0.8 / (seven.finish_us - seven.start_us))


def test_a_flow_whose_trigger_is_never_fired_ends_the_run_and_says_so(tmp_path):
    down = 'fault=[{target="port:2:0"},{target="port:2:1"}]'
    scenario = load(tmp_path, CHAIN.replace("2->1", "1->2"), down)
    result = simulate(scenario, tmp_path)
    assert [flow.status for flow in result.flows[:3]] == ["SUCCESS", "RETRY_EXC_ERR", "UNFINISHED"]
    assert result.flows[2].why == "trigger 1 never started it"
    assert result.sim_time_us == result.flows[1].finish_us


def test_a_scenario_names_a_matrix_beside_it_however_that_was_saved(tmp_path):
    clean = load(tmp_path, CHAIN)
    messy = CHAIN.replace("\n", " \r\n").replace(" size ", "\tSIZE  ").replace("0->1", "0 -> 1")
    assert load(tmp_path, messy, encoding="utf-16") == clean
    (tmp_path / "s.toml").write_text('matrix = "m.cm"\nnic.preset = "tiny"\n')
    assert load_scenario(tmp_path / "s.toml") == clean


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("id 1 start", "id 1 prio 3 start", "line 5: `prio` is not modelled"),
        ("id 1 start", "id 1 msg 2 start", "line 5: `msg` is not modelled"),
        ("trigger id 3 oneshot", "failure switch_type AGG", "line 14: `failure` is not modelled"),
        ("size 30000", "size 0", "line 5: .* a flow without end is not modelled"),
        ("size 30000", "size", "line 5: size must be a whole number"),
        ("start 40", "start soon", "line 6: start must be a number of microseconds"),
        ("start 40", "", "line 6: it needs either a start or a trigger"),
        ("id 2 start", "id 1 start", "line 6: id 1 is used twice"),
        ("id 1 start", "id 1 colour 3 start", "unknown word 'colour'; there are start, size"),
        ("Connections 7", "Connections 8", "it says Connections 8, and has 7"),
        ("id 3 oneshot", "id 4 oneshot", "there is no trigger with the id 3"),
        ("count 2", "count 3", "only 2 flows fire trigger 1"),
        (" recv_done_trigger 3", "", "no flow fires trigger 3"),
        ("0->3", "0->5", "there is no host 5"),
    ],
)
def test_what_cannot_be_modelled_is_refused_by_name(old, new, words, tmp_path):
    with pytest.raises(ScenarioError, match=rf"m\.cm.*{words}"):
        load(tmp_path, CHAIN.replace(old, new))
