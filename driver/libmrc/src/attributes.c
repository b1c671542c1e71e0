/* A QP's states and attributes. The server judges the values; this file puts them in its words. */
#include "objects.h"

#define FOR_RTR (MRC_QP_MAX_WIMM_DEST | MRC_QP_MPR_DEST | MRC_QP_CAP)
#define FOR_RTS (MRC_QP_MAX_WIMM | MRC_QP_MPR | MRC_QP_TIMEOUT | MRC_QP_RETRY_CNT)
#define KNOWN                                                                                      \
    (FOR_RTR | FOR_RTS | MRC_QP_EV_PROFILE_ID | MRC_QP_CC_PROFILE_ID | MRC_QP_HINT |               \
     MRC_QP_VENDOR_CFG)
#define KNOWN_CAPS                                                                                 \
    (MRC_QP_CAP_TRIM_NACK_DEST_UNSUPPORTED | MRC_QP_CAP_DYNAMIC_MPR |                              \
     MRC_QP_CAP_SVC_TIME_DEST_UNSUPPORTED)
#define VERBS_FOR_RTR (IBV_QP_AV | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_PATH_MTU)
/* What RC needs and MRC does not. Programs pass them all the same. */
#define VERBS_IGNORED                                                                              \
    (IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |   \
     IBV_QP_RNR_RETRY | IBV_QP_MIN_RNR_TIMER | IBV_QP_MAX_QP_RD_ATOMIC |                           \
     IBV_QP_MAX_DEST_RD_ATOMIC)
#define VERBS_KNOWN                                                                                \
    (IBV_QP_STATE | IBV_QP_CUR_STATE | IBV_QP_SQ_PSN | VERBS_FOR_RTR | VERBS_IGNORED)
/* Verbs ignore a PSN's upper bits, and programs give random ones. */
#define PSN_MASK 0xffffff

static const char *const STATES[IBV_QPS_ERR + 1] = {[IBV_QPS_RESET] = "RESET",
                                                    [IBV_QPS_INIT] = "INIT",
                                                    [IBV_QPS_RTR] = "RTR",
                                                    [IBV_QPS_RTS] = "RTS",
                                                    [IBV_QPS_ERR] = "ERR"};

/* The arguments of one mrc_modify_qp. */
struct change {
    const struct ibv_qp_attr *verbs;
    const struct mrc_qp_attr *attr;
    int verbs_mask, mask;
    enum ibv_qp_state from, to;
};

static bool enters(const struct change *change, enum ibv_qp_state state) {
    return change->to == state && change->from != state;
}

static int check_move(const struct change *change) {
    enum ibv_qp_state from = change->from, to = change->to;
    if ((unsigned)to > IBV_QPS_ERR || !STATES[to])
        return fail(EINVAL, "mrc_modify_qp: MRC has no state %d", to);
    if (change->verbs_mask & IBV_QP_CUR_STATE && change->verbs->cur_qp_state != from)
        return fail(EINVAL, "mrc_modify_qp: the QP is in %s, not in cur_qp_state", STATES[from]);
    if (to != IBV_QPS_RESET && to != IBV_QPS_ERR && to != from && to != from + 1)
        return fail(EINVAL, "mrc_modify_qp: no way leads from %s to %s", STATES[from], STATES[to]);
    if (to == IBV_QPS_RESET || to == IBV_QPS_ERR)
        return 0;
    if ((change->verbs_mask & VERBS_FOR_RTR) != (enters(change, IBV_QPS_RTR) ? VERBS_FOR_RTR : 0))
        return fail(EINVAL, "mrc_modify_qp: the move to RTR, and no other, takes all of IBV_QP_AV, "
                            "IBV_QP_DEST_QPN, IBV_QP_RQ_PSN and IBV_QP_PATH_MTU");
    if (!(change->verbs_mask & IBV_QP_SQ_PSN) == enters(change, IBV_QPS_RTS))
        return fail(EINVAL, "mrc_modify_qp: the move to RTS, and no other, takes IBV_QP_SQ_PSN");
    return 0;
}

static int check_values(const struct mrc_qp *qp, const struct change *change) {
    const struct ibv_qp_attr *verbs = change->verbs;
    const struct mrc_qp_attr *attr = change->attr;
    int mask = change->mask;
    if (change->verbs_mask & ~VERBS_KNOWN || mask & ~KNOWN ||
        (mask & MRC_QP_CAP && attr->cap & ~KNOWN_CAPS))
        return fail(EINVAL, "mrc_modify_qp: a mask or `cap` has a bit that MRC does not know");
    if (enters(change, IBV_QPS_RTR) &&
        (verbs->path_mtu < IBV_MTU_256 || verbs->path_mtu > IBV_MTU_4096))
        return fail(EINVAL, "mrc_modify_qp: path_mtu must be one of the IBV_MTU_ values");
    if ((mask & MRC_QP_EV_PROFILE_ID && attr->profile.ev_profile_id) ||
        (mask & MRC_QP_CC_PROFILE_ID && attr->profile.cc_profile_id))
        return fail(EINVAL, "mrc_modify_qp: the only EV and CC profile is 0, the default");
    if (mask & MRC_QP_HINT && attr->qp_hint &&
        attr->qp_hint->context->device != qp->context->device)
        return fail(EINVAL, "mrc_modify_qp: the hint is another device's");
    return 0;
}

