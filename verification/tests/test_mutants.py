"""The names of mutants, and the proofs that some change nothing, on a design of a few lines."""

import json

from verification import mutants, mutation

DESIGN = """\
// Source: MrcNic in mrc_rtl/nic.py
module mrc_nic(input clk, input write, input [3:0] a, input [3:0] b, output reg [3:0] sum,
               output [3:0] found{ports});
  reg [3:0] rows [15:0];
  wire [3:0] twice = a & (a | b);
  assign found = rows[b];
  always @(posedge clk) begin
    sum <= sum + twice;
    if (write) rows[a] <= b ^ sum;
  end
  {more}
endmodule
"""


def drawn(folder, seed, ports="", more=""):
    (folder / "export.v").write_text(DESIGN.format(ports=ports, more=more))
    return mutants.make(folder / "export.v", 100, seed, folder)[1]


def test_names_outlast_an_edit_elsewhere(tmp_path):
    before = {mutant.name for mutant in drawn(tmp_path, 1)}
    edited = drawn(tmp_path, 1, ", output [3:0] less", "assign less = a - b;")
    assert before < {mutant.name for mutant in edited}
    assert any(name.startswith("nic.py mrc_nic: twice, or(a b) ") for name in before)


def test_a_fault_is_proved_harmless_only_if_it_is(tmp_path):
    found = [mutant for seed in range(12) for mutant in drawn(tmp_path, seed) if not mutant.dead]
    absorbed = [m.proved for m in found if "or(a b) B[" in m.name]
    assert absorbed and all(absorbed)
    for signal in ("sum, add(", "rows, xor("):
        inverted = [m.proved for m in found if signal in m.name and m.name.endswith(" inv")]
        assert not any(inverted)
    assert sum(not m.proved for m in found) > len(found) / 2


def test_stored_results_of_release_1_keep_their_reasons(tmp_path):
    def met(name):
        rows = [{"name": name, "block": "bank", "fate": "unseen", "why": ""}]
        rows += [{"name": "0 bank Y[0] inv", "block": "bank", "fate": "caught", "why": ""}]
        (tmp_path / mutation.RESULTS).write_text(json.dumps({"design": "", "mutants": rows}))
        return mutation.report(mutation.load(tmp_path))

    assert met("3 bank A[11] const1")
    assert not met("3 bank A[12] const1")
