// The far ends of one NIC's buses: the host, its memory and the MACs.
//
// Each has `drive`, which sets the inputs that the next clock edge hands to the NIC, and `inward`
// and `outward`, which take the handshakes of the cycle after that edge.
#pragma once
#include <cmath>
#include <deque>
#include <stdexcept>
#include <utility>

#include "Vmrc_top.h"
#include "config.h"
#include "stalls.h"
#include "trace.h"

using Keep = std::remove_reference_t<decltype(Vmrc_top::m_axis_tx0_tkeep)>;
using Lanes = unsigned __int128;
constexpr Lanes ALL_LANES = ~Lanes(0) >> (128 - LANES);
constexpr int INCR = 1, PAGE_BYTES = 4096, WIRE_OVERHEAD = 24, RING = -1;
// Clearing the largest tables after reset takes some 16,000 cycles.
constexpr int64_t REGISTER_TIMEOUT_CYCLES = 100000;

Lanes lanes_of(const Keep& pins) {
    Lanes lanes = 0;
    std::memcpy(&lanes, &pins, sizeof pins);
    return lanes;
}

int count(Lanes lanes) { return __builtin_popcountll(lanes) + __builtin_popcountll(lanes >> 64); }

struct Violation : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// What Python must do at `due_ps`, followed by `length` bytes of data. See library.py.
struct Action {
    enum Kind : int64_t { READ, WRITE, FRAME, ANSWER, VIOLATION } kind;
    int64_t due_ps, nic, plane;
    uint64_t value, length;
};

struct Clock {
    int64_t period_ps, latency_ps;
    double ps_per_byte;
    int64_t cycle = -1, until = 0;
    std::string actions;

    int64_t now_ps() const { return cycle * period_ps; }
};

// What the buses of one NIC share.
struct Site {
    Clock& clock;
    int64_t nic;
    Trace trace;
    int64_t active = 0;  // the last cycle in which anything but a register access happened
    Stalls stalls;

    bool open(Gate& gate) { return gate.open(clock.cycle + 1, stalls); }

    void record(std::string_view kind, std::initializer_list<Value> values) {
        trace.record(clock.cycle, kind, values);
    }

    // The loop runs on until the first action is due, so that Python gets them in batches.
    void ask(Action::Kind kind, int64_t due_ps, int plane, uint64_t value, std::string_view data) {
        const Action action{kind, due_ps, nic, plane, value, data.size()};
        clock.actions.append(reinterpret_cast<const char*>(&action), sizeof action).append(data);
        clock.until = std::min(clock.until, (due_ps + clock.period_ps - 1) / clock.period_ps);
    }
};

// One register access at a time, in order.
struct Registers {
    struct Access {
        bool write;
        uint32_t offset, value;
    };
    Site& site;
    Vmrc_top& top;
    std::deque<Access> accesses;
    int64_t since = -1;  // when the first of them began, if it has
    bool address_taken = false, data_taken = false;
    Gate address_gate, data_gate, answer_gate;
    Offer written, read;

    void drive() {
        const bool addressing = top.s_axil_awvalid || top.s_axil_arvalid;
        const bool writing = top.s_axil_wvalid;
        top.s_axil_bready = top.s_axil_rready = accesses.empty() || site.open(answer_gate);
        top.s_axil_awvalid = top.s_axil_wvalid = top.s_axil_arvalid = 0;
        if (accesses.empty()) return;
        const Access& access = accesses.front();
        if (since < 0) since = site.clock.cycle + 1;
        if (site.clock.cycle - since > REGISTER_TIMEOUT_CYCLES)
            throw Violation("a register has not answered since cycle " + std::to_string(since));
        (access.write ? top.s_axil_awaddr : top.s_axil_araddr) = access.offset;
        (access.write ? top.s_axil_awvalid : top.s_axil_arvalid)
            = !address_taken && (addressing || site.open(address_gate));
        top.s_axil_wvalid = access.write && !data_taken && (writing || site.open(data_gate));
        top.s_axil_wdata = access.value;
        top.s_axil_wstrb = 0xF;
    }

    void inward() {
        const bool aw = top.s_axil_awvalid && top.s_axil_awready;
        const bool w = top.s_axil_wvalid && top.s_axil_wready;
        address_taken |= aw || (top.s_axil_arvalid && top.s_axil_arready);
        data_taken |= w;
        if ((aw || w) && address_taken && data_taken)
            site.record("reg_write", {{"addr", accesses[0].offset}, {"value", accesses[0].value}});
    }

    void outward() {
        const bool write = top.s_axil_bvalid;
        if (!written.kept(write, top.s_axil_bready, {})
            || !read.kept(top.s_axil_rvalid, top.s_axil_rready, {bytes_of(top.s_axil_rdata)}))
            throw Violation("s_axil changed its answer before ready");
        if (!write && !top.s_axil_rvalid) return;
        if (!address_taken || write != data_taken)
            throw Violation("s_axil answered with no request to answer");
        if (write ? top.s_axil_bresp : top.s_axil_rresp)
            throw Violation("s_axil answered with an error");
        if (!top.s_axil_bready) return;
        if (!write)
            site.record("reg_read", {{"addr", accesses[0].offset}, {"value", top.s_axil_rdata}});
        site.ask(Action::ANSWER, site.clock.now_ps(), 0, top.s_axil_rdata, {});
        accesses.pop_front();
        since = -1;
        address_taken = data_taken = false;
    }
};

