/* Work requests: posting them, and matching the NIC's completions to them. */
#include <arpa/inet.h>

#include "objects.h"

_Static_assert(MRC_MAX_SGES == 3, "pack() fills three gather entries");

static int check_write(const struct mrc_qp *qp, const struct ibv_send_wr *wr) {
    const struct life *life = &qp->life;
    if (life->state != IBV_QPS_RTS && life->state != IBV_QPS_ERR)
        return fail(EINVAL, "mrc_post_send: QP %u has not reached RTS", qp->number);
    if (wr->opcode != IBV_WR_RDMA_WRITE && wr->opcode != IBV_WR_RDMA_WRITE_WITH_IMM)
        return fail(EINVAL, "mrc_post_send: MRC has only Write and Write with Immediate");
    if (wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM && life->given & MRC_QP_MAX_WIMM &&
        !life->attr.wimm.max_wimm)
        return fail(EINVAL, "mrc_post_send: an immediate needs a max_wimm above 0");
    const int most = (int)qp->init.cap.max_send_sge;
    if (wr->num_sge < 0 || wr->num_sge > most || (wr->num_sge && !wr->sg_list))
        return fail(EINVAL, "mrc_post_send: a gather list has 0 to %d entries", most);
    if ((uint16_t)(life->producer - life->retired) == qp->init.cap.max_send_wr)
        return fail(ENOMEM, "mrc_post_send: the send queue of QP %u is full", qp->number);
    return 0;
}

