/* Completion queues. */
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "objects.h"

static int create(struct mrc_cq *cq, int entries) {
    struct connection *connection = &cq->context->device->connection;
    struct message message;
    message_begin(&message, "create_cq");
    message_add_number(&message, "size", (uint64_t)entries);
    message_add_number(&message, "channel", cq->channel ? cq->channel->number : 0);
    struct files files = {0};
    int error = connection_call(connection, &message, &files);
    if (error)
        return error;
    cq->number = message_number(&message, "cq");
    cq->size = message_number(&message, "size");
    cq->consumed = cq->reported = message_number(&message, "index");
    if ((error = map_ring(files.received, cq->size * MRC_CQE_BYTES, PROT_READ, &cq->ring)))
        connection_release(connection, "destroy_cq", "cq", cq->number);
    return error;
}

struct mrc_cq *mrc_create_cq(struct mrc_context *context, int entries, void *cq_context,
                             struct mrc_comp_channel *channel, int vector) {
    if (!context || (channel && channel->context->device != context->device))
        return as_null(fail(EINVAL, "mrc_create_cq: no context, or another device's channel"));
    if (entries < 1 || entries > MRC_MAX_RING || vector)
        return as_null(fail(EINVAL,
                            "mrc_create_cq: it takes 1 to %d entries and vector 0, not %d and %d",
                            MRC_MAX_RING, entries, vector));
    struct mrc_cq *cq = malloc(sizeof *cq);
    if (!cq)
        return as_null(ENOMEM);
    *cq = (struct mrc_cq){.context = context, .channel = channel, .cq_context = cq_context};
    int error = create(cq, entries);
    if (error) {
        free(cq);
        return as_null(error);
    }
    pthread_mutex_lock(&context->device->lock);
    context->users++;
    if (channel) {
        cq->next_of_channel = channel->cqs;
        channel->cqs = cq;
    }
    pthread_mutex_unlock(&context->device->lock);
    return cq;
}

static int destroy(struct mrc_cq *cq) {
    struct device *device = cq->context->device;
    if (cq->users)
        return fail(EBUSY, "mrc_destroy_cq: a QP still uses it");
    while (cq->unacknowledged)
        pthread_cond_wait(&device->acknowledged, &device->lock);
    int error = connection_release(&device->connection, "destroy_cq", "cq", cq->number);
    if (error)
        return error;
    if (cq->channel) {
        struct mrc_cq **link = &cq->channel->cqs;
        while (*link != cq)
            link = &(*link)->next_of_channel;
        *link = cq->next_of_channel;
    }
    cq->context->users--;
    munmap(cq->ring, cq->size * MRC_CQE_BYTES);
    free(cq->backlog.items);
    free(cq);
    return 0;
}

int mrc_destroy_cq(struct mrc_cq *cq) {
    if (!cq)
        return fail(EINVAL, "mrc_destroy_cq: no CQ");
    struct device *device = cq->context->device;
    pthread_mutex_lock(&device->lock);
    int error = destroy(cq);
    pthread_mutex_unlock(&device->lock);
    return as_code(error);
}

int cq_report(struct mrc_cq *cq, bool arm) {
    struct message message;
    message_begin(&message, "ring_cq");
    message_add_number(&message, "cq", cq->number);
    message_add_number(&message, "index", cq->reported = cq->consumed);
    message_add_flag(&message, "arm", arm);
    return connection_ring(&cq->context->device->connection, &message);
}

/* How much room may be held back, to save doorbells. A send's completion waits for room and a
 * receive's cannot, so a ring with receives holds back only what its QPs can never need. */
static uint32_t slack(const struct mrc_cq *cq) {
    uint32_t most = cq->size / 4, needed = cq->send_entries + cq->receive_entries;
    if (!cq->receive_entries || needed + most <= cq->size)
        return most;
    return needed < cq->size ? cq->size - needed : 0;
}

static const uint8_t *next_entry(const struct mrc_cq *cq) {
    const uint8_t *entry = cq->ring + (cq->consumed & (cq->size - 1)) * MRC_CQE_BYTES;
    /* The owner bit is written last, so it is read first. */
    uint8_t last = __atomic_load_n(entry + MRC_CQE_OWNER_LSB / 8, __ATOMIC_ACQUIRE);
    bool owner = last >> MRC_CQE_OWNER_LSB % 8 & 1, odd_lap = cq->consumed & cq->size;
    return owner != odd_lap ? entry : NULL;
}

static int read_ring(struct mrc_cq *cq, size_t wanted) {
    const uint8_t *entry;
    while (cq->backlog.end - cq->backlog.first < wanted && (entry = next_entry(cq))) {
        struct mrc_qp *qp = find_qp(cq->context->device, GET(entry, CQE_QP));
        if (qp && qp->life.receiving && qp->life.generation == GET(entry, CQE_GENERATION)) {
            int error = qp_complete(qp, cq, entry);
            if (error)
                return error;
        }
        cq->consumed++;
    }
    return 0;
}

int cq_drain(struct mrc_cq *cq) {
    int error = read_ring(cq, SIZE_MAX);
    if (cq->consumed != cq->reported)
        cq_report(cq, false);
    channel_notify(cq);
    return error;
}

int mrc_poll_cq(struct mrc_cq *cq, int most, struct ibv_wc *wc) {
    if (!cq || most < 0 || (most && !wc))
        return as_minus_one(fail(EINVAL, "mrc_poll_cq: a NULL argument or a negative count"));
    struct device *device = cq->context->device;
    pthread_mutex_lock(&device->lock);
    int error = read_ring(cq, (size_t)most);
    /* Before the lock is let go, so ahead of the doorbell of any work that needs the room. */
    if ((uint16_t)(cq->consumed - cq->reported) > slack(cq))
        cq_report(cq, false);
    size_t count = backlog_take(&cq->backlog, (size_t)most, wc);
    pthread_mutex_unlock(&device->lock);
    if (count)
        return (int)count;
    /* A simulated NIC needs the core that its client spins on. */
    sched_yield();
    return as_minus_one(error ? error : connection_check(&device->connection));
}
