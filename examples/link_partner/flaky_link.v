// A stand-in for your design: a link that marks every seventh frame from a to b as bad.
module flaky_link(
  input clk,
  input  [63:0] a_in_tdata,  input  [7:0] a_in_tkeep,  input  a_in_tvalid,  a_in_tlast,
  output [63:0] a_out_tdata, output [7:0] a_out_tkeep, output a_out_tvalid, a_out_tlast,
  input  [63:0] b_in_tdata,  input  [7:0] b_in_tkeep,  input  b_in_tvalid,  b_in_tlast,
  output [63:0] b_out_tdata, output [7:0] b_out_tkeep, output b_out_tvalid, b_out_tlast, b_out_tuser
);
  reg [2:0] frames = 0;
  always @(posedge clk) if (a_in_tvalid && a_in_tlast) frames <= frames == 6 ? 0 : frames + 1;

  assign {b_out_tdata, b_out_tkeep, b_out_tvalid, b_out_tlast} =
         {a_in_tdata, a_in_tkeep, a_in_tvalid, a_in_tlast};
  assign b_out_tuser = frames == 6;
  assign {a_out_tdata, a_out_tkeep, a_out_tvalid, a_out_tlast} =
         {b_in_tdata, b_in_tkeep, b_in_tvalid, b_in_tlast};
endmodule
