// A bench with no cocotb: preset `tiny` with each port looped back, and the trace monitor.
//
//   mrc verilog --preset tiny --set trace=true --out .
//   mrc monitor --preset tiny --out .
//   python stimulus.py
//   iverilog -g2012 -o bench bench.v mrc_nic.v mrc_trace_monitor.v && vvp -n bench
//   mrc diff trace.jsonl

`timescale 1ns / 1ps

`define AXI_WIRES(p) \
  wire [63:0] p``awaddr, p``araddr, p``wdata, p``rdata; wire [7:0] p``awlen, p``arlen, p``wstrb; \
  wire p``awvalid, p``awready, p``wvalid, p``wready, p``wlast, p``bvalid, p``bready; \
  wire p``arvalid, p``arready, p``rvalid, p``rready, p``rlast; \
  wire [1:0] p``bresp = 0, p``rresp = 0; wire p``bid = 0, p``rid = 0; \
  wire [2:0] p``awsize, p``arsize, p``awprot, p``arprot; wire [1:0] p``awburst, p``arburst; \
  wire [3:0] p``awcache, p``arcache; wire p``awid, p``arid, p``awlock, p``arlock; \
  slave p``slave(clk, rst, p``awaddr, p``awvalid, p``awready, p``wdata, p``wstrb, p``wlast, \
    p``wvalid, p``wready, p``bvalid, p``bready, p``araddr, p``arlen, p``arvalid, p``arready, \
    p``rdata, p``rlast, p``rvalid, p``rready);

`define LOOP(tx, rx) \
  wire [63:0] tx``tdata; wire [7:0] tx``tkeep; wire tx``tuser, tx``tlast, tx``tvalid, rx``tready; \
  wire tx``tready = 1; \
  reg [63:0] rx``tdata = 0; reg [7:0] rx``tkeep = 0; reg rx``tuser = 0, rx``tlast = 0, rx``tvalid = 0; \
  always @(posedge clk) if (!rst) {rx``tdata, rx``tkeep, rx``tlast, rx``tvalid} \
    <= {tx``tdata, tx``tkeep, tx``tlast, tx``tvalid};

module bench;
  localparam MESSAGES = 4;
  localparam [47:0] LAST = ~48'd0;  // follows the last register write
  reg clk = 0, rst = 1;
  always #1 clk = !clk;

  reg [7:0] memory[0:131071];
  reg [47:0] writes[0:1023];
  reg [15:0] s_axil_awaddr = 0, s_axil_araddr = 0;
  reg [31:0] s_axil_wdata = 0;
  reg s_axil_awvalid = 0, s_axil_wvalid = 0, s_axil_arvalid = 0, writing = 0, reading = 0;
  wire [3:0] s_axil_wstrb = 15;
  wire [2:0] s_axil_awprot = 0, s_axil_arprot = 0;
  wire s_axil_bready = 1, s_axil_rready = 1;
  wire s_axil_awready, s_axil_wready, s_axil_bvalid, s_axil_arready, s_axil_rvalid, irq;
  wire [1:0] s_axil_bresp, s_axil_rresp;
  wire [1:0] link_up = 3;
  wire [31:0] s_axil_rdata;
  `AXI_WIRES(m_axi_ring_)
  `AXI_WIRES(m_axi_data0_)
  `AXI_WIRES(m_axi_data1_)
  `LOOP(m_axis_tx0_, s_axis_rx0_)
  `LOOP(m_axis_tx1_, s_axis_rx1_)
  wire [6:0] trace_valid;
  wire [3:0] trace_lane0, trace_lane1;
  wire [31:0] trace_command;
  wire [9:0] trace_ring;
  wire [232:0] trace_responder;
  wire [43:0] trace_commit;
  wire [331:0] trace_requestor;

  mrc_nic nic(.*);
  mrc_trace_monitor #(.FILE("trace.jsonl")) monitor(.*);

  integer n, written = 0, completions = 0;
  always @(posedge clk) if (!rst) begin
    if (s_axil_awready) s_axil_awvalid <= 0;
    if (s_axil_wready) s_axil_wvalid <= 0;
    if (s_axil_arready) s_axil_arvalid <= 0;
    if (s_axil_bvalid) {writing, written} <= {1'b0, written + 32'd1};
    if (!writing && writes[written] != LAST) begin
      {s_axil_awaddr, s_axil_wdata} <= writes[written];
      {s_axil_awvalid, s_axil_wvalid, writing} <= 3'b111;
    end
    if (completions == MESSAGES && !reading)  // the counter rx_requests
      {s_axil_araddr, s_axil_arvalid, reading} <= {16'h400, 2'b11};
    if (m_axi_ring_bvalid && m_axi_ring_bready) completions <= completions + 1;
  end

  initial begin
    $readmemh("memory.hex", memory);
    for (n = 0; n < 1024; n = n + 1) writes[n] = LAST;
    $readmemh("registers.hex", writes);
    repeat (4) @(negedge clk);
    rst = 0;
    wait (completions == MESSAGES);
    repeat (300) @(negedge clk);
    monitor.close(1);
    $finish;
  end

  initial begin
    repeat (4000) @(negedge clk);
    monitor.close(0);  // `mrc diff` may show why
    $fatal(1, "the writes did not complete");
  end
endmodule

// One burst at a time in each direction, with random waits.
module slave(
  input clk, rst,
  input [63:0] awaddr, input awvalid, output awready,
  input [63:0] wdata, input [7:0] wstrb, input wlast, wvalid, output wready,
  output reg bvalid = 0, input bready,
  input [63:0] araddr, input [7:0] arlen, input arvalid, output arready,
  output reg [63:0] rdata = 0, output reg rlast = 0, rvalid = 0, input rready
);
  reg [63:0] write_at, read_at;
  reg [8:0] beats = 0;
  reg writing = 0, awake = 0;
  integer n;
  assign awready = awake && !writing && !bvalid, wready = awake && writing;
  assign arready = awake && beats == 0;

  always @(posedge clk) if (!rst) begin
    awake <= $random % 4 != 0;
    if (awvalid && awready) {writing, write_at} <= {1'b1, awaddr & ~64'd7};
    if (wvalid && wready) begin
      for (n = 0; n < 8; n = n + 1) if (wstrb[n]) bench.memory[write_at + n] <= wdata[8 * n +: 8];
      {writing, bvalid, write_at} <= {!wlast, wlast, write_at + 64'd8};
    end
    if (bvalid && bready) bvalid <= 0;
    if (arvalid && arready) {beats, read_at} <= {arlen + 9'd1, araddr & ~64'd7};
    if (rready) rvalid <= 0;
    if (awake && beats != 0 && (!rvalid || rready)) begin
      for (n = 0; n < 8; n = n + 1) rdata[8 * n +: 8] <= bench.memory[read_at + n];
      {rvalid, rlast, beats, read_at} <= {1'b1, beats == 1, beats - 9'd1, read_at + 64'd8};
    end
  end
endmodule
