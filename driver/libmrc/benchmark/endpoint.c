/* One end of a benchmark: its device, its memory and its connected QPs. */
#include <arpa/inet.h>
#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "bench.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

static void need(bool done, const char *what) {
    if (!done)
        die("cannot %s: %m%s", what, getenv("MRC_DEBUG") ? "" : " (MRC_DEBUG=1 says why)");
}

static struct ibv_context *open_device(const char *name) {
    struct ibv_device **list = ibv_get_device_list(NULL), **device = list;
    need(list, "list the devices");
    while (*device && name && strcmp(ibv_get_device_name(*device), name))
        device++;
    if (!*device)
        die("there is no device%s%s", name ? " called " : "", name ? name : "");
    struct ibv_context *verbs = ibv_open_device(*device);
    need(verbs, "open the device");
    ibv_free_device_list(list);
    return verbs;
}

static void agree(const struct endpoint *end, char kind) {
    const struct options *o = end->options;
    uint64_t mine[] = {(uint64_t)kind, o->size,      o->all,      o->iterations, o->qps,
                       o->mtu,         o->immediate, o->rx_depth, o->check},
             theirs[COUNT(mine)];
    tcp_exchange(end->socket, mine, theirs, COUNT(mine));
    if (memcmp(mine, theirs, sizeof mine))
        die("both ends need the same program and the same -s, -a, -n, -q, -m, -r, --write_with_imm "
            "and --check");
}

static void make_memory(struct endpoint *end) {
    size_t source_bytes = (size_t)end->options->size + SHIFTS;
    end->source = allocate(source_bytes + end->target_bytes, 1);
    end->target = end->source + source_bytes;
    /* The same at both ends, and never 0, which is what a byte that did not arrive holds. */
    uint32_t state = 1;
    for (size_t i = 0; i < source_bytes; i++)
        end->source[i] = (uint8_t)(((state = state * 1664525 + 1013904223) >> 24) % 255 + 1);
    end->mr = ibv_reg_mr(end->pd, end->source, source_bytes + end->target_bytes,
                         IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    need(end->mr, "register the memory");
}

static struct mrc_qp *connect_qp(const struct endpoint *end, struct ibv_ah_attr path) {
    const struct options *o = end->options;
    struct mrc_qp_init_attr init = {.send_cq = end->send_cq,
                                    .recv_cq = end->recv_cq,
                                    .pd = end->pd,
                                    .cap = {.max_send_wr = o->tx_depth,
                                            .max_recv_wr = o->immediate ? o->rx_depth : 0,
                                            .max_send_sge = 1}};
    struct mrc_qp *qp = mrc_create_qp(end->context, &init);
    uint32_t number;
    need(qp && !mrc_get_qpn(qp, &number), "create a QP");
    uint64_t mine[] = {number, (uint64_t)lrand48() & 0xffffff}, theirs[COUNT(mine)];
    tcp_exchange(end->socket, mine, theirs, COUNT(mine));
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT,
                               .ah_attr = path,
                               .path_mtu = __builtin_ctz(o->mtu / 128),
                               .dest_qp_num = theirs[0],
                               .rq_psn = theirs[1],
                               .sq_psn = mine[1]};
    need(!mrc_modify_qp(qp, &attr, IBV_QP_STATE, NULL, 0), "move a QP to INIT");
    attr.qp_state = IBV_QPS_RTR;
    int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    need(!mrc_modify_qp(qp, &attr, mask, NULL, 0), "move a QP to RTR");
    attr.qp_state = IBV_QPS_RTS;
    need(!mrc_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN, NULL, 0), "move a QP to RTS");
    return qp;
}

struct endpoint open_endpoint(const struct options *o, size_t target_bytes, char kind) {
    struct endpoint end = {
        .options = o, .verbs = open_device(o->device), .target_bytes = target_bytes};
    need((end.context = mrc_create_context(end.verbs, NULL)), "create a context");
    need((end.pd = ibv_alloc_pd(end.verbs)), "allocate a PD");
    union ibv_gid gid;
    struct ibv_device_attr limits;
    need(!ibv_query_gid(end.verbs, 1, (int)o->gid_index, &gid), "get that GID");
    need(!ibv_query_device(end.verbs, &limits), "query the device");
    int sends = (int)(o->qps * o->tx_depth),
        receives = o->immediate ? (int)(o->qps * (o->rx_depth + 1)) : 1;
    end.send_cq =
        mrc_create_cq(end.context, sends < limits.max_cqe ? sends : limits.max_cqe, NULL, NULL, 0);
    need(end.send_cq && (end.recv_cq = mrc_create_cq(end.context, receives, NULL, NULL, 0)),
         "create a CQ");
    make_memory(&end);