static void merge(struct mrc_qp_attr *to, const struct mrc_qp_attr *from, int mask) {
    if (mask & MRC_QP_MAX_WIMM)
        to->wimm.max_wimm = from->wimm.max_wimm;
    if (mask & MRC_QP_MAX_WIMM_DEST)
        to->wimm.max_wimm_dest = from->wimm.max_wimm_dest;
    if (mask & MRC_QP_MPR)
        to->mpr.mpr = from->mpr.mpr;
    if (mask & MRC_QP_MPR_DEST)
        to->mpr.mpr_dest = from->mpr.mpr_dest;
    if (mask & MRC_QP_TIMEOUT)
        to->timeout = from->timeout;
    if (mask & MRC_QP_RETRY_CNT)
        to->retry = from->retry;
    if (mask & MRC_QP_CAP)
        to->cap = from->cap;
    if (mask & MRC_QP_VENDOR_CFG)
        memcpy(to->vendor_cfg, from->vendor_cfg, sizeof to->vendor_cfg);
}

static void add_attributes(struct message *message, const struct mrc_qp_attr *attr, int mask) {
    if (mask & MRC_QP_MAX_WIMM)
        message_add_number(message, "max_wimm", attr->wimm.max_wimm);
    if (mask & MRC_QP_MAX_WIMM_DEST)
        message_add_number(message, "max_wimm_dest", attr->wimm.max_wimm_dest);
    if (mask & MRC_QP_MPR)
        message_add_number(message, "mpr", attr->mpr.mpr * MRC_MPR_UNIT);
    if (mask & MRC_QP_MPR_DEST)
        message_add_number(message, "mpr_dest", attr->mpr.mpr_dest * MRC_MPR_UNIT);
    if (mask & MRC_QP_TIMEOUT)
        message_add_number(message, "timeout", attr->timeout);
    if (mask & MRC_QP_RETRY_CNT) {
        message_add_number(message, "retry_linear", attr->retry.linear_cnt);
        message_add_number(message, "retry_exponential", attr->retry.exp_cnt);
    }
    if (mask & MRC_QP_CAP) {
        message_add_flag(message, "dynamic_mpr", attr->cap & MRC_QP_CAP_DYNAMIC_MPR);
        message_add_flag(message, "trim_nack",
                         !(attr->cap & MRC_QP_CAP_TRIM_NACK_DEST_UNSUPPORTED));
        message_add_flag(message, "service_time",
                         !(attr->cap & MRC_QP_CAP_SVC_TIME_DEST_UNSUPPORTED));
    }
}

/* Which to tell the server now. One that comes early waits for its move; a late one it judges. */
static int due(const struct change *change, int given) {
    if (enters(change, IBV_QPS_RTR))
        return given & FOR_RTR;
    if (enters(change, IBV_QPS_RTS))
        return (given & FOR_RTS) | (change->mask & FOR_RTR);
    if (change->to == IBV_QPS_RTR)
        return change->mask & FOR_RTR;
    return change->to == IBV_QPS_RTS ? change->mask : 0;
}

static int ask(struct mrc_qp *qp, const struct change *change, struct message *message) {
    const struct ibv_qp_attr *verbs = change->verbs;
    struct mrc_qp_attr attr = qp->life.attr;
    merge(&attr, change->attr, change->mask);
    message_begin(message, "modify_qp");
    message_add_number(message, "qp", qp->number);
    if (change->to != change->from)
        message_add_text(message, "state", STATES[change->to]);
    if (enters(change, IBV_QPS_RTR)) {
        message_add_gid(message, "dest_gid", verbs->ah_attr.grh.dgid.raw);
        message_add_number(message, "dest_qp", verbs->dest_qp_num);
        message_add_number(message, "rq_psn", verbs->rq_psn & PSN_MASK);
        message_add_number(message, "mtu", mtu_bytes(verbs->path_mtu));
        if (verbs->ah_attr.grh.traffic_class >> 2)
            message_add_number(message, "dscp", verbs->ah_attr.grh.traffic_class >> 2);
    }
    if (enters(change, IBV_QPS_RTS))
        message_add_number(message, "sq_psn", verbs->sq_psn & PSN_MASK);
    add_attributes(message, &attr, due(change, qp->life.given | change->mask));
    return connection_call(&qp->context->device->connection, message, NULL);
}

