/* Making and destroying queue pairs. */
#include <stdlib.h>
#include <sys/mman.h>

#include "objects.h"

#define SEND_OPS (IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM)

static int check(const struct mrc_context *context, const struct mrc_qp_init_attr *init) {
    if (!context || !init || !init->pd || !init->send_cq || !init->recv_cq)
        return fail(EINVAL, "mrc_create_qp: it needs a context, a PD and both CQs");
    const struct device *device = context->device;
    if (device_of(init->pd->context) != device || init->send_cq->context->device != device ||
        init->recv_cq->context->device != device)
        return fail(EINVAL, "mrc_create_qp: the PD or a CQ is another device's");
    if (init->cap.max_send_wr > MRC_MAX_RING || init->cap.max_recv_wr > MRC_MAX_RING)
        return fail(EINVAL, "mrc_create_qp: a queue holds at most %d requests", MRC_MAX_RING);
    if (init->cap.max_send_sge > device->max_sges)
        return fail(EINVAL, "mrc_create_qp: max_send_sge is at most %u", device->max_sges);
    if (init->send_ops_flags & ~(uint64_t)SEND_OPS)
        return fail(EOPNOTSUPP, "mrc_create_qp: MRC has only Write and Write with Immediate");
    if ((unsigned)init->protocol_version > MRC_PROTOCOL_VERSION_1)
        return fail(EOPNOTSUPP, "mrc_create_qp: the NIC speaks only version 1 of the protocol");
    return 0;
}

static void discard(struct mrc_qp *qp) {
    if (qp->ring)
        munmap(qp->ring, qp->init.cap.max_send_wr * MRC_WQE_BYTES);
    free(qp->writes);
    free(qp->receive_ids);
    free(qp);
}

static int make_place(struct device *device, uint32_t number) {
    if (number < device->qps_size)
        return 0;
    size_t size = 2 * (size_t)number + 1;
    struct mrc_qp **qps = realloc(device->qps, size * sizeof *qps);
    if (!qps)
        return ENOMEM;
    memset(qps + device->qps_size, 0, (size - device->qps_size) * sizeof *qps);
    device->qps = qps;
    device->qps_size = size;
    return 0;
}

/* Counts it among the users of what it was made from, or with -1 takes it off again. */
static void count(struct mrc_qp *qp, int sign) {
    const struct mrc_qp_init_attr *init = &qp->init;
    qp->context->users += sign;
    ((struct domain *)init->pd)->users += sign;
    init->send_cq->users += sign;
    init->recv_cq->users += sign;
    init->send_cq->send_entries += sign * init->cap.max_send_wr;
    /* One more, for the entry that says that the receives are flushed. */
    if (init->cap.max_recv_wr)
        init->recv_cq->receive_entries += sign * (init->cap.max_recv_wr + 1);
}

static int create(struct mrc_qp *qp) {
    struct device *device = qp->context->device;
    struct ibv_qp_cap *cap = &qp->init.cap;
    struct message message;
    message_begin(&message, "create_qp");
    message_add_number(&message, "pd", qp->init.pd->handle);
    message_add_number(&message, "send_cq", qp->init.send_cq->number);
    message_add_number(&message, "recv_cq", qp->init.recv_cq->number);
    message_add_number(&message, "send_depth", cap->max_send_wr ? cap->max_send_wr : 1);
    message_add_number(&message, "recv_depth", cap->max_recv_wr);
    struct files files = {0};
    int error = connection_call(&device->connection, &message, &files);
    if (error)
        return error;
    qp->number = message_number(&message, "qp");
    cap->max_send_wr = message_number(&message, "send_depth");
    cap->max_send_sge = device->max_sges;
    cap->max_inline_data = 0;
    qp->writes = calloc(cap->max_send_wr, sizeof *qp->writes);
    qp->receive_ids = calloc(cap->max_recv_wr + 1, sizeof *qp->receive_ids);
    error = map_ring(files.received, cap->max_send_wr * MRC_WQE_BYTES, PROT_READ | PROT_WRITE,
                     &qp->ring);
    if (!error)
        error = qp->writes && qp->receive_ids ? make_place(device, qp->number) : ENOMEM;
    if (error) {
        connection_release(&device->connection, "destroy_qp", "qp", qp->number);
        return error;
    }
    device->qps[qp->number] = qp;
    count(qp, 1);
    qp_begin_life(qp, &message);
    return 0;
}

struct mrc_qp *mrc_create_qp(struct mrc_context *context, struct mrc_qp_init_attr *init) {
    if (check(context, init))
        return NULL;
    struct mrc_qp *qp = malloc(sizeof *qp);
    if (!qp)
        return as_null(ENOMEM);
    *qp = (struct mrc_qp){.context = context, .init = *init};
    pthread_mutex_lock(&context->device->lock);
    int error = create(qp);
    pthread_mutex_unlock(&context->device->lock);
    if (error) {
        discard(qp);
        return as_null(error);
    }
    init->cap = qp->init.cap;
    return qp;
}

static void end_life(struct mrc_qp *qp) {
    qp_set_hint(qp, NULL);
    qp->life = (struct life){.state = IBV_QPS_RESET};
    backlog_forget(&qp->init.send_cq->backlog, qp->number);
    backlog_forget(&qp->init.recv_cq->backlog, qp->number);
    /* Its old entries would take room that receives count on. */
    cq_drain(qp->init.send_cq);
    cq_drain(qp->init.recv_cq);
}

void qp_begin_life(struct mrc_qp *qp, const struct message *reply) {
    end_life(qp);
    qp->life.generation = message_number(reply, "generation");
    qp->life.producer = qp->life.retired = message_number(reply, "index");
}

int mrc_destroy_qp(struct mrc_qp *qp) {
    if (!qp)
        return fail(EINVAL, "mrc_destroy_qp: no QP");
    struct device *device = qp->context->device;
    pthread_mutex_lock(&device->lock);
    while (qp->unacknowledged)
        pthread_cond_wait(&device->acknowledged, &device->lock);
    int error = connection_release(&device->connection, "destroy_qp", "qp", qp->number);
    if (!error) {
        end_life(qp);
        device->qps[qp->number] = NULL;
        count(qp, -1);
        discard(qp);
    }
    pthread_mutex_unlock(&device->lock);
    return as_code(error);
}

int mrc_get_qpn(struct mrc_qp *qp, uint32_t *number) {
    if (!qp || !number)
        return as_minus_one(fail(EINVAL, "mrc_get_qpn: an argument is NULL"));
    *number = qp->number;
    return 0;
}
