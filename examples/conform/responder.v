// A minimal MRC responder: IPv6, one QP, an MTU of 256 and a window of 128 packets. It takes
// Writes and reliability probes. It handles a whole frame in one cycle: brief, but not fast.
module responder (
    input clk, rst,
    input  [63:0] rx_tdata, input  [7:0] rx_tkeep, input  rx_tlast, rx_tvalid, output rx_tready,
    output [63:0] tx_tdata, output [7:0] tx_tkeep, output tx_tlast, tx_tvalid, input  tx_tready,
    // The QP: `start` loads `first_psn`, and the rest must then hold still.
    input start, input [23:0] first_psn, peer_qp, input [47:0] peer_mac, input [127:0] peer_ip,
    // Two regions. Region n has address n << 32 and key KEY + n. A length of 0 is none.
    input [11:0] length0, length1, input [1:0] writable,
    // The host's port to their memory.
    input host_write, input [11:0] host_address, input [63:0] host_in, output [63:0] host_out
);
  localparam [47:0] MAC = 48'h02_00_00_00_00_01;
  localparam [127:0] IP = {16'hfd00, 112'd1};
  localparam [31:0] KEY = 32'h5EC0;
  localparam [23:0] QP = 24'h11;
  localparam [15:0] UDP_PORT = 4791, P_KEY = 16'hFFFF;
  localparam [5:0] DSCP_TRIMMED = 44, DSCP_CONTROL = 48;
  localparam MTU = 256, LONGEST = 512;

  reg [7:0] memory[0:4095];
  reg [7:0] frame[0:LONGEST-1];  // the one coming in, and then each reply as it is made
  reg [63:0] queue[0:31];  // the replies' words, with their tlast and tkeep
  reg [8:0] ends[0:31];
  reg [4:0] head, tail, fill;
  integer size, n;

  // Bit n of a map is for PSN cack_psn + 1 + n.
  reg running;
  reg [23:0] cack_psn, msn;
  reg [127:0] arrived, ends_message;
  reg [14:0] ooo_count;
  reg [31:0] rcvd_bytes;

  assign rx_tready = !tx_tvalid;
  assign tx_tvalid = head != tail;
  assign tx_tdata = queue[head];
  assign {tx_tlast, tx_tkeep} = ends[head];
  genvar g;
  for (g = 0; g < 8; g = g + 1) assign host_out[8*g+:8] = memory[host_address+g];

  function [127:0] get(input integer at, bytes);
    integer i;
    begin
      get = 0;
      for (i = 0; i < bytes; i = i + 1) get = {get, frame[at+i]};
    end
  endfunction

  // Over the frame from its IP header up to `stop`, with ones for what a switch may change.
  function [31:0] icrc(input integer stop);
    integer i, b;
    reg [31:0] crc;
    begin
      crc = ~0;
      for (i = 6; i < stop; i = i + 1) begin
        if (i < 18 && i != 14 || i == 21 || i == 60 || i == 61 || i == 66) crc = crc ^ 8'hFF;
        else crc = crc ^ (frame[i] | (i == 14 ? 8'h0F : 8'h00));
        for (b = 0; b < 8; b = b + 1) crc = crc >> 1 ^ (crc[0] ? 32'hEDB88320 : 0);
      end
      icrc = ~{crc[7:0], crc[15:8], crc[23:16], crc[31:24]};
    end
  endfunction

  reg [7:0] opcode, flags, traffic;
  reg [23:0] psn, ahead;
  reg [31:0] entropy, key, dma_length;
  reg [15:0] stamp, udp_length;
  reg [63:0] address;
  integer stop, at, length;

  // `header` follows the BTH, and has so many `bytes`.
  task reply(input [7:0] kind, input [23:0] reply_psn, input [287:0] header, input integer bytes);
    reg [591:0] front;
    reg [31:0] crc;
    reg [15:0] total;
    integer i;
    begin
      total = 24 + bytes;
      front = {peer_mac, MAC, 16'h86DD, 4'd6, DSCP_CONTROL, 22'd0, total, 8'd17, 8'd64, IP, peer_ip,
               entropy[15:0], UDP_PORT, total, 16'd0,
               kind, 8'd0, P_KEY, 8'd0, peer_qp, flags & 8'h20, reply_psn};
      for (i = 0; i < 74; i = i + 1) frame[i] = front[591-8*i-:8];
      for (i = 0; i < bytes; i = i + 1) frame[74+i] = header[8*(bytes-1-i)+:8];
      crc = icrc(74 + bytes);
      {frame[74+bytes], frame[75+bytes], frame[76+bytes], frame[77+bytes]} = crc;
      for (i = 0; i < 78 + bytes; i = i + 1) begin
        queue[fill][8*(i%8)+:8] = frame[i];
        ends[fill] = {i == 77 + bytes, 8'hFF >> 7 - i % 8};
        if (i % 8 == 7 || i == 77 + bytes) fill = fill + 1;
      end
    end
  endtask

  task sack(input probe, input [15:0] offset);
    reg [23:0] units;
    begin
      units = rcvd_bytes + 255 >> 8;
      reply(8'hDC, cack_psn, {10'd0, &traffic[1:0], 3'd0, probe, 1'b0, offset, entropy,
                              peer_qp[15:0], QP[15:0], 8'd0, cack_psn, 16'd0, 16'd1, arrived[63:0],
                              stamp, 1'b0, ooo_count, 8'd0, units}, 36);
    end
  endtask

  task refuse(input [7:0] syndrome);
    begin
      reply(8'hD1, psn, {syndrome, msn}, 4);
      running = 0;
    end
  endtask

  task write;
    reg only, region;
    begin
      at = flags[4] ? 82 : 78;
      stamp = flags[4] ? get(78, 2) : 0;
      {address, key, dma_length} = get(at, 16);
      length = stop - 4 - frame[63][5:4] - (at + 16);
      only = opcode == 8'hCA;
      region = key[0];
      if (ahead > 24'h800000 || ahead < 128 && arrived[ahead])
        reply(8'hD1, cack_psn, {8'h1F, msn}, 4);
      else if (ahead >= 128);
      else if (!(opcode == 8'hC6 || opcode == 8'hC7 ? length == MTU : opcode == 8'hC8 ? length > 0 :
                 only && length == dma_length) || length > MTU || length > dma_length)
        refuse(8'h61);
      else if (key[31:1] != KEY[31:1] || !writable[region] || address[63:12] != region << 20 ||
               address[11:0] + length > (region ? length1 : length0))
        refuse(8'h62);
      else begin
        for (n = 0; n < length; n = n + 1) memory[{region, address[10:0]}+n] = frame[at+16+n];
        arrived[ahead] = 1;
        ends_message[ahead] = only || opcode == 8'hC8;
        rcvd_bytes = rcvd_bytes + udp_length + 40;
        for (ooo_count = ooo_count + 1; arrived[0]; ooo_count = ooo_count - 1) begin
          cack_psn = cack_psn + 1;
          msn = msn + ends_message[0];
          arrived = arrived >> 1;
          ends_message = ends_message >> 1;
        end
        sack(0, psn - cack_psn);
        if (ahead == 0) reply(8'hD1, cack_psn, {8'h1F, msn}, 4);
      end
    end
  endtask

  task receive;
    begin
      traffic = get(14, 2) >> 4;
      stop = 54 + get(18, 2);
      entropy = get(16, 2) << 16 | get(54, 2);
      udp_length = get(58, 2);
      opcode = frame[62];
      {flags, psn} = get(70, 4);
      ahead = psn - cack_psn - 1;
      if (running && stop >= 78 && stop <= size && size <= LONGEST && get(0, 6) == MAC &&
          get(12, 2) == 16'h86DD && frame[20] == 17 && get(38, 16) == IP &&
          get(56, 2) == UDP_PORT && opcode[7:5] == 3'b110 && frame[63][3:0] == 0 &&
          get(64, 2) == P_KEY && get(67, 3) == QP && traffic[7:2] != DSCP_TRIMMED)
        if (icrc(stop - 4) == get(stop - 4, 4)) begin
          stamp = get(86, 2);
          if (opcode == 8'hDE) sack(1, get(78, 2));
          else write;
        end
    end
  endtask

  always @(posedge clk) begin
    if (tx_tvalid && tx_tready) head <= head + 1;
    if (host_write) for (n = 0; n < 8; n = n + 1) memory[host_address+n] = host_in[8*n+:8];
    if (rx_tvalid && rx_tready) begin
      for (n = 0; n < 8; n = n + 1)
        if (rx_tkeep[n]) begin
          if (size < LONGEST) frame[size] = rx_tdata[8*n+:8];
          size = size + 1;
        end
      if (rx_tlast) begin
        receive;
        size = 0;
      end
    end
    if (start) begin
      {running, cack_psn} = {1'b1, first_psn - 24'd1};
      {msn, arrived, ends_message, ooo_count, rcvd_bytes} = 0;
    end
    if (rst) begin
      {running, size, fill} = 0;
      head <= 0;
    end
    tail <= fill;
  end
endmodule