static void remember(struct mrc_qp *qp, const struct change *change) {
    struct life *life = &qp->life;
    merge(&life->attr, change->attr, change->mask);
    life->given |= change->mask;
    if (change->mask & MRC_QP_HINT)
        qp_set_hint(qp, change->attr->qp_hint);
    if (change->verbs_mask & IBV_QP_ACCESS_FLAGS)
        life->verbs.qp_access_flags = change->verbs->qp_access_flags;
    if (change->verbs_mask & IBV_QP_PORT)
        life->verbs.port_num = change->verbs->port_num;
    if (enters(change, IBV_QPS_RTR))
        life->verbs.ah_attr = change->verbs->ah_attr;
}

static int modify(struct mrc_qp *qp, const struct change *change) {
    struct life *life = &qp->life;
    struct message reply;
    int error = check_move(change);
    if (error || (error = check_values(qp, change)))
        return error;
    /* Generations wrap, so entries of earlier lives are dropped while none can pass for ours. */
    if (enters(change, IBV_QPS_RTR) &&
        ((error = cq_drain(qp->init.send_cq)) || (error = cq_drain(qp->init.recv_cq))))
        return error;
    if ((error = ask(qp, change, &reply)))
        return error;
    if (change->to == IBV_QPS_RESET) {
        qp_begin_life(qp, &reply);
        return 0;
    }
    remember(qp, change);
    life->state = change->to;
    life->generation = message_number(&reply, "generation");
    if (!life->sending)
        life->producer = life->retired = message_number(&reply, "index");
    life->receiving |= change->to == IBV_QPS_RTR;
    life->sending |= change->to == IBV_QPS_RTS;
    if (change->to == IBV_QPS_ERR && !life->receiving) {
        error = qp_flush_receives(qp);
        channel_notify(qp->init.recv_cq);
    }
    return error;
}

int mrc_modify_qp(struct mrc_qp *qp, struct ibv_qp_attr *verbs, int verbs_mask,
                  struct mrc_qp_attr *attr, int mask) {
    if (!qp || (verbs_mask && !verbs) || (mask && !attr))
        return fail(EINVAL, "mrc_modify_qp: an argument is NULL");
    pthread_mutex_lock(&qp->context->device->lock);
    struct change change = {.verbs = verbs,
                            .attr = attr,
                            .verbs_mask = verbs_mask,
                            .mask = mask,
                            .from = qp->life.state,
                            .to = verbs_mask & IBV_QP_STATE ? verbs->qp_state : qp->life.state};
    int error = modify(qp, &change);
    pthread_mutex_unlock(&qp->context->device->lock);
    return as_code(error);
}

static void read_verbs(const struct mrc_qp *qp, const struct message *reply,
                       struct ibv_qp_attr *verbs) {
    *verbs = qp->life.verbs;
    verbs->qp_state = verbs->cur_qp_state = qp->life.state;
    verbs->cap = qp->init.cap;
    verbs->path_mtu = mtu_code(message_number(reply, "mtu"));
    verbs->dest_qp_num = message_number(reply, "dest_qp");
    verbs->rq_psn = message_number(reply, "rq_psn");
    verbs->sq_psn = message_number(reply, "sq_psn");
}

static void read_attributes(const struct life *life, const struct message *reply,
                            struct mrc_qp_attr *attr) {
    *attr = life->attr;
    attr->mpr.mpr = message_number(reply, "mpr") / MRC_MPR_UNIT;
    attr->mpr.mpr_dest = message_number(reply, "mpr_dest") / MRC_MPR_UNIT;
    attr->wimm.max_wimm = message_number(reply, "max_wimm");
    attr->wimm.max_wimm_dest = message_number(reply, "max_wimm_dest");
    attr->timeout = message_number(reply, "timeout");
    attr->retry.linear_cnt = message_number(reply, "retry_linear");
    attr->retry.exp_cnt = message_number(reply, "retry_exponential");
    int waiting = (life->receiving ? 0 : FOR_RTR) | (life->sending ? 0 : FOR_RTS);
    merge(attr, &life->attr, life->given & waiting);
}

int mrc_query_qp(struct mrc_qp *qp, struct ibv_qp_attr *verbs, int verbs_mask,
                 struct mrc_qp_attr *attr, int mask, struct mrc_qp_init_attr *init) {
    if (!qp || (verbs_mask && !verbs) || (mask && !attr))
        return fail(EINVAL, "mrc_query_qp: an argument is NULL");
    struct device *device = qp->context->device;
    struct message message;
    message_begin(&message, "query_qp");
    message_add_number(&message, "qp", qp->number);
    pthread_mutex_lock(&device->lock);
    int error = connection_call(&device->connection, &message, NULL);
    if (!error && message_is(&message, "state", "ERR"))
        qp->life.state = IBV_QPS_ERR;
    if (!error && verbs)
        read_verbs(qp, &message, verbs);
    if (!error && attr)
        read_attributes(&qp->life, &message, attr);
    if (!error && init)
        *init = qp->init;
    pthread_mutex_unlock(&device->lock);
    return as_code(error);
}
