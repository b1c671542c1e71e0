/* What is behind the interface's handles, and what the library's files ask of each other. */
#pragma once

#include <mrc.h>

#include "connection.h"
#include "entries.h"

/* An open device. Its lock covers every object made from it, and is taken before the connection's
 * turn. Doorbells are sent under it, so that they arrive in order. */
struct device {
    struct ibv_context verbs;
    struct ibv_device identity; /* a copy, since the list may be freed first */
    struct connection connection;
    pthread_mutex_t lock;
    pthread_cond_t acknowledged;
    union ibv_gid gid;
    uint32_t planes, link_gbps, max_qps, max_mrs, max_cqs, mpr, max_wimm, mtu, max_sges;
    unsigned contexts;
    struct mrc_qp **qps; /* by number */
    size_t qps_size;
};

struct domain {
    struct ibv_pd verbs;
    atomic_uint users;
};

struct mrc_context {
    struct device *device;
    unsigned users, hints;
};

struct mrc_qp_hint {
    struct mrc_context *context;
    struct mrc_qp_hint_attr attr;
    unsigned users;
};

struct mrc_comp_channel {
    struct mrc_context *context;
    uint32_t number;
    int ready;          /* what the program waits on: a message, or the server's end */
    int reader, writer; /* we write too, for completions that the server cannot see */
    struct mrc_cq *cqs;
};

/* Completions that have left the ring, or were never in it, and are yet to be polled. */
struct backlog {
    struct ibv_wc *items;
    size_t first, end, size;
};

struct mrc_cq {
    struct mrc_context *context;
    struct mrc_comp_channel *channel;
    struct mrc_cq *next_of_channel;
    void *cq_context;
    uint8_t *ring;
    uint32_t number, size;
    uint16_t consumed, reported;
    uint32_t send_entries, receive_entries; /* the most that its QPs can put into the ring */
    struct backlog backlog;
    unsigned users, unacknowledged;
    bool armed;
};

struct posted_write {
    uint64_t wr_id;
    uint32_t length;
};

/* All that a reset forgets. */
struct life {
    enum ibv_qp_state state;
    bool receiving, sending; /* it has reached RTR, RTS: the NIC flushes that queue, not we */
    bool receives_flushed;
    uint8_t generation;
    uint16_t producer, retired;
    uint32_t first_receive, receives;
    struct ibv_qp_attr verbs; /* as given */
    struct mrc_qp_attr attr;
    int given; /* which of `attr` */
};

struct mrc_qp {
    struct mrc_context *context;
    struct mrc_qp_init_attr init;
    uint32_t number;
    uint8_t *ring;
    struct posted_write *writes; /* by slot */
    uint64_t *receive_ids;
    struct life life;
    unsigned unacknowledged;
};

static inline struct device *device_of(struct ibv_context *verbs) {
    return (struct device *)verbs;
}

static inline struct mrc_qp *find_qp(const struct device *device, uint64_t number) {
    return number < device->qps_size ? device->qps[number] : NULL;
}

static inline uint32_t mtu_bytes(enum ibv_mtu mtu) {
    return 128u << mtu;
}

static inline enum ibv_mtu mtu_code(uint64_t bytes) {
    enum ibv_mtu mtu = IBV_MTU_256;
    while (mtu < IBV_MTU_4096 && mtu_bytes(mtu) < bytes)
        mtu++;
    return mtu;
}

/* The rest are called with the device's lock held. */

/* Room for that many more, so that backlog_add cannot fail. */
int backlog_reserve(struct backlog *backlog, size_t count);
void backlog_add(struct backlog *backlog, struct ibv_wc wc);
size_t backlog_take(struct backlog *backlog, size_t most, struct ibv_wc *wc);
void backlog_forget(struct backlog *backlog, uint32_t qp);

/* Empties the ring into the backlog, dropping what is stale, and gives all its room back. */
int cq_drain(struct mrc_cq *cq);
int cq_report(struct mrc_cq *cq, bool arm);
/* Sends the event of an armed queue whose backlog is not empty. */
void channel_notify(struct mrc_cq *cq);

/* Adds to the backlog the completions that an entry of the ring stands for. */
int qp_complete(struct mrc_qp *qp, struct mrc_cq *cq, const uint8_t *entry);
int qp_flush_receives(struct mrc_qp *qp);
/* Forgets its work, completions and attributes. `reply` has the new index and generation. */
void qp_begin_life(struct mrc_qp *qp, const struct message *reply);
void qp_set_hint(struct mrc_qp *qp, struct mrc_qp_hint *hint);
