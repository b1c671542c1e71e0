/* What the two benchmarks share. Any failure ends the process with a message. */
#pragma once

#include <mrc.h>
#include <stdbool.h>

/* options.c */

struct options {
    const char *device, *host, *bind; /* `host` is NULL at the server */
    uint32_t port, gid_index, size, iterations, qps, mtu, tx_depth, rx_depth, post_list, cq_mod;
    bool all, gbits, immediate, check;
};

struct options parse_options(int count, char **words, bool latency);
uint32_t first_size(const struct options *options);
/* 0 after the last. */
uint32_t next_size(const struct options *options, uint32_t size);
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *allocate(size_t count, size_t size);

/* tcp.c */

int tcp_meet(const struct options *options);
/* Sends `mine`, and waits for as many numbers from the peer. */
void tcp_exchange(int socket, const uint64_t *mine, uint64_t *theirs, size_t count);
void tcp_barrier(int socket);
void tcp_check_peer(int socket);

/* endpoint.c */

/* A message starts up to this far into the source, so that a checked run's messages differ. */
#define SHIFTS 251

struct endpoint {
    const struct options *options;
    int socket;
    struct ibv_context *verbs;
    struct mrc_context *context;
    struct ibv_pd *pd;
    struct ibv_mr *mr;
    struct mrc_cq *send_cq, *recv_cq;
    struct mrc_qp **qps;
    uint8_t *source, *target;
    size_t target_bytes;
    uint64_t peer_target, peer_key;
};

/* `kind` tells the benchmarks apart. Both ends must give the same, and the same options. */
struct endpoint open_endpoint(const struct options *options, size_t target_bytes, char kind);
void close_endpoint(struct endpoint *end);
void print_heading(const struct endpoint *end, const char *test, const char *columns);
void print_rule(void);

/* Fills in a signalled write. Its wr_id has `qp` above `number`, which is also the immediate. */
void prepare_write(const struct endpoint *end, struct ibv_send_wr *wr, struct ibv_sge *sge,
                   uint32_t qp, uint32_t number, const uint8_t *from, uint32_t size, size_t to);
void post_writes(const struct endpoint *end, uint32_t qp, struct ibv_send_wr *list);
/* Their wr_ids are made in the same way, from number `first` on. */
void post_receives(const struct endpoint *end, uint32_t qp, uint32_t first, uint32_t count);
int poll_successes(const struct endpoint *end, struct mrc_cq *cq, int most, struct ibv_wc *wc);
void check_receive(const struct ibv_wc *wc, uint32_t size);
void check_data(const uint8_t *found, const uint8_t *wanted, size_t bytes, uint32_t size);
double seconds(void);
