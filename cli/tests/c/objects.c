/* Devices, memory, hints and the attributes of QPs. */
#include <sys/mman.h>

#include "support.h"

CASE(a_device_describes_itself) {
    open_ends((struct shape){0});
    CHECK(!strcmp(ibv_get_device_name(b.verbs->device), "mrc1"));
    struct ibv_device_attr_ex device;
    CHECK(!ibv_query_device_ex(a.verbs, NULL, &device));
    CHECK(device.orig_attr.phys_port_cnt == 2 && device.orig_attr.max_sge == 3);
    CHECK(device.orig_attr.node_guid == ibv_get_device_guid(a.verbs->device));
    CHECK(device.orig_attr.node_guid != ibv_get_device_guid(b.verbs->device));
    struct ibv_port_attr port;
    CHECK(!ibv_query_port(a.verbs, 2, &port));
    CHECK(port.state == IBV_PORT_ACTIVE && port.active_mtu == IBV_MTU_4096);
    CHECK(port.link_layer == IBV_LINK_LAYER_ETHERNET && port.active_speed == 4);
    REFUSED(ibv_query_port(a.verbs, 3, &port), EINVAL, EINVAL);
    union ibv_gid gid;
    struct ibv_gid_entry entry;
    CHECK(!ibv_query_gid(a.verbs, 1, 0, &gid) && !ibv_query_gid_ex(a.verbs, 1, 3, &entry, 0));
    CHECK(!memcmp(&gid, &entry.gid, sizeof gid));
    REFUSED(ibv_query_gid(a.verbs, 1, 4, &gid), -1, EINVAL);
    REFUSED(ibv_query_gid(a.verbs, 0, 0, &gid), -1, EINVAL);
    REFUSED(ibv_create_cq(a.verbs, 1, NULL, NULL, 0), NULL, EOPNOTSUPP);

    struct mrc_device_attr attr;
    int supported = 0;
    CHECK(!mrc_query_device_ex(a.verbs, a.context, &attr, &supported) && supported);
    CHECK(attr.mpr_attr.max_mpr == 1 && attr.wimm_attr.max_wimm_dest == 32);
    REFUSED(mrc_query_device_ex(a.verbs, b.context, &attr, &supported), -1, EINVAL);
    struct mrc_context_attr wanted = {0};
    mrc_query_version(&wanted.mrc_api_version_used, NULL, NULL, NULL);
    CHECK(wanted.mrc_api_version_used++ == 0x01000001);
    REFUSED(mrc_create_context(a.verbs, &wanted), NULL, EOPNOTSUPP);
}

CASE(descriptors_are_closed_on_exec) {
    open_ends((struct shape){0});
    int seen = 0;
    for (int fd = 3, flags; fd < 100; fd++)
        if ((flags = fcntl(fd, F_GETFD)) >= 0 && ++seen)
            CHECK(flags & FD_CLOEXEC);
    CHECK(seen >= 6);
}

CASE(what_is_in_use_cannot_be_destroyed) {
    open_connected((struct shape){0});
    REFUSED(mrc_destroy_cq(a.cq), EBUSY, EBUSY);
    REFUSED(mrc_destroy_comp_channel(a.channel), EBUSY, EBUSY);
    REFUSED(ibv_dealloc_pd(a.pd), EBUSY, EBUSY);
    REFUSED(mrc_destroy_context(a.context), -1, EBUSY);
    REFUSED(ibv_close_device(a.verbs), -1, EBUSY);
    CHECK(!post_write(1, 0, 10));
    expect(a.cq, 1, IBV_WC_SUCCESS);
}

CASE(queues_that_cannot_be_are_refused) {
    open_ends((struct shape){0});
    REFUSED(mrc_create_cq(a.context, 0, NULL, NULL, 0), NULL, EINVAL);
    REFUSED(mrc_create_cq(a.context, 32769, NULL, NULL, 0), NULL, EINVAL);
    REFUSED(mrc_create_cq(a.context, 8, NULL, b.channel, 0), NULL, EINVAL);
    struct mrc_qp_init_attr good = {.send_cq = a.cq,
                                    .recv_cq = a.cq,
                                    .pd = a.pd,
                                    .cap = {.max_send_wr = 5, .max_inline_data = 64}},
                            bad[5] = {good, good, good, good, good};
    bad[0].pd = b.pd;
    bad[1].recv_cq = NULL;
    bad[2].cap.max_send_sge = 4;
    bad[3].cap.max_send_wr = 32769;
    bad[4].cap.max_recv_wr = 32769;
    for (int i = 0; i < 5; i++)
        REFUSED(mrc_create_qp(a.context, bad + i), NULL, EINVAL);
    struct mrc_qp *qp = mrc_create_qp(a.context, &good);
    CHECK(qp && good.cap.max_send_wr == 8 && good.cap.max_inline_data == 0);
    CHECK(!mrc_destroy_qp(qp));
    good.send_ops_flags = IBV_QP_EX_WITH_RDMA_READ;
    REFUSED(mrc_create_qp(a.context, &good), NULL, EOPNOTSUPP);
}

