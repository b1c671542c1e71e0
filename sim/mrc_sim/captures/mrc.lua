-- A Wireshark dissector for MRC (Multipath Reliable Connection) 1.0.
-- Copy it to Wireshark's personal Lua plugins folder, or run `tshark -X lua_script:mrc.lua`.
-- It uses no bit operators, which differ between the Lua versions that Wireshark is built with.

local mrc = Proto("mrc", "Multipath Reliable Connection")

mrc.prefs.ports = Pref.range("UDP ports", "4791,4971", "Destination ports of MRC", 65535)
mrc.prefs.trimmed = Pref.uint("DSCP of trimmed packets", 44, "")
mrc.prefs.trimmed_lasthop = Pref.uint("DSCP of packets trimmed at the last hop", 46, "")
mrc.prefs.ev_swap = Pref.bool("Swap the EV's halves", false, "EV[31:16] is the source port")

local OPCODES = {
    [0xC6] = "Write First", [0xC7] = "Write Middle", [0xC8] = "Write Last",
    [0xC9] = "Write Last with Immediate", [0xCA] = "Write Only",
    [0xCB] = "Write Only with Immediate", [0xD1] = "ACK", [0xD8] = "Endpoint Request",
    [0xD9] = "Endpoint Response", [0xDC] = "SACK", [0xDD] = "NACK", [0xDE] = "Reliability Probe",
}
local SYNDROMES = {
    [0x1F] = "ACK", [0x61] = "NAK: invalid request", [0x62] = "NAK: remote access error",
    [0x63] = "NAK: remote operation error",
}
local REASONS = {
    [0x01] = "TRIMMED", [0x02] = "TRIMMED_LASTHOP", [0x06] = "NO_BITMAP", [0x07] = "NO_PKT_BUFFER",
    [0x0A] = "NO_RESOURCE", [0x0B] = "PSN_OOR_WINDOW", [0x19] = "UNEXP_EVENT",
}
local MARKS = {[0] = "None", [1] = "Skip once", [2] = "Always skip"}
local OPS = {[0] = "Port status", [1] = "EV probe"}
local HEX, PSNS = base.HEX, 0x1000000

local fields = {}

