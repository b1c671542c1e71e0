// Clocks every RTL host until Python has something to do. library.py is the other side.
#include <memory>
#include <utility>

#include "buses.h"
#if VM_COVERAGE
#include "verilated_cov.h"
#endif

#define ADDRESS(p) {top.p##addr, top.p##len, top.p##size, top.p##burst, top.p##id, top.p##valid, \
                    top.p##ready}
#define MEMORY(plane, p) \
    memories.push_back({site, plane, ADDRESS(p##ar), ADDRESS(p##aw), &top.p##rdata, &top.p##wdata, \
                        top.p##wstrb, top.p##rid, top.p##rresp, top.p##rlast, top.p##rvalid, \
                        top.p##rready, top.p##wlast, top.p##wvalid, top.p##wready, top.p##bid, \
                        top.p##bresp, top.p##bvalid, top.p##bready});
#define STREAM(p) {&top.p##data, top.p##keep, top.p##user, top.p##last, top.p##valid, top.p##ready}
#define PLANE(n) \
    MEMORY(n, m_axi_data##n##_) \
    macs.push_back({site, n, STREAM(m_axis_tx##n##_t), STREAM(s_axis_rx##n##_t)});

constexpr int RESET_CYCLES = 4;

#if VM_COVERAGE
// A model with counters takes seconds to make. These last, so their counts add up over all runs.
VerilatedContext& lasting_context() {
    static auto* context = new VerilatedContext;
    return *context;
}

std::shared_ptr<Vmrc_top> model(VerilatedContext*, size_t index) {
    static auto& models = *new std::vector<std::shared_ptr<Vmrc_top>>;
    if (models.empty()) lasting_context().threads(1);
    if (index == models.size()) models.push_back(std::make_shared<Vmrc_top>(&lasting_context()));
    return models[index];
}
#else
std::shared_ptr<Vmrc_top> model(VerilatedContext* context, size_t) {
    return std::make_shared<Vmrc_top>(context);
}
#endif

struct Nic {
    std::shared_ptr<Vmrc_top> made;
    Vmrc_top& top = *made;
    Site site;
    Registers registers{site, top};
    std::deque<Memory> memories;  // the ring bus, then the planes
    std::deque<Mac> macs;
    std::vector<TracePort> ports = TRACE_PORTS(top);
    CData link = (1 << PLANES) - 1, irq = 0;
    std::string fetched;

    Nic(VerilatedContext* context, Clock& clock, int index)
        : made(model(context, index)), site{clock, index} {
        MEMORY(RING, m_axi_ring_)
        EACH_PLANE(PLANE)
        top.contextp()->fatalOnError(false);
        top.s_axil_awvalid = top.s_axil_wvalid = top.s_axil_arvalid = 0;
        top.link_up = link;
        top.rst = 1;
        top.eval();
        for (int n = 0; n < RESET_CYCLES; n++) edge();
        top.rst = 0;
    }

    void edge() {
        top.clk ^= 1;  // either edge is a cycle: see shaping.py
        top.eval();
        if (top.contextp()->gotError()) {
            top.contextp()->gotError(false), top.contextp()->gotFinish(false);
            throw Violation(std::exchange(printed, ""));
        }
    }

    void drive() {
        registers.drive();
        for (auto& memory : memories) memory.drive();
        for (auto& mac : macs) mac.drive();
    }

    // Within a cycle, causes precede effects.
    void sample() {
        if (top.link_up != link) {
            site.record("link", {{"up", link = top.link_up}});
            site.active = site.clock.cycle;
        }
        registers.inward();
        for (auto& memory : memories) memory.inward();
        for (auto& mac : macs) mac.inward();
        for (unsigned valid = top.trace_valid; valid; valid &= valid - 1) {
            site.trace.record(site.clock.cycle, ports[__builtin_ctz(valid)]);
            site.active = site.clock.cycle;
        }
        registers.outward();
        for (auto& memory : memories) memory.outward();
        for (auto& mac : macs) mac.outward();
        if (top.irq != irq) site.record("irq", {{"level", irq = top.irq}});
    }
};

// Bytes lent to Python until the next call, and a number that goes with them.
struct Answer {
    const char* data;
    int64_t size, number;
};

struct Bench {
    Clock clock;
    Answer& answer;
    VerilatedContext context;
    std::vector<std::unique_ptr<Nic>> nics;

    void each_nic(void (*step)(Nic&)) {
        for (auto& nic : nics) try {
            step(*nic);
        } catch (const Violation& broken) {
            nic->site.ask(Action::VIOLATION, clock.now_ps(), 0, 0, broken.what());
        }
    }
};

#pragma GCC visibility push(default)
extern "C" {

Bench* mrc_open(Answer* answer, int64_t period_ps, int64_t latency_ps, int64_t link_gbps) {
    Bench* bench = new Bench{{period_ps, latency_ps, 8000.0 / link_gbps}, *answer};
    bench->context.threads(1);
    // Only a build with `--x-initial unique` has anything to draw.
    bench->context.randReset(2), bench->context.randSeed(1);
    return bench;
}

void mrc_close(Bench* bench) {
    Verilated::threadContextp(&bench->context);
    delete bench;
}

#if VM_COVERAGE
void mrc_write_coverage(const char* path) { lasting_context().coveragep()->write(path); }
#endif

void mrc_add_nic(Bench* bench) {
    Verilated::threadContextp(&bench->context);
    bench->nics.push_back(std::make_unique<Nic>(&bench->context, bench->clock, bench->nics.size()));
}

// At least one cycle, and on to `until` or the first action's time. Answers the actions and cycle.
void mrc_run(Bench* bench, int64_t until) {
    Clock& clock = bench->clock;
    Verilated::threadContextp(&bench->context);
    clock.actions.clear();
    clock.until = until;
    do {
        bench->each_nic([](Nic& nic) { nic.drive(), nic.edge(); });
        clock.cycle++;
        bench->each_nic([](Nic& nic) { nic.sample(); });
    } while (clock.cycle < clock.until);
    bench->answer = {clock.actions.data(), int64_t(clock.actions.size()), clock.cycle};
}

// Answers the trace's new lines, and how many it has had in all.
void mrc_fetch_trace(Bench* bench, int64_t index) {
    Nic& nic = *bench->nics[index];
    nic.fetched.clear();
    nic.fetched.swap(nic.site.trace.text);
    bench->answer = {nic.fetched.data(), int64_t(nic.fetched.size()), int64_t(nic.site.trace.count)};
}

int64_t mrc_quiet_cycles(Bench* bench, int64_t index) {
    return bench->clock.cycle - bench->nics[index]->site.active;
}

void mrc_access(Bench* bench, int64_t index, int64_t write, int64_t offset, int64_t value) {
    bench->nics[index]->registers.accesses.push_back({write != 0, uint32_t(offset), uint32_t(value)});
}

void mrc_set_stalls(Bench* bench, int64_t index, int64_t chance, int64_t seed) {
    bench->nics[index]->site.stalls = {uint64_t(chance), std::mt19937_64(seed)};
}

// `channel` counts a memory's five, and then the MAC's two.
void mrc_hold(Bench* bench, int64_t index, int64_t plane, int64_t channel, int64_t cycles) {
    Nic& nic = *bench->nics[index];
    Gate& gate = channel < 5    ? nic.memories[plane - RING].gates[channel]
                 : channel == 5 ? nic.macs[plane].tx_gate
                                : nic.macs[plane].rx_gate;
    gate.until = std::max(gate.until, bench->clock.cycle + cycles);
}

int64_t mrc_irq(Bench* bench, int64_t index) { return bench->nics[index]->irq; }

void mrc_set_links(Bench* bench, int64_t index, int64_t links) {
    bench->nics[index]->top.link_up = links;
    bench->nics[index]->site.active = bench->clock.cycle;
}

void mrc_receive(Bench* bench, int64_t index, int64_t plane, const char* frame, int64_t size,
                 int64_t bad) {
    bench->nics[index]->macs[plane].arrived.emplace_back(std::string(frame, size), bad);
    bench->nics[index]->site.active = bench->clock.cycle;
}

void mrc_serve_read(Bench* bench, int64_t index, int64_t plane, const char* data, int64_t size,
                    int64_t response) {
    bench->nics[index]->memories[plane - RING].serve_read({data, size_t(size)}, response);
    bench->nics[index]->site.active = bench->clock.cycle;
}

void mrc_serve_write(Bench* bench, int64_t index, int64_t plane, int64_t response) {
    bench->nics[index]->memories[plane - RING].serve_write(response);
    bench->nics[index]->site.active = bench->clock.cycle;
}
}
#pragma GCC visibility pop