CASE(memory_needs_the_rights_that_are_asked_for) {
    open_ends((struct shape){0});
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    uint8_t *pages =
        mmap(NULL, 6 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(!mprotect(pages + page, page, PROT_READ) && !mprotect(pages + 2 * page, page, PROT_NONE));
    CHECK(!munmap(pages + 4 * page, page));
    REFUSED(ibv_reg_mr(a.pd, pages, page + 1, WRITABLE), NULL, EFAULT);
    REFUSED(ibv_reg_mr(a.pd, pages, 2 * page + 1, 0), NULL, EFAULT);
    REFUSED(ibv_reg_mr(a.pd, pages + 3 * page, 3 * page, 0), NULL, EFAULT);
    REFUSED(ibv_reg_mr(a.pd, NULL, 1, 0), NULL, EFAULT);
    REFUSED(ibv_reg_mr(a.pd, pages, SIZE_MAX, 0), NULL, EINVAL);
    REFUSED(ibv_reg_mr(a.pd, pages, page, IBV_ACCESS_REMOTE_WRITE), NULL, EINVAL);
    REFUSED(ibv_reg_mr(a.pd, pages, page, IBV_ACCESS_ON_DEMAND), NULL, EOPNOTSUPP);
    CHECK(!ibv_dereg_mr(ibv_reg_mr(a.pd, pages, 2 * page, 0)));
    CHECK(!ibv_dereg_mr(ibv_reg_mr(a.pd, pages, page, WRITABLE | IBV_ACCESS_RELAXED_ORDERING)));
}

CASE(a_region_is_addressed_by_its_iova) {
    open_connected((struct shape){0});
    struct ibv_mr *from = ibv_reg_mr(a.pd, a.memory + 100, 500, IBV_ACCESS_ZERO_BASED);
    struct ibv_mr *to = ibv_reg_mr_iova(b.pd, b.memory + 7, 500, 0xabc000000001, WRITABLE);
    CHECK(from && to);
    struct request request;
    prepare(&request, 1, 0, 0);
    request.sges[0] = (struct ibv_sge){20, 300, from->lkey};
    request.wr.wr.rdma.remote_addr = 0xabc000000001 + 3;
    request.wr.wr.rdma.rkey = to->rkey;
    CHECK(!post(a.qp, &request));
    expect(a.cq, 1, IBV_WC_SUCCESS);
    CHECK(!memcmp(b.memory + 10, a.memory + 120, 300) && !b.memory[9] && !b.memory[310]);
    CHECK(!ibv_dereg_mr(from) && !ibv_dereg_mr(to));
}

CASE(a_hint_is_kept_and_held_by_its_qp) {
    open_ends((struct shape){0});
    struct mrc_qp_hint_init_attr init = {{2, 3, 4, {9}}};
    struct mrc_qp_hint *hint = mrc_create_qp_hint(a.context, &init);
    struct mrc_qp_hint_attr change = {.num_qps_per_peer = -1, .num_send_peers = 7}, found = {0};
    CHECK(!mrc_modify_qp_hint(hint, &change, MRC_QP_HINT_NUM_SEND_PEERS));
    REFUSED(mrc_modify_qp_hint(hint, &change, MRC_QP_HINT_NUM_QPS_PER_PEER), -1, EINVAL);
    REFUSED(mrc_query_qp_hint(hint, &found, 8), -1, EINVAL);
    CHECK(!mrc_query_qp_hint(hint, &found, 7 | MRC_QP_HINT_VENDOR_CFG));
    CHECK(!memcmp(&found, &(struct mrc_qp_hint_attr){2, 7, 4, {9}}, sizeof found));

    struct ibv_qp_attr to_init = {.qp_state = IBV_QPS_INIT};
    struct mrc_qp_attr attr = {.qp_hint = hint}, seen;
    REFUSED(mrc_modify_qp(b.qp, &to_init, IBV_QP_STATE, &attr, MRC_QP_HINT), EINVAL, EINVAL);
    CHECK(!mrc_modify_qp(a.qp, &to_init, IBV_QP_STATE, &attr, MRC_QP_HINT));
    CHECK(!mrc_query_qp(a.qp, NULL, 0, &seen, MRC_QP_HINT, NULL) && seen.qp_hint == hint);
    REFUSED(mrc_destroy_qp_hint(hint), -1, EBUSY);
    CHECK(!move(a.qp, IBV_QPS_RESET) && !mrc_destroy_qp_hint(hint));
}

CASE(attributes_reach_the_nic_and_come_back) {
    open_ends((struct shape){0});
    struct ibv_qp_attr path = path_to(&b, b.qp, IBV_QPS_RTR), verbs;
    struct mrc_qp_attr attr = {.mpr = {1, 1}, .wimm = {0, 5}, .timeout = 11, .retry = {3, 25}},
                       seen;
    path.sq_psn = 0xff123456;
    path.timeout = path.retry_cnt = 14;
    CHECK(!move(a.qp, IBV_QPS_INIT));
    /* The requestor's are early here, as in OCP's example. */
    int mask = MRC_QP_MPR | MRC_QP_MPR_DEST | MRC_QP_MAX_WIMM_DEST | MRC_QP_TIMEOUT;
    CHECK(!mrc_modify_qp(a.qp, &path, TO_RTR, &attr, mask));
    path.qp_state = IBV_QPS_RTS;
    int rc_mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT;
    CHECK(!mrc_modify_qp(a.qp, &path, rc_mask, &attr, MRC_QP_RETRY_CNT | MRC_QP_MAX_WIMM));
    struct mrc_qp_init_attr init;
    CHECK(!mrc_query_qp(a.qp, &verbs, IBV_QP_STATE, &seen, mask, &init));
    CHECK(verbs.qp_state == IBV_QPS_RTS && verbs.sq_psn == 0x123456 && verbs.rq_psn == path.rq_psn);
    CHECK(verbs.dest_qp_num == number_of(b.qp) && verbs.path_mtu == IBV_MTU_1024);
    CHECK(seen.timeout == 11 && seen.retry.linear_cnt == 3 && seen.retry.exp_cnt == 25);
    CHECK(seen.wimm.max_wimm_dest == 5 && seen.mpr.mpr_dest == 1 && init.send_cq == a.cq);
    REFUSED(post_immediate(a.qp, 1, 0, 1), EINVAL, EINVAL);
}

CASE(a_refused_move_changes_nothing) {
    open_ends((struct shape){0});
    struct ibv_qp_attr path = path_to(&b, b.qp, IBV_QPS_RTR);
    REFUSED(mrc_modify_qp(a.qp, &path, TO_RTR, NULL, 0), EINVAL, EINVAL);
    REFUSED(move(a.qp, IBV_QPS_SQD), EINVAL, EINVAL);
    REFUSED(post_receive(a.qp, 1), -1, EINVAL);
    CHECK(!move(a.qp, IBV_QPS_INIT));
    REFUSED(post_write(1, 0, 1), EINVAL, EINVAL);
    struct mrc_qp_attr attr = {.mpr.mpr_dest = 200, .profile.ev_profile_id = 4};
    int masks[][2] = {
        {TO_RTR & ~IBV_QP_AV},    {TO_RTR | IBV_QP_ALT_PATH}, {TO_RTR | IBV_QP_CUR_STATE},
        {TO_RTR | IBV_QP_SQ_PSN}, {TO_RTR, MRC_QP_MPR_DEST},  {TO_RTR, MRC_QP_EV_PROFILE_ID},
        {TO_RTR, 1 << 20}};
    for (size_t i = 0; i < sizeof masks / sizeof *masks; i++)
        REFUSED(mrc_modify_qp(a.qp, &path, masks[i][0], &attr, masks[i][1]), EINVAL, EINVAL);
    CHECK(state_of(a.qp) == IBV_QPS_INIT);
    connect_qps(a.qp, b.qp);
    CHECK(!post_write(1, 0, 10));
    expect(a.cq, 1, IBV_WC_SUCCESS);
}
