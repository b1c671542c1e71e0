// Behaviour of the ECP5 cells that the ECPIX-5 top level uses, as far as it uses them.
`timescale 1ns / 1ps

module EHXPLLL #(
    parameter CLKI_DIV = 1, CLKFB_DIV = 1, CLKOP_DIV = 1, CLKOS_DIV = 1,
    parameter CLKOP_CPHASE = 0, CLKOS_CPHASE = 0,
    parameter FEEDBK_PATH = "", CLKOP_ENABLE = "", CLKOS_ENABLE = ""
) (input CLKI, CLKFB, RST, STDBY, output reg CLKOP = 0, CLKOS = 0, LOCK = 0);
  // From 100 MHz, with CLKOP fed back.
  localparam real VCO_NS = 10.0 * CLKI_DIV / CLKFB_DIV / CLKOP_DIV;
  always #(VCO_NS * CLKOP_DIV / 2) CLKOP = !CLKOP;
  always #(VCO_NS * CLKOS_DIV / 2) CLKOS = !CLKOS;
  initial #200 LOCK = 1;
endmodule

module DELAYG #(parameter DEL_MODE = "", DEL_VALUE = 0) (input A, output Z);
  assign #(0.025 * DEL_VALUE) Z = A;
endmodule

module ODDRX1F (input SCLK, RST, D0, D1, output reg Q = 0);
  reg second = 0;
  always @(SCLK)
    if (SCLK) {second, Q} <= {D1, D0};
    else Q <= second;
endmodule

module IDDRX1F (input SCLK, RST, D, output reg Q0 = 0, Q1 = 0);
  reg first = 0, second = 0;
  always @(posedge SCLK) {first, Q0, Q1} <= {D, first, second};
  always @(negedge SCLK) second <= D;
endmodule
