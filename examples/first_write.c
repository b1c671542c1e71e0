/* One RDMA Write in C, from mrc0 to mrc1 of `mrc serve`. Link it with `mrc libmrc`'s library. */

#include <mrc.h>
#include <stdio.h>
#include <stdlib.h>

#define NEED(call) ((call) ? (void)0 : (perror(#call), exit(1)))

struct end {
    struct mrc_cq *cq;
    struct mrc_qp *qp;
    struct ibv_mr *mr;
    union ibv_gid gid;
    uint32_t qp_number;
    char memory[64];
};

static void open_end(struct end *end, struct ibv_device *device) {
    struct ibv_context *verbs;
    struct mrc_context *context;
    struct ibv_pd *pd;
    NEED(verbs = ibv_open_device(device));
    NEED(context = mrc_create_context(verbs, NULL));
    NEED(pd = ibv_alloc_pd(verbs));
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    NEED(end->mr = ibv_reg_mr(pd, end->memory, sizeof end->memory, access));
    NEED(end->cq = mrc_create_cq(context, 16, NULL, NULL, 0));
    struct mrc_qp_init_attr init = {
        .pd = pd, .send_cq = end->cq, .recv_cq = end->cq, .cap.max_send_wr = 16};
    NEED(end->qp = mrc_create_qp(context, &init));
    NEED(!mrc_get_qpn(end->qp, &end->qp_number));
    NEED(!ibv_query_gid(verbs, 1, 0, &end->gid));
}

/* Two processes would swap their GIDs, QP numbers and first PSNs over TCP. Both PSNs are 0 here. */
static void connect_end(struct end *end, const struct end *peer) {
    struct ibv_qp_attr attr = {.ah_attr = {.is_global = 1, .grh.dgid = peer->gid},
                               .dest_qp_num = peer->qp_number,
                               .path_mtu = IBV_MTU_4096};
    int path = IBV_QP_AV | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_PATH_MTU;
    attr.qp_state = IBV_QPS_INIT;
    NEED(!mrc_modify_qp(end->qp, &attr, IBV_QP_STATE, NULL, 0));
    attr.qp_state = IBV_QPS_RTR;
    NEED(!mrc_modify_qp(end->qp, &attr, IBV_QP_STATE | path, NULL, 0));
    attr.qp_state = IBV_QPS_RTS;
    NEED(!mrc_modify_qp(end->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN, NULL, 0));
}

int main(void) {
    static struct end a = {.memory = "Hello over MRC"}, b;
    int count;
    struct ibv_device **devices;
    NEED(devices = ibv_get_device_list(&count));
    if (count < 2) {
        fprintf(stderr, "This needs two devices, and found %d\n", count);
        return 1;
    }
    open_end(&a, devices[0]);
    open_end(&b, devices[1]);
    ibv_free_device_list(devices);
    connect_end(&a, &b);
    connect_end(&b, &a);

    struct ibv_sge source = {(uintptr_t)a.memory, sizeof a.memory, a.mr->lkey};
    struct ibv_send_wr *refused,
        write = {
            .opcode = IBV_WR_RDMA_WRITE,
            .send_flags = IBV_SEND_SIGNALED,
            .sg_list = &source,
            .num_sge = 1,
            .wr.rdma = {.remote_addr = (uintptr_t)b.memory, .rkey = b.mr->rkey},
        };
    NEED(!mrc_post_send(a.qp, &write, &refused));
    struct ibv_wc wc;
    do
        NEED((count = mrc_poll_cq(a.cq, 1, &wc)) >= 0);
    while (!count);

    /* The server frees what a process leaves. */
    printf("%s: mrc1's memory holds \"%s\"\n", ibv_wc_status_str(wc.status), b.memory);
    return wc.status != IBV_WC_SUCCESS || strcmp(a.memory, b.memory);
}