-- Each row: name, byte offset, bytes, and then any of base, names, mask and signed.
local function header(prefix, title, size, rows)
    for _, row in ipairs(rows) do
        local make = ProtoField[(row.signed and "int" or "uint") .. 8 * row[3]]
        local name = "mrc." .. prefix .. "." .. row[1]
        row.field = make(name, row[1], row.base or base.DEC, row.names, row.mask)
        fields[#fields + 1] = row.field
    end
    return {title = title, size = size, rows = rows}
end

local BTH = header("bth", "Base Transport Header", 12, {
    {"opcode", 0, 1, base = HEX, names = OPCODES}, {"se", 1, 1, mask = 0x80},
    {"m", 1, 1, mask = 0x40}, {"pad", 1, 1, mask = 0x30}, {"version", 1, 1, mask = 0x0F},
    {"p_key", 2, 2, base = HEX}, {"dest_qp", 5, 3}, {"ack_req", 8, 1, mask = 0x80},
    {"rtx", 8, 1, mask = 0x20}, {"ts", 8, 1, mask = 0x10}, {"psn", 9, 3},
})
local METH = header("meth", "Message Header", 4, {{"rqmsn", 0, 2}, {"msn", 2, 2}})
local TSETH = header("tseth", "Timestamp Header", 4, {
    {"tx_timestamp", 0, 2}, {"tsr", 2, 1, mask = 0x80}, {"ftype", 3, 1, mask = 0x0F},
})
local RETH = header("reth", "RDMA Header", 16, {
    {"va", 0, 8, base = HEX}, {"r_key", 8, 4, base = HEX}, {"dma_length", 12, 4},
})
local IMMDT = header("immdt", "Immediate Data", 4, {{"immdt", 0, 4, base = HEX}})
local AETH = header("aeth", "ACK Header", 4, {
    {"syndrome", 0, 1, base = HEX, names = SYNDROMES}, {"msn", 1, 3},
})
local SETH = header("seth", "SACK Header", 28, {
    {"m", 1, 1, mask = 0x60, names = MARKS}, {"pr", 1, 1, mask = 0x02},
    {"ack_psn_offset", 2, 2, signed = true}, {"entropy", 4, 4, base = HEX}, {"spdcid", 8, 2},
    {"dpdcid", 10, 2}, {"cack_psn", 13, 3}, {"cc_type", 16, 1, mask = 0xF0},
    {"cc_fl", 16, 1, mask = 0x0F}, {"mpr", 17, 1}, {"sack_offset", 18, 2, signed = true},
    {"sack_bitmap", 20, 8, base = HEX},
})
local CC_STATE = header("cc", "Congestion State", 8, {
    {"tx_timestamp", 0, 2}, {"ooo_count", 2, 2, mask = 0x7FFF}, {"restore_cwnd", 4, 1, mask = 0x80},
    {"rcv_cwnd_pen", 4, 1, mask = 0x7F}, {"rcvd_bytes", 5, 3},
})
local NETH = header("neth", "NACK Header", 20, {
    {"reason", 2, 1, base = HEX, names = REASONS}, {"vendor_info", 3, 1},
    {"entropy", 4, 4, base = HEX}, {"spdcid", 8, 2}, {"dpdcid", 10, 2}, {"nack_psn", 13, 3},
    {"cc_type", 16, 1, mask = 0xF0}, {"cc_fl", 16, 1, mask = 0x0F}, {"tx_timestamp", 18, 2},
})
local PETH = header("peth", "Probe Header", 12, {
    {"vendor_info", 3, 1}, {"probe_id", 4, 2}, {"spdcid", 8, 2}, {"dpdcid", 10, 2},
})
local ERTH = header("erth", "Endpoint Request Header", 12, {
    {"op", 1, 1, mask = 0x03, names = OPS}, {"vendor_info", 3, 1},
    {"port_status_mask", 4, 4, base = HEX},
})
local EETH = header("eeth", "Endpoint Response Header", 36, {
    {"op", 1, 1, mask = 0x0C, names = OPS}, {"tx_timestamp", 28, 2},
})
local CONTROL = {
    [0xD1] = {AETH}, [0xD8] = {ERTH, TSETH}, [0xD9] = {EETH}, [0xDC] = {SETH, CC_STATE},
    [0xDD] = {NETH}, [0xDE] = {PETH, TSETH},
}

local function field(made)
    fields[#fields + 1] = made
    return made
end

local EV = field(ProtoField.uint32("mrc.ev", "Entropy value", HEX))
local TRIMMED = field(ProtoField.bool("mrc.trimmed", "Trimmed"))
local ACK_PSN = field(ProtoField.uint24("mrc.seth.ack_psn", "PSN that caused it"))
local SACK_BASE = field(ProtoField.uint24("mrc.seth.sack_base", "PSN of the bitmap's bit 0"))
local PAYLOAD = field(ProtoField.bytes("mrc.payload", "Payload"))
local ICRC = field(ProtoField.uint32("mrc.icrc", "Invariant CRC", HEX))
mrc.fields = fields

local SHORT = ProtoExpert.new(
    "mrc.short", "Too short for its headers", expert.group.MALFORMED, expert.severity.ERROR)
local RESERVED = ProtoExpert.new(
    "mrc.reserved", "Reserved opcode", expert.group.PROTOCOL, expert.severity.WARN)
mrc.experts = {SHORT, RESERVED}

local ipv4_dscp, ipv6_dscp = Field.new("ip.dsfield.dscp"), Field.new("ipv6.tclass.dscp")
local flow_label = Field.new("ipv6.flow")
local roce = DissectorTable.get("udp.port"):get_dissector(4791)

local function is_trimmed()
    -- An outer header is always IPv6, and comes first.
    local dscp = ipv6_dscp() or ipv4_dscp()
    return dscp and (dscp.value == mrc.prefs.trimmed or dscp.value == mrc.prefs.trimmed_lasthop)
end

local function entropy(pinfo)
    local labels, label = {flow_label()}, 0
    if #labels > 0 and not ipv4_dscp() then label = labels[#labels].value % 0x10000 end
    if mrc.prefs.ev_swap then return pinfo.src_port * 0x10000 + label end
    return label * 0x10000 + pinfo.src_port
end

local function extensions(opcode, tvb)
    if opcode < 0xC6 or opcode > 0xCB then return CONTROL[opcode] or {} end
    local list = {METH}
    if tvb:len() > 8 and tvb(8, 1):bitfield(3, 1) == 1 then list[#list + 1] = TSETH end
    list[#list + 1] = RETH
    if opcode == 0xC9 or opcode == 0xCB then list[#list + 1] = IMMDT end
    return list
end

local function add_header(tree, layout, bytes)
    local subtree = tree:add(bytes, layout.title)
    for _, row in ipairs(layout.rows) do subtree:add(row.field, bytes(row[2], row[3])) end
    if layout == SETH then
        local cack = bytes(13, 3):uint()
        if bytes(1, 1):bitfield(6, 1) == 0 then
            subtree:add(ACK_PSN, bytes(2, 2), (cack + bytes(2, 2):int()) % PSNS):set_generated()
        end
        subtree:add(SACK_BASE, bytes(18, 2), (cack + bytes(18, 2):int()) % PSNS):set_generated()
    end
end

local function summary(opcode, tvb, trimmed)
    local text = OPCODES[opcode] or string.format("Opcode 0x%02x", opcode)
    if tvb:len() < BTH.size then return text end
    if opcode == 0xD1 and tvb:len() > 12 then text = SYNDROMES[tvb(12, 1):uint()] or text end
    text = string.format("%s QP=%d PSN=%d", text, tvb(5, 3):uint(), tvb(9, 3):uint())
    if opcode == 0xDD and tvb:len() > 14 then
        text = text .. " " .. (REASONS[tvb(14, 1):uint()] or "reserved reason")
    end
    if tvb(8, 1):bitfield(2, 1) == 1 then text = text .. " [rtx]" end
    return trimmed and text .. " [trimmed]" or text
end

-- `length` is that of the UDP payload on the wire, of which `tvb` may have less.
local function dissect(tvb, length, pinfo, root)
    if tvb:len() == 0 then return 0 end
    local opcode = tvb(0, 1):uint()
    if opcode < 0xC0 or opcode > 0xDF then return 0 end
    local write = opcode >= 0xC6 and opcode <= 0xCB
    local trimmed = (write or opcode == 0xDE) and is_trimmed()
    local tree = root:add(mrc, tvb())
    pinfo.cols.protocol = "MRC"
    pinfo.cols.info = summary(opcode, tvb, trimmed)
    tree:add(EV, entropy(pinfo)):set_generated()
    if trimmed then tree:add(TRIMMED, true):set_generated() end
    if not OPCODES[opcode] then tree:add_proto_expert_info(RESERVED) end

    local layouts, at, icrc_at = extensions(opcode, tvb), 0, length - 4
    for n = 0, #layouts do
        local layout = layouts[n] or BTH
        if not trimmed and at + layout.size > icrc_at then
            tree:add_proto_expert_info(SHORT)
            return tvb:len()
        end
        if at + layout.size > tvb:len() then return tvb:len() end
        add_header(tree, layout, tvb(at, layout.size))
        at = at + layout.size
    end
    if trimmed then return tvb:len() end
    local payload = math.min(icrc_at - tvb(1, 1):bitfield(2, 2), tvb:len()) - at
    if write and payload > 0 then tree:add(PAYLOAD, tvb(at, payload)) end
    if icrc_at + 4 <= tvb:len() then tree:add_le(ICRC, tvb(icrc_at, 4)) end
    return tvb:len()
end

function mrc.dissector(tvb, pinfo, root)
    local taken = dissect(tvb, tvb:reported_len(), pinfo, root)
    -- Plain RoCE shares the port.
    if taken == 0 and roce and pinfo.dst_port == 4791 then return roce:call(tvb, pinfo, root) end
    return taken
end

local ports = "4791,4971"
DissectorTable.get("udp.port"):add(ports, mrc)

function mrc.prefs_changed()
    local udp = DissectorTable.get("udp.port")
    if ports then udp:remove(ports, mrc) end
    ports = mrc.prefs.ports
    udp:add(ports, mrc)
end

-- Wireshark tries the lower port first, and an EV may be another protocol's port. Those frames
-- are dissected afterwards.
local rescue = Proto("mrc_late", "MRC on another protocol's source port")
local dissected, udp_payload = Field.new("mrc.ev"), Field.new("udp.payload")
local udp_length = Field.new("udp.length")

local function is_ours(port)
    for low, high in string.gmatch(ports, "(%d+)%-?(%d*)") do
        if port >= tonumber(low) and port <= (tonumber(high) or tonumber(low)) then return true end
    end
end

function rescue.dissector(_, pinfo, root)
    local payload = udp_payload()
    if payload and not dissected() and is_ours(pinfo.dst_port) then
        local length = math.min(udp_length().value - 8, payload.len + pinfo.len - pinfo.caplen)
        dissect(payload.range:tvb(), length, pinfo, root)
    end
end

register_postdissector(rescue)