// A pipelined AXI slave. Python touches host memory itself, one latency after each request.
struct Memory {
    struct AddressPins {
        QData& addr;
        CData &len, &size, &burst, &id, &valid, &ready;
        Offer offer;

        bool kept() { return offer.kept(valid, ready, {bytes_of(addr), bytes_of(len)}); }
    };
    struct Burst {
        uint64_t address, skipped, bytes;
        int64_t offered;
        CData id, response = 0;
        std::string data;
        size_t first = 0, strobed = 0;
    };
    Site& site;
    int plane;
    AddressPins ar, aw;
    void *rdata, *wdata;
    Keep& wstrb;
    CData &rid, &rresp, &rlast, &rvalid, &rready, &wlast, &wvalid, &wready;
    CData &bid, &bresp, &bvalid, &bready;
    std::deque<Burst> reads, addresses, bodies, writes;
    size_t reads_served = 0, writes_served = 0, read_at = 0;
    Burst body{};
    enum Channel { AR, R, AW, W, B };
    Gate gates[5];
    Offer beat;
    uint64_t answered = 0;  // the cycle of the latest write response
    bool r_offered = false, b_offered = false;

    void serve_read(std::string_view data, int response) {
        reads[reads_served].data = data;
        reads[reads_served++].response = response;
    }

    void serve_write(int response) { writes[writes_served++].response = response; }

    void drive() {
        ar.ready = site.open(gates[AR]), aw.ready = site.open(gates[AW]);
        wready = site.open(gates[W]);
        if ((bvalid = writes_served > 0 && (b_offered || site.open(gates[B]))))
            bid = writes[0].id, bresp = writes[0].response;
        if ((rvalid = reads_served > 0 && (r_offered || site.open(gates[R])))) {
            const Burst& read = reads.front();
            std::memcpy(rdata, &read.data[read_at], LANES);
            rid = read.id, rresp = read.response, rlast = read_at + LANES == read.bytes;
        }
    }

    void inward() {
        if (writes_served || reads_served) site.active = site.clock.cycle;
        r_offered = rvalid && !rready, b_offered = bvalid && !bready;
        if (bvalid && bready) {
            if (plane != RING) site.record("dma_done", {{"plane", number()}, {"error", bresp != 0}});
            writes.pop_front(), writes_served--, answered = site.clock.cycle;
        }
        if (rvalid && rready && (read_at += LANES) == reads[0].bytes) {
            const Value addr("addr", reads[0].address), data("data", reads[0].data);
            const Value error("error", rresp != 0), offered("offered", reads[0].offered);
            if (plane == RING) site.record("ring_read", {addr, data, error, offered});
            else site.record("dma_read", {{"plane", number()}, addr, data, error, offered});
            reads.pop_front(), reads_served--, read_at = 0;
        }
    }

    void outward() {
        if (aw.valid || wvalid || ar.valid) site.active = site.clock.cycle;
        const std::string_view data(static_cast<const char*>(wdata), LANES);
        if (!ar.kept() || !aw.kept()
            || !beat.kept(wvalid, wready, {data, bytes_of(wstrb), bytes_of(wlast)}))
            throw broken("changed before ready");
        if (aw.valid && aw.ready) addresses.push_back(burst(aw));
        if (wvalid && wready) take_beat();
        // AXI lets the data come before its address.
        if (!addresses.empty() && !bodies.empty()) write();
        if (ar.valid && ar.ready) {
            const Burst& read = reads.emplace_back(burst(ar));
            const auto length = reinterpret_cast<const char*>(&read.bytes);
            site.ask(Action::READ, due_ps(), plane, read.address, {length, sizeof read.bytes});
        }
    }

    uint64_t number() const { return plane; }
    int64_t due_ps() const { return site.clock.now_ps() + site.clock.latency_ps; }

    Violation broken(const char* what) const {
        const std::string bus = plane == RING ? "ring" : "data" + std::to_string(plane);
        return Violation("m_axi_" + bus + ": a burst " + what);
    }

    Burst burst(const AddressPins& pins) const {
        const uint64_t skipped = pins.addr % LANES, bytes = (pins.len + 1) * LANES;
        if (pins.burst != INCR || 1 << pins.size != LANES) throw broken("is not full-width INCR");
        if ((pins.addr - skipped) % PAGE_BYTES + bytes > PAGE_BYTES) throw broken("crosses 4 KiB");
        return {pins.addr - skipped, skipped, bytes, site.clock.cycle - pins.offer.waited, pins.id};
    }

