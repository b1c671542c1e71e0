/* The bandwidth of RDMA Writes from a client to a server, as ib_write_bw measures it. */
#include <stdio.h>
#include <stdlib.h>

#include "bench.h"

#define MOST_CHECKED_BYTES (64 << 20)
#define POLLED 64
#define MIN(a, b) ((a) < (b) ? (a) : (b))

struct progress {
    uint32_t posted, completed;
};

/* The peak is the best rate over any of these stretches, which each hold an equal share. */
#define STRETCHES 4

struct stopwatch {
    double start, stretch_start, peak; /* messages a second */
    uint64_t total, completed, stretch_completed;
};

/* A checked message has a place of its own in the target, as long as there is room. */
static uint32_t places(const struct options *o, uint32_t size) {
    uint32_t fit = MOST_CHECKED_BYTES / o->qps / size;
    return o->check && fit ? MIN(fit, o->iterations) : 1;
}

static size_t target_bytes(const struct options *o) {
    size_t most = 0;
    for (uint32_t size = first_size(o); size; size = next_size(o, size))
        if (most < (size_t)size * places(o, size))
            most = (size_t)size * places(o, size);
    return most * (o->check ? o->qps : 1);
}

static size_t place_of(const struct options *o, uint32_t size, uint32_t qp, uint32_t number) {
    return o->check ? (size_t)qp * places(o, size) + number % places(o, size) : 0;
}

static void post_some(const struct endpoint *end, uint32_t size, uint32_t qp, struct progress *at,
                      uint32_t until, struct ibv_send_wr *list, struct ibv_sge *sges) {
    const struct options *o = end->options;
    uint32_t count;
    while ((count = MIN(o->post_list, MIN(until, at->completed + o->tx_depth) - at->posted))) {
        for (uint32_t i = 0; i < count; i++) {
            uint32_t number = at->posted++;
            size_t place = place_of(o, size, qp, number);
            prepare_write(end, list + i, sges + i, qp, number, end->source + place % SHIFTS, size,
                          place * size);
            if (at->posted % o->cq_mod && at->posted != until)
                list[i].send_flags = 0;
            list[i].next = i + 1 < count ? list + i + 1 : NULL;
        }
        post_writes(end, qp, list);
    }
}

static void count_completed(struct stopwatch *watch, uint32_t messages) {
    watch->completed += messages;
    if ((watch->stretch_completed += messages) * STRETCHES < watch->total)
        return;
    double now = seconds(), rate = (double)watch->stretch_completed / (now - watch->stretch_start);
    watch->peak = rate > watch->peak ? rate : watch->peak;
    watch->stretch_start = now;
    watch->stretch_completed = 0;
}

static void send_round(const struct endpoint *end, uint32_t size, uint32_t first, uint32_t until,
                       struct stopwatch *watch) {
    const struct options *o = end->options;
    struct progress *at = allocate(o->qps, sizeof *at);
    struct ibv_send_wr *list = allocate(o->post_list, sizeof *list);
    struct ibv_sge *sges = allocate(o->post_list, sizeof *sges);
    for (uint32_t qp = 0; qp < o->qps; qp++)
        at[qp] = (struct progress){first, first};
    while (watch->completed < (uint64_t)until * o->qps) {
        for (uint32_t qp = 0; qp < o->qps; qp++)
            post_some(end, size, qp, at + qp, until, list, sges);
        struct ibv_wc wc[POLLED];
        uint32_t messages = 0;
        for (int i = 0, count = poll_successes(end, end->send_cq, POLLED, wc); i < count; i++) {
            uint32_t *completed = &at[wc[i].wr_id >> 32].completed;
            messages += (uint32_t)wc[i].wr_id + 1 - *completed;
            *completed = (uint32_t)wc[i].wr_id + 1;
        }
        count_completed(watch, messages);
    }
    free(sges);
    free(list);
    free(at);
}

/* The round is over, so they are all there or about to be. */
static void take_receives(const struct endpoint *end, uint32_t size, uint32_t count) {
    while (count) {
        struct ibv_wc wc[POLLED];
        for (int i = poll_successes(end, end->recv_cq, POLLED, wc); i--; count--)
            check_receive(wc + i, size);
    }
}

/* An immediate with no receive fails the QP, so they go in rounds of as many as are posted. */
static void run_rounds(const struct endpoint *end, uint32_t size, struct stopwatch *watch) {
    const struct options *o = end->options;
    bool receiving = o->immediate && !o->host;
    for (uint32_t first = 0, count; first < o->iterations; first += count) {
        count = MIN(o->iterations - first, o->immediate ? o->rx_depth : o->iterations);
        for (uint32_t qp = 0; receiving && qp < o->qps; qp++)
            post_receives(end, qp, first, count);
        tcp_barrier(end->socket);
        if (!first)
            watch->start = watch->stretch_start = seconds();
        if (o->host)
            send_round(end, size, first, first + count, watch);
        tcp_barrier(end->socket);
        if (receiving)
            take_receives(end, size, count * o->qps);
    }
}

static void measure(const struct endpoint *end, uint32_t size) {
    const struct options *o = end->options;
    size_t checked = o->check && !o->host ? (size_t)o->qps * places(o, size) : 0;
    struct stopwatch watch = {.total = (uint64_t)o->iterations * o->qps};
    memset(end->target, 0, checked * size);
    run_rounds(end, size, &watch);
    /* Both ends print the client's figures, which travel as messages in a million seconds. */
    double average = (double)watch.total / (seconds() - watch.start);
    uint64_t mine[] = {(uint64_t)(1e6 * (watch.peak > average ? watch.peak : average)),
                       (uint64_t)(1e6 * average)},
             theirs[2];
    for (size_t place = 0; place < checked; place++)
        check_data(end->target + place * size, end->source + place % SHIFTS, size, size);
    tcp_exchange(end->socket, mine, theirs, 2);
    const uint64_t *rates = o->host ? mine : theirs;
    double unit = size * (o->gbits ? 8e-9 : 1.0 / (1 << 20)) / 1e6;
    printf(" %-10u %-14u %-19.6f %-22.6f %.6f\n", size, o->iterations, (double)rates[0] * unit,
           (double)rates[1] * unit, (double)rates[1] / 1e12);
    fflush(stdout);
}

int main(int count, char **words) {
    struct options o = parse_options(count, words, false);
    struct endpoint end = open_endpoint(&o, o.host ? 0 : target_bytes(&o), 'b');
    print_heading(
        &end, "BW",
        o.gbits
            ? " #bytes     #iterations    BW peak[Gb/sec]     BW average[Gb/sec]     MsgRate[Mpps]"
            : " #bytes     #iterations    BW peak[MiB/sec]    BW average[MiB/sec]    "
              "MsgRate[Mpps]");
    for (uint32_t size = first_size(&o); size; size = next_size(&o, size))
        measure(&end, size);
    print_rule();
    close_endpoint(&end);
    return 0;
}
