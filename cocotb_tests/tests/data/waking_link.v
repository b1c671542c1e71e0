// A link whose outputs mean nothing during reset.
`timescale 1ns / 1ps

module waking_link (
    input clk, rst,
    input [63:0] a_in_tdata, b_in_tdata, output [63:0] a_out_tdata, b_out_tdata,
    input [7:0] a_in_tkeep, b_in_tkeep, output [7:0] a_out_tkeep, b_out_tkeep,
    input a_in_tvalid, a_in_tlast, b_in_tvalid, b_in_tlast,
    output a_out_tvalid, a_out_tlast, b_out_tvalid, b_out_tlast
);
  assign {a_out_tdata, a_out_tkeep, a_out_tvalid, a_out_tlast} =
      rst ? 74'bx : {b_in_tdata, b_in_tkeep, b_in_tvalid, b_in_tlast};
  assign {b_out_tdata, b_out_tkeep, b_out_tvalid, b_out_tlast} =
      rst ? 74'bx : {a_in_tdata, a_in_tkeep, a_in_tvalid, a_in_tlast};
endmodule