static int pack(const struct mrc_qp *qp, const struct ibv_send_wr *wr, uint8_t *entry,
                uint32_t *length) {
    struct ibv_sge sges[MRC_MAX_SGES] = {0};
    uint64_t total = 0;
    for (int i = 0; i < wr->num_sge; i++) {
        if (wr->sg_list[i].length)
            sges[i] = wr->sg_list[i];
        total += sges[i].length;
        /* Cut short, it could pass for another region's key. */
        if (sges[i].lkey >> MRC_WQE_L_KEY0_BITS)
            return fail(EINVAL, "mrc_post_send: 0x%x is no L_Key of this NIC", sges[i].lkey);
    }
    if (total > MRC_MAX_MESSAGE)
        return fail(EINVAL, "mrc_post_send: a message has at most 2 GiB");
    if (total && wr->send_flags & IBV_SEND_INLINE)
        return fail(EINVAL, "mrc_post_send: IBV_SEND_INLINE is not supported");
    bool immediate = wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    PUT(entry, WQE_OP, immediate ? MRC_WR_WRITE_IMM : MRC_WR_WRITE);
    PUT(entry, WQE_IMMEDIATE, immediate ? ntohl(wr->imm_data) : 0);
    PUT(entry, WQE_SIGNALLED, qp->init.sq_sig_all || wr->send_flags & IBV_SEND_SIGNALED);
    PUT(entry, WQE_REMOTE_ADDRESS, wr->wr.rdma.remote_addr);
    PUT(entry, WQE_R_KEY, wr->wr.rdma.rkey);
#define PUT_SGE(n)                                                                                 \
    (PUT(entry, WQE_ADDRESS##n, sges[n].addr), PUT(entry, WQE_LENGTH##n, sges[n].length),          \
     PUT(entry, WQE_L_KEY##n, sges[n].lkey))
    PUT_SGE(0);
    PUT_SGE(1);
    PUT_SGE(2);
    *length = (uint32_t)total;
    return 0;
}

static struct ibv_wc flushed(const struct mrc_qp *qp, uint64_t wr_id, enum ibv_wc_opcode opcode) {
    return (struct ibv_wc){
        .wr_id = wr_id, .status = IBV_WC_WR_FLUSH_ERR, .opcode = opcode, .qp_num = qp->number};
}

static int flush_at_once(struct mrc_cq *cq, struct ibv_wc wc) {
    int error = backlog_reserve(&cq->backlog, 1);
    if (!error) {
        backlog_add(&cq->backlog, wc);
        channel_notify(cq);
    }
    return error;
}

static int post_write(struct mrc_qp *qp, const struct ibv_send_wr *wr) {
    uint8_t entry[MRC_WQE_BYTES] = {0};
    uint32_t length = 0;
    int error = check_write(qp, wr);
    if (error || (error = pack(qp, wr, entry, &length)))
        return error;
    if (!qp->life.sending)
        return flush_at_once(qp->init.send_cq, flushed(qp, wr->wr_id, IBV_WC_RDMA_WRITE));
    uint32_t slot = qp->life.producer++ & (qp->init.cap.max_send_wr - 1);
    memcpy(qp->ring + slot * MRC_WQE_BYTES, entry, sizeof entry);
    qp->writes[slot] = (struct posted_write){wr->wr_id, length};
    return 0;
}

static int ring_sq(struct mrc_qp *qp) {
    struct message message;
    message_begin(&message, "ring_sq");
    message_add_number(&message, "qp", qp->number);
    message_add_number(&message, "index", qp->life.producer);
    return connection_ring(&qp->context->device->connection, &message);
}

/* It waits for the reply: the program may next tell its peer to write, and MRC has no RNR retry. */
static int ring_rq(struct mrc_qp *qp, uint32_t count) {
    struct message message;
    message_begin(&message, "ring_rq");
    message_add_number(&message, "qp", qp->number);
    message_add_number(&message, "count", count);
    return connection_call(&qp->context->device->connection, &message, NULL);
}

int mrc_post_send(struct mrc_qp *qp, struct ibv_send_wr *list, struct ibv_send_wr **refused) {
    struct ibv_send_wr *wr = list;
    int error = qp ? 0 : fail(EINVAL, "mrc_post_send: no QP");
    if (qp) {
        pthread_mutex_lock(&qp->context->device->lock);
        uint16_t before = qp->life.producer;
        while (wr && !(error = post_write(qp, wr)))
            wr = wr->next;
        if (qp->life.producer != before && ring_sq(qp)) {
            qp->life.producer = before;
            error = EIO;
            wr = list;
        }
        pthread_mutex_unlock(&qp->context->device->lock);
    }
    if (error && refused)
        *refused = wr;
    return as_code(error);
}

/* Its scatter list is not looked at, since the sender names the memory. */
static int post_receive(struct mrc_qp *qp, const struct ibv_recv_wr *wr) {
    struct life *life = &qp->life;
    uint32_t depth = qp->init.cap.max_recv_wr;
    if (life->state == IBV_QPS_RESET)
        return fail(EINVAL, "mrc_post_recv: QP %u is in RESET", qp->number);
    if (life->receives == depth)
        return fail(ENOMEM, "mrc_post_recv: QP %u takes %u receives; see max_recv_wr", qp->number,
                    depth);
    if (life->receives_flushed)
        return flush_at_once(qp->init.recv_cq, flushed(qp, wr->wr_id, IBV_WC_RECV));
    qp->receive_ids[(life->first_receive + life->receives++) % depth] = wr->wr_id;
    return 0;
}

int mrc_post_recv(struct mrc_qp *qp, struct ibv_recv_wr *list, struct ibv_recv_wr **refused) {
    struct ibv_recv_wr *wr = list;
    int error = qp ? 0 : fail(EINVAL, "mrc_post_recv: no QP");
    if (qp) {
        pthread_mutex_lock(&qp->context->device->lock);
        uint32_t before = qp->life.receives;
        while (wr && !(error = post_receive(qp, wr)))
            wr = wr->next;
        if (qp->life.receives != before && ring_rq(qp, qp->life.receives - before)) {
            qp->life.receives = before;
            error = EIO;
            wr = list;
        }
        pthread_mutex_unlock(&qp->context->device->lock);
    }
    if (error && refused)
        *refused = wr;
    return as_minus_one(error);
}

static uint64_t take_receive(struct mrc_qp *qp) {
    uint64_t wr_id = qp->receive_ids[qp->life.first_receive];
    qp->life.first_receive = (qp->life.first_receive + 1) % qp->init.cap.max_recv_wr;
    qp->life.receives--;
    return wr_id;
}

int qp_flush_receives(struct mrc_qp *qp) {
    struct backlog *backlog = &qp->init.recv_cq->backlog;
    int error = backlog_reserve(backlog, qp->life.receives);
    if (error)
        return error;
    qp->life.state = IBV_QPS_ERR;
    qp->life.receives_flushed = true;
    while (qp->life.receives)
        backlog_add(backlog, flushed(qp, take_receive(qp), IBV_WC_RECV));
    return 0;
}

static int complete_receive(struct mrc_qp *qp, const uint8_t *entry, struct ibv_wc *wc) {
    if (!qp->life.receives)
        return fail(EPROTO, "the NIC completed a receive that QP %u has not posted", qp->number);
    wc->wr_id = take_receive(qp);
    wc->opcode = IBV_WC_RECV_RDMA_WITH_IMM;
    wc->wc_flags = IBV_WC_WITH_IMM;
    wc->imm_data = htonl(GET(entry, CQE_VALUE));
    wc->byte_len = GET(entry, CQE_LENGTH);
    return 0;
}

/* It also retires the unsignalled requests before it. */
static int complete_write(struct mrc_qp *qp, const uint8_t *entry, struct ibv_wc *wc) {
    struct life *life = &qp->life;
    uint16_t index = GET(entry, CQE_INDEX);
    if ((uint16_t)(index - life->retired) >= (uint16_t)(life->producer - life->retired))
        return fail(EPROTO, "the NIC completed a write that QP %u has not posted", qp->number);
    const struct posted_write *write = &qp->writes[index & (qp->init.cap.max_send_wr - 1)];
    life->retired = index + 1;
    wc->wr_id = write->wr_id;
    wc->opcode = IBV_WC_RDMA_WRITE;
    wc->byte_len = write->length;
    if ((wc->status = GET(entry, CQE_STATUS)))
        life->state = IBV_QPS_ERR;
    return 0;
}

int qp_complete(struct mrc_qp *qp, struct mrc_cq *cq, const uint8_t *entry) {
    uint64_t kind = GET(entry, CQE_KIND);
    if (kind == MRC_KIND_RECEIVES_FLUSHED)
        return qp_flush_receives(qp);
    struct ibv_wc wc = {.qp_num = qp->number};
    int error = backlog_reserve(&cq->backlog, 1);
    if (!error)
        error = (kind == MRC_KIND_RECEIVE ? complete_receive : complete_write)(qp, entry, &wc);
    if (!error)
        backlog_add(&cq->backlog, wc);
    return error;
}
