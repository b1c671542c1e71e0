import codecs
import re
from pathlib import Path

import pytest

from mrc_sim.scenario import (
    FabricSpec,
    Fault,
    Flow,
    Job,
    NicSpec,
    Scenario,
    ScenarioError,
    default_scenario,
    load_scenario,
)

FLOW = "[[flow]]\nsrc = 0\ndst = 1\nbytes = 100\n"
JOB = "[[job]]\nname = 'j'\nkind = 'all_to_all'\nbytes = 100\n"
FAULT = FLOW + "[[fault]]\ntarget = 'plane:0'\n"
MANUAL = (Path(__file__).parents[2] / "docs/reference/scenarios.md").read_text()


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "scenario.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_scenario(path)

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "add a [[flow]]"),
        ("seed = \n" + FLOW, "line 1"),
        (b"seed = 1\n# caf\xe9\n", "line 2 is not UTF-8"),
        ("[fabric]\nlos = 0.1\n" + FLOW, "fabric.los: unknown key; the nearest is 'loss'"),
        ("[nic]\nloss = 0.1\n" + FLOW, "belongs in the fabric table"),
        ("[[flow]]\nsrc = 0\ndst = 1\nbyte = 1", "the nearest is 'bytes'"),
        ("[[flow]]\nsrc = 0\ndst = 1", "flow[0].bytes: is missing"),
        ("[flow]\nsrc = 0", "must be written [[flow]]"),
        ("nic = 1\n" + FLOW, "nic: must be a table"),
        ("[fabric]\nloss = 2\n" + FLOW, "fabric.loss: must be less than or equal to 1, not 2"),
        ("[fabric]\nloss = nan\n" + FLOW, "fabric.loss: must be"),
        (FLOW + "count = true", "flow[0].count: must be a whole number, not true"),
        (FLOW.replace("100", str(2**31 + 1)), "flow[0].bytes: must be less than"),
        (FLOW.replace("100", str(2**31)) + "qps = 2", "the limit is 5 GiB"),
        (FLOW.replace("dst = 1", "dst = 0"), "must differ from src"),
        ("[fabric]\nhosts = 2\n" + FLOW.replace("dst = 1", "dst = 2"), "there is no host 2"),
        ("[nic]\nrtl_hosts = [2]\n" + FLOW, "nic.rtl_hosts: there is no host 2"),
        ("[nic]\npreset = 'huge'\n" + FLOW, "choose from tiny"),
        ("[nic]\nmtu = 1500\n" + FLOW, "nic.mtu: must be one of"),
        ("[fabric]\npfc = true\n" + FLOW, 'fabric.pfc: needs transport = "rc"'),
        ("[nic]\npreset = 'tiny'\nmpr = 256\n" + FLOW, "nic.mpr: preset tiny has at most 128"),
        ("[nic]\npreset = 'tiny'\nevs = 32\n" + FLOW, "nic.evs: preset tiny has at most 16"),
        (
            "[nic]\npreset = 'tiny'\n" + 2 * (FLOW + "qps = 9\n"),
            "flow[1].qps: host 0 would need 18",
        ),
        ("[fabric]\nhosts_per_t0 = 300\nt1_per_plane = 300\n" + FLOW, "512 ports"),
        (FLOW + "[[fault]]\ntarget = 't1:0'", "t1:PLANE:T1"),
        (FLOW + "[[fault]]\ntarget = 't1:0:4'", "there is no T1 4"),
        (FLOW + "[[fault]]\nkind = 'gray'\ntarget = 'plane:0'", "fault[0].loss: is needed"),
        (FAULT + "count = 2", "fault[0].period_us: is needed"),
        (FAULT + "period_us = 5\nfor_us = 1", "fault[0].count: is needed"),
        (FAULT + "period_us = 5\nfor_us = 5\ncount = 2", "less than period_us"),
        (JOB + "hosts = 1", "job[0].hosts: must have at least two"),
        (JOB + "hosts = 'all'", "job[0].hosts: must be a number of hosts"),
        (JOB + "hosts = [1, 2, 1]", "names host 1 more than once"),
        (JOB + "hosts = [1, 'x']", "job[0].hosts[1]: must be a whole number"),
        (JOB + "hosts = {last = 3}", "takes count"),
        (JOB + "hosts = {count = 3, step = 0}", "step from 1"),
        (JOB + "hosts = 99999999999", "there is no host 99999999998"),
        (JOB + "hosts = 131072", "the limit is 65536"),
        (JOB.replace("all_to_all", "permutation") + "hosts = 8193", "at most 8192 hosts"),
        (JOB.replace("100", str(2**32)) + "hosts = 2", "job[0].bytes: makes messages"),
        (JOB + "hosts = 2\ncount = 2000000000", "job[0].count: makes"),
        (JOB.replace("'j'", '"\\u001b[2J"') + "hosts = 2", "job[0].name: must be 1 to 64"),
        (2 * (JOB + "hosts = 2\n"), "job[1].name: an earlier job"),
        ("[fabric]\nhosts = 4\n" + JOB + "hosts = 5", "job[0].hosts: there is no host 4"),
        ("[nic]\npreset = 'tiny'\n" + JOB + "hosts = 10", "would need 17 QPs"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(load, text, message):
    with pytest.raises(ScenarioError) as caught:
        load(text)
    assert message in str(caught.value) and "\n" not in str(caught.value)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    for path in (tmp_path / "none.toml", tmp_path):
        with pytest.raises(ScenarioError, match="cannot read"):
            load_scenario(path)


def test_encodings_line_ends_and_letter_case_make_no_difference(load):
    text = '[nic]\npreset = "tiny"\ncc = "fixed"\n' + FLOW
    for variant in (
        codecs.BOM_UTF8 + text.encode(),
        text.replace("\n", "\r\n").encode("utf-16"),
        text.encode("utf-16-be"),
        text.replace("tiny", "Tiny").replace("fixed", "FIXED"),
    ):
        assert load(variant) == load(text)


def test_the_fabric_grows_to_hold_the_flows(load):
    fabric = load(FLOW.replace("dst = 1", "dst = 131071")).fabric
    assert (fabric.hosts, fabric.hosts_per_t0, fabric.t1_per_plane) == (131072, 256, 256)


def test_the_largest_message_is_allowed(load):
    assert load(FLOW.replace("100", str(2**31)) + "count = 100").flow[0].bytes == 2**31


def test_the_built_in_scenario_is_small_and_lossy():
    scenario = default_scenario()
    assert scenario.nic.preset == "tiny" and scenario.fabric.loss > 0


def test_the_manual_names_every_key_and_its_examples_load(load):
    for table in (Scenario, NicSpec, FabricSpec, Flow, Job, Fault):
        for key in table.model_fields:
            assert re.search(rf"`\[*{key}\]*`", MANUAL), key
    examples = re.findall(r"```toml\n(.*?)```", MANUAL, re.S)
    assert examples and all(load(example).flow_hosts for example in examples)
