/* QP hints. The NIC shares its resources out as traffic comes, so they stay in this process. */
#include <stdlib.h>

#include "objects.h"

#define ALL                                                                                        \
    (MRC_QP_HINT_NUM_QPS_PER_PEER | MRC_QP_HINT_NUM_SEND_PEERS |                                   \
     MRC_QP_HINT_NUM_REMOTE_RECV_PEERS | MRC_QP_HINT_VENDOR_CFG)

static void copy(struct mrc_qp_hint_attr *to, const struct mrc_qp_hint_attr *from, int mask) {
    if (mask & MRC_QP_HINT_NUM_QPS_PER_PEER)
        to->num_qps_per_peer = from->num_qps_per_peer;
    if (mask & MRC_QP_HINT_NUM_SEND_PEERS)
        to->num_send_peers = from->num_send_peers;
    if (mask & MRC_QP_HINT_NUM_REMOTE_RECV_PEERS)
        to->num_remote_recv_peers = from->num_remote_recv_peers;
    if (mask & MRC_QP_HINT_VENDOR_CFG)
        memcpy(to->vendor_cfg, from->vendor_cfg, sizeof to->vendor_cfg);
}

static int check(const struct mrc_qp_hint_attr *attr) {
    if (attr->num_qps_per_peer < 0 || attr->num_send_peers < 0 || attr->num_remote_recv_peers < 0)
        return fail(EINVAL, "a hint's numbers cannot be negative");
    return 0;
}

struct mrc_qp_hint *mrc_create_qp_hint(struct mrc_context *context,
                                       struct mrc_qp_hint_init_attr *init) {
    if (!context || !init)
        return as_null(fail(EINVAL, "mrc_create_qp_hint: an argument is NULL"));
    if (check(&init->attr))
        return NULL;
    struct device *device = context->device;
    pthread_mutex_lock(&device->lock);
    struct mrc_qp_hint *hint = context->hints < device->max_qps ? malloc(sizeof *hint) : NULL;
    if (hint) {
        *hint = (struct mrc_qp_hint){.context = context, .attr = init->attr};
        context->hints++;
    }
    pthread_mutex_unlock(&device->lock);
    return hint ? hint : as_null(fail(ENOMEM, "mrc_create_qp_hint: no room for another hint"));
}

int mrc_query_qp_hint(struct mrc_qp_hint *hint, struct mrc_qp_hint_attr *attr, int mask) {
    if (!hint || !attr || mask & ~ALL)
        return as_minus_one(
            fail(EINVAL, "mrc_query_qp_hint: a NULL argument or an unknown attribute"));
    pthread_mutex_lock(&hint->context->device->lock);
    copy(attr, &hint->attr, mask);
    pthread_mutex_unlock(&hint->context->device->lock);
    return 0;
}

int mrc_modify_qp_hint(struct mrc_qp_hint *hint, struct mrc_qp_hint_attr *attr, int mask) {
    if (!hint || !attr || mask & ~ALL)
        return as_minus_one(
            fail(EINVAL, "mrc_modify_qp_hint: a NULL argument or an unknown attribute"));
    pthread_mutex_lock(&hint->context->device->lock);
    struct mrc_qp_hint_attr changed = hint->attr;
    copy(&changed, attr, mask);
    int error = check(&changed);
    if (!error)
        hint->attr = changed;
    pthread_mutex_unlock(&hint->context->device->lock);
    return as_minus_one(error);
}

int mrc_destroy_qp_hint(struct mrc_qp_hint *hint) {
    if (!hint)
        return as_minus_one(fail(EINVAL, "mrc_destroy_qp_hint: no hint"));
    struct mrc_context *context = hint->context;
    pthread_mutex_lock(&context->device->lock);
    bool busy = hint->users;
    context->hints -= !busy;
    pthread_mutex_unlock(&context->device->lock);
    if (busy)
        return as_minus_one(fail(EBUSY, "mrc_destroy_qp_hint: a QP still has it"));
    free(hint);
    return 0;
}

void qp_set_hint(struct mrc_qp *qp, struct mrc_qp_hint *hint) {
    if (qp->life.attr.qp_hint)
        qp->life.attr.qp_hint->users--;
    if ((qp->life.attr.qp_hint = hint))
        hint->users++;
}
