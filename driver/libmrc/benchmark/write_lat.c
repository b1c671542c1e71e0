/* The latency of an RDMA Write, as ib_write_lat measures it: half the time of a ping and a pong. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench.h"

/* A message's last byte announces it. It is never 0, and differs from the one before. */
static uint8_t mark(uint32_t number) {
    return (uint8_t)(number % 255 + 1);
}

static void await_message(const struct endpoint *end, uint32_t size, uint32_t number) {
    struct ibv_wc wc;
    if (end->options->immediate) {
        while (!poll_successes(end, end->recv_cq, 1, &wc))
            continue;
        check_receive(&wc, size);
        if (number + 1 < end->options->iterations)
            post_receives(end, 0, number + 1, 1);
        return;
    }
    /* Nothing completes there, but polling is how we learn that the NIC or the peer has gone. */
    while (__atomic_load_n(end->target + size - 1, __ATOMIC_ACQUIRE) != mark(number))
        poll_successes(end, end->recv_cq, 1, &wc);
}

/* It waits for the completion, since until then the NIC may read the mark again. */
static void send_message(const struct endpoint *end, uint32_t size, uint32_t number) {
    struct ibv_send_wr wr;
    struct ibv_sge sge;
    struct ibv_wc wc;
    uint8_t kept = end->source[size - 1];
    end->source[size - 1] = mark(number);
    prepare_write(end, &wr, &sge, 0, number, end->source, size, 0);
    post_writes(end, 0, &wr);
    while (!poll_successes(end, end->send_cq, 1, &wc))
        continue;
    end->source[size - 1] = kept;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void report(uint32_t size, double *us, uint32_t count) {
    double mean = 0, variance = 0;
    qsort(us, count, sizeof *us, ascending);
    for (uint32_t i = 0; i < count; i++)
        mean += us[i] / count;
    for (uint32_t i = 0; i < count; i++)
        variance += (us[i] - mean) * (us[i] - mean) / count;
    printf(" %-10u %-14u %-14.2f %-14.2f %-18.2f %-14.2f %-16.2f %-23.2f %.2f\n", size, count,
           us[0], us[count - 1], us[count / 2], mean, sqrt(variance), us[(size_t)(count * 0.99)],
           us[(size_t)(count * 0.999)]);
    fflush(stdout);
}

static void measure(const struct endpoint *end, uint32_t size, double *us) {
    const struct options *o = end->options;
    memset(end->target, 0, size);
    if (o->immediate)
        post_receives(end, 0, 0, 1);
    tcp_barrier(end->socket);
    for (uint32_t number = 0; number < o->iterations; number++) {
        double start = seconds();
        if (o->host)
            send_message(end, size, number);
        await_message(end, size, number);
        if (!o->host)
            send_message(end, size, number);
        us[number] = (seconds() - start) / 2 * 1e6;
    }
    /* Packets are placed out of order, so only now is the peer's last message surely whole. */
    tcp_barrier(end->socket);
    if (o->check)
        check_data(end->target, end->source, size - 1, size);
    report(size, us, o->iterations);
}

int main(int count, char **words) {
    struct options o = parse_options(count, words, true);
    struct endpoint end = open_endpoint(&o, o.size, 'l');
    double *us = allocate(o.iterations, sizeof *us);
    print_heading(&end, "Latency",
                  " #bytes     #iterations    t_min[usec]    t_max[usec]    t_typical[usec]    "
                  "t_avg[usec]    t_stdev[usec]    99% percentile[usec]    99.9% percentile[usec]");
    for (uint32_t size = first_size(&o); size; size = next_size(&o, size))
        measure(&end, size, us);
    print_rule();
    close_endpoint(&end);
    free(us);
    return 0;
}