    void take_beat() {
        if (const Lanes strobes = lanes_of(wstrb)) {
            const int low = count(~strobes & (strobes - 1));
            const size_t at = body.data.size() + low;
            const Lanes run = strobes >> low;
            if (!body.strobed) body.first = at;
            if (run & (run + 1) || at != body.first + body.strobed)
                throw broken("has a hole in its strobes");
            body.strobed += count(run);
        }
        body.data.append(static_cast<const char*>(wdata), LANES);
        if (wlast) bodies.push_back(std::exchange(body, {}));
        else if (body.data.size() >= PAGE_BYTES) throw broken("has no last beat after 4 KiB");
    }

    void write() {
        const Burst &head = addresses.front(), &beats = bodies.front();
        if (beats.data.size() != head.bytes) throw broken("has the wrong number of beats");
        if (!beats.strobed || beats.first < head.skipped)
            throw broken("has no strobes, or some below its address");
        const auto bytes = std::string_view(beats.data).substr(beats.first, beats.strobed);
        const Value addr("addr", head.address + beats.first), data("data", bytes);
        const Value offered("offered", head.offered);
        if (plane == RING) site.record("ring_write", {addr, data, offered, {"answered", answered}});
        else site.record("dma_write", {{"plane", number()}, addr, data, offered});
        site.ask(Action::WRITE, due_ps(), plane, head.address + beats.first, bytes);
        writes.push_back(head);
        addresses.pop_front(), bodies.pop_front();
    }
};

// One port. It takes each beat to send in the cycle in which the beat's first bit is due.
struct Mac {
    struct StreamPins {
        void* data;
        Keep& keep;
        CData &user, &last, &valid, &ready;
    };
    Site& site;
    uint64_t plane;
    StreamPins tx, rx;
    std::deque<std::pair<std::string, bool>> arrived;  // each with its mark of being bad
    size_t arrived_at = 0;
    std::string sending;
    int64_t start_ps = 0, free_ps = 0, held_to = 0;
    uint64_t offered = 0;
    Gate tx_gate, rx_gate;
    Offer beat;

    void drive() {
        tx.ready = site.clock.cycle + 1 >= held_to && site.open(tx_gate);
        if (!(rx.valid = !arrived.empty() && site.open(rx_gate))) return;
        const auto& [frame, bad] = arrived[0];
        const size_t left = frame.size() - arrived_at, size = std::min<size_t>(left, LANES);
        // What a MAC leaves in the lanes beyond a frame's end is anyone's guess.
        std::memset(rx.data, 0xEE, LANES);
        std::memcpy(rx.data, &frame[arrived_at], size);
        const Lanes keep = ALL_LANES >> (LANES - size);
        std::memcpy(static_cast<void*>(&rx.keep), &keep, sizeof rx.keep);
        rx.last = left <= LANES;
        rx.user = rx.last && bad;
    }

    void inward() {
        if (!arrived.empty()) site.active = site.clock.cycle;
        if (!rx.valid) return;
        if (!rx.ready) throw broken("receive is not ready: a MAC cannot wait");
        arrived_at += LANES;
        if (rx.last) {
            site.record("rx", {{"plane", plane}, {"data", arrived[0].first}, {"bad", rx.user}});
            arrived.pop_front(), arrived_at = 0;
        }
    }

    void outward() {
        const Clock& clock = site.clock;
        if (!tx.valid && !sending.empty()) throw broken("valid fell inside a frame");
        const std::string_view data(static_cast<const char*>(tx.data), LANES);
        if (!beat.kept(tx.valid, tx.ready, {data, bytes_of(tx.keep), bytes_of(tx.last)}))
            throw broken("a beat changed before ready");
        if (tx.valid && tx_gate.until > clock.cycle) site.active = clock.cycle;
        if (!tx.valid || !tx.ready) return;
        site.active = clock.cycle;
        const Lanes keep = lanes_of(tx.keep);
        if (keep != ALL_LANES && !(tx.last && keep && !(keep & (keep + 1))))
            throw broken("keep leaves a hole in the frame");
        if (sending.empty()) {
            start_ps = std::max(clock.now_ps(), free_ps);
            offered = clock.cycle - beat.waited;
        }
        sending.append(static_cast<const char*>(tx.data), count(keep));
        int64_t due_ps = start_ps + int64_t(sending.size() * clock.ps_per_byte);
        if (tx.last) {
            if (tx.user) throw broken("tuser marks the NIC's own frame as bad");
            site.record("tx", {{"plane", plane}, {"data", sending}, {"offered", offered}});
            due_ps = start_ps + std::llrint((sending.size() + WIRE_OVERHEAD) * clock.ps_per_byte);
            free_ps = due_ps = std::max(due_ps, clock.now_ps());
            site.ask(Action::FRAME, due_ps, plane, 0, sending);
            sending.clear();
        }
        held_to = due_ps / clock.period_ps;
    }

    Violation broken(const char* what) const {
        return Violation("the port of plane " + std::to_string(plane) + ": " + what);
    }
};