    end.socket = tcp_meet(o);
    agree(&end, kind);
    uint64_t mine[] = {be64toh(gid.global.subnet_prefix), be64toh(gid.global.interface_id),
                       (uintptr_t)end.target, end.mr->rkey},
             theirs[COUNT(mine)];
    tcp_exchange(end.socket, mine, theirs, COUNT(mine));
    struct ibv_ah_attr path = {
        .is_global = 1, .port_num = 1, .grh.sgid_index = (uint8_t)o->gid_index};
    path.grh.dgid.global.subnet_prefix = htobe64(theirs[0]);
    path.grh.dgid.global.interface_id = htobe64(theirs[1]);
    end.peer_target = theirs[2];
    end.peer_key = theirs[3];
    srand48(time(NULL) ^ getpid());
    end.qps = allocate(o->qps, sizeof *end.qps);
    for (uint32_t qp = 0; qp < o->qps; qp++)
        end.qps[qp] = connect_qp(&end, path);
    return end;
}

void close_endpoint(struct endpoint *end) {
    /* Until the peer has all its completions, it may still need our acknowledgements. */
    tcp_barrier(end->socket);
    close(end->socket);
    for (uint32_t qp = 0; qp < end->options->qps; qp++)
        need(!mrc_destroy_qp(end->qps[qp]), "destroy a QP");
    need(!mrc_destroy_cq(end->send_cq) && !mrc_destroy_cq(end->recv_cq) && !ibv_dereg_mr(end->mr) &&
             !ibv_dealloc_pd(end->pd) && !mrc_destroy_context(end->context) &&
             !ibv_close_device(end->verbs),
         "close the device");
    free(end->qps);
    free(end->source);
}

void print_rule(void) {
    puts("---------------------------------------------------------------------------------------");
    fflush(stdout);
}

void print_heading(const struct endpoint *end, const char *test, const char *columns) {
    const struct options *o = end->options;
    print_rule();
    printf(" RDMA_Write%s %s Test on %s: %u QP%s, MTU %u, data %s, wall-clock time\n",
           o->immediate ? "_imm" : "", test, ibv_get_device_name(end->verbs->device), o->qps,
           o->qps > 1 ? "s" : "", o->mtu, o->check ? "checked" : "not checked");
    print_rule();
    puts(columns);
}

void prepare_write(const struct endpoint *end, struct ibv_send_wr *wr, struct ibv_sge *sge,
                   uint32_t qp, uint32_t number, const uint8_t *from, uint32_t size, size_t to) {
    *sge = (struct ibv_sge){.addr = (uintptr_t)from, .length = size, .lkey = end->mr->lkey};
    *wr = (struct ibv_send_wr){
        .wr_id = (uint64_t)qp << 32 | number,
        .sg_list = sge,
        .num_sge = 1,
        .opcode = end->options->immediate ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED,
        .imm_data = htonl(number),
        .wr.rdma = {.remote_addr = end->peer_target + to, .rkey = (uint32_t)end->peer_key},
    };
}

void post_writes(const struct endpoint *end, uint32_t qp, struct ibv_send_wr *list) {
    struct ibv_send_wr *refused;
    need(!mrc_post_send(end->qps[qp], list, &refused), "post a write");
}

void post_receives(const struct endpoint *end, uint32_t qp, uint32_t first, uint32_t count) {
    struct ibv_recv_wr *list = allocate(count, sizeof *list), *refused;
    for (uint32_t i = 0; i < count; i++) {
        list[i].wr_id = (uint64_t)qp << 32 | (first + i);
        list[i].next = i + 1 < count ? list + i + 1 : NULL;
    }
    need(!mrc_post_recv(end->qps[qp], list, &refused), "post a receive");
    free(list);
}

int poll_successes(const struct endpoint *end, struct mrc_cq *cq, int most, struct ibv_wc *wc) {
    int count = mrc_poll_cq(cq, most, wc);
    need(count >= 0, "poll for completions");
    if (!count)
        tcp_check_peer(end->socket);
    for (int i = 0; i < count; i++)
        if (wc[i].status != IBV_WC_SUCCESS)
            die("message %u of QP %u failed: %s", (uint32_t)wc[i].wr_id, wc[i].qp_num,
                ibv_wc_status_str(wc[i].status));
    return count;
}

void check_receive(const struct ibv_wc *wc, uint32_t size) {
    if (ntohl(wc->imm_data) != (uint32_t)wc->wr_id || wc->byte_len != size)
        die("message %u of %u bytes arrived as message %u of %u bytes", (uint32_t)wc->wr_id, size,
            ntohl(wc->imm_data), wc->byte_len);
}

void check_data(const uint8_t *found, const uint8_t *wanted, size_t bytes, uint32_t size) {
    for (size_t i = 0; i < bytes; i++)
        if (found[i] != wanted[i])
            die("wrong data: byte %zu of a message of %u is 0x%02x, not 0x%02x", i, size, found[i],
                wanted[i]);
}

double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}
