/* Posting and polling. */
#include "support.h"

CASE(a_write_gathers_three_pieces_or_none) {
    open_connected((struct shape){0});
    struct request request;
    prepare(&request, UINT64_MAX, 1, 3000);
    request.sges[1] = (struct ibv_sge){(uintptr_t)a.memory + 9000, 1, a.mr->lkey};
    request.sges[2] = (struct ibv_sge){(uintptr_t)a.memory + 5000, 77, a.mr->lkey};
    request.wr.num_sge = 3;
    CHECK(!post(a.qp, &request));
    struct ibv_wc wc = expect(a.cq, UINT64_MAX, IBV_WC_SUCCESS);
    CHECK(wc.opcode == IBV_WC_RDMA_WRITE && wc.byte_len == 3078 && wc.qp_num == number_of(a.qp));
    CHECK(!memcmp(b.memory + 1, a.memory + 1, 3000) && b.memory[3001] == a.memory[9000]);
    CHECK(!memcmp(b.memory + 3002, a.memory + 5000, 77) && !b.memory[0] && !b.memory[3079]);
    request.wr.num_sge = 0;
    request.wr.sg_list = NULL;
    CHECK(!post(a.qp, &request) && expect(a.cq, UINT64_MAX, IBV_WC_SUCCESS).byte_len == 0);
    CHECK(is_empty(b.cq));
}

CASE(an_immediate_completes_a_receive_that_was_posted_in_init) {
    open_ends((struct shape){.receives = 2});
    CHECK(!move(b.qp, IBV_QPS_INIT) && !post_receive(b.qp, 70) && !post_receive(b.qp, 71));
    REFUSED(post_receive(b.qp, 72), -1, ENOMEM);
    connect_qps(a.qp, b.qp);
    CHECK(!post_immediate(a.qp, 0x01020304, 0, 2500) && !post_immediate(a.qp, 5, 0, 0));
    struct ibv_wc wc = expect(b.cq, 70, IBV_WC_SUCCESS);
    CHECK(wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.wc_flags == IBV_WC_WITH_IMM);
    CHECK(!memcmp(&wc.imm_data, "\1\2\3\4", 4) && wc.byte_len == 2500);
    CHECK(!memcmp(a.memory, b.memory, 2500));
    CHECK(expect(b.cq, 71, IBV_WC_SUCCESS).byte_len == 0);
}

CASE(unsignalled_writes_hold_their_places_until_a_later_one_completes) {
    open_connected((struct shape){.sends = 4});
    struct request list[5];
    struct ibv_send_wr *refused;
    for (size_t lap = 0; lap < 3; lap++) {
        for (size_t i = 0; i < 5; i++) {
            prepare(list + i, i, (4 * lap + i) * 100, 100);
            list[i].wr.send_flags = i == 3 ? IBV_SEND_SIGNALED : 0;
            list[i].wr.next = i < 4 ? &list[i + 1].wr : NULL;
        }
        REFUSED(mrc_post_send(a.qp, &list->wr, &refused), ENOMEM, ENOMEM);
        CHECK(refused == &list[4].wr);
        expect(a.cq, 3, IBV_WC_SUCCESS);
    }
    CHECK(is_empty(a.cq) && !memcmp(a.memory, b.memory, 1200) && !b.memory[1200]);
}

CASE(a_source_can_be_deregistered_once_its_write_has_completed) {
    open_connected((struct shape){0});
    struct ibv_mr *mr = ibv_reg_mr(a.pd, a.memory, 10, 0);
    struct request request;
    prepare(&request, 1, 0, 10);
    request.sges[0].lkey = mr->lkey;
    CHECK(!post(a.qp, &request));
    expect(a.cq, 1, IBV_WC_SUCCESS);
    CHECK(!ibv_dereg_mr(mr) && !post(a.qp, &request));
    expect(a.cq, 1, IBV_WC_LOC_PROT_ERR);
}

CASE(sq_sig_all_signals_every_write) {
    open_connected((struct shape){.signal_all = true});
    struct request request;
    prepare(&request, 8, 0, 1);
    request.wr.send_flags = 0;
    CHECK(!post(a.qp, &request));
    expect(a.cq, 8, IBV_WC_SUCCESS);
}

CASE(a_request_that_mrc_cannot_carry_is_refused) {
    open_connected((struct shape){0});
    struct request bad[6];
    for (int i = 0; i < 6; i++)
        prepare(bad + i, 0, 0, 10);
    bad[0].wr.opcode = IBV_WR_RDMA_READ;
    bad[1].wr.num_sge = 4;
    bad[2].wr.num_sge = -1;
    bad[3].wr.send_flags |= IBV_SEND_INLINE;
    bad[4].sges[0].lkey |= 1 << 24;
    bad[5].sges[0].length = (1u << 31) + 1;
    for (int i = 0; i < 6; i++)
        REFUSED(post(a.qp, bad + i), EINVAL, EINVAL);
    REFUSED(mrc_poll_cq(a.cq, -1, &(struct ibv_wc){0}), -1, EINVAL);
    CHECK(!post_write(1, 100, 1));
    expect(a.cq, 1, IBV_WC_SUCCESS);
    CHECK(!b.memory[0]);
}

CASE(a_failure_flushes_all_work_then_and_later) {
    open_connected((struct shape){0});
    CHECK(!post_receive(b.qp, 10) && !post_receive(b.qp, 11));
    struct request list[2];
    prepare(list, 1, MEMORY - 10, 10);
    prepare(list + 1, 2, 0, 10);
    list[0].wr.wr.rdma.remote_addr++;
    list[0].wr.next = &list[1].wr;
    list[0].wr.send_flags = list[1].wr.send_flags = 0;
    CHECK(!post(a.qp, list));
    expect(a.cq, 1, IBV_WC_REM_ACCESS_ERR);
    expect(a.cq, 2, IBV_WC_WR_FLUSH_ERR);
    CHECK(state_of(a.qp) == IBV_QPS_ERR && !post_write(3, 0, 1));
    expect(a.cq, 3, IBV_WC_WR_FLUSH_ERR);
    CHECK(!move(b.qp, IBV_QPS_ERR));
    expect(b.cq, 10, IBV_WC_WR_FLUSH_ERR);
    expect(b.cq, 11, IBV_WC_WR_FLUSH_ERR);
    CHECK(!post_receive(b.qp, 12));
    expect(b.cq, 12, IBV_WC_WR_FLUSH_ERR);
}

CASE(a_qp_that_fails_before_rts_flushes_too) {
    open_ends((struct shape){0});
    struct ibv_qp_attr path = path_to(&b, b.qp, IBV_QPS_RTR);
    for (int to_rtr = 0; to_rtr < 2; to_rtr++) {
        CHECK(!move(a.qp, IBV_QPS_INIT) && !post_receive(a.qp, 1));
        CHECK(!to_rtr || !mrc_modify_qp(a.qp, &path, TO_RTR, NULL, 0));
        CHECK(!move(a.qp, IBV_QPS_ERR));
        expect(a.cq, 1, IBV_WC_WR_FLUSH_ERR);
        CHECK(!post_write(2, 0, 1));
        expect(a.cq, 2, IBV_WC_WR_FLUSH_ERR);
        CHECK(is_empty(a.cq) && !move(a.qp, IBV_QPS_RESET));
    }
}

/* Leaves a completion of `a.qp` in the ring. */
static void complete_unpolled(uint64_t wr_id) {
    struct mrc_cq *cq;
    CHECK(!mrc_req_notify_cq(a.cq, 0) && !post_write(wr_id, 0, 1));
    CHECK(!mrc_get_cq_event(a.channel, &cq, NULL));
    mrc_ack_cq_events(cq, 1);
}

/* More often than the generations count. */
CASE(a_reset_forgets_its_own_completions) {
    open_connected((struct shape){0});
    for (int life = 0; life < 140; life++) {
        complete_unpolled(1000);
        CHECK(!move(a.qp, IBV_QPS_RESET) && !move(b.qp, IBV_QPS_RESET));
        connect_qps(a.qp, b.qp);
    }
    CHECK(!post_write(1, 0, 1));
    expect(a.cq, 1, IBV_WC_SUCCESS);
    CHECK(is_empty(a.cq));
}

CASE(a_reset_forgets_completions_that_have_left_the_ring) {
    open_ends((struct shape){0});
    CHECK(!move(a.qp, IBV_QPS_INIT) && !post_receive(a.qp, 1) && !move(a.qp, IBV_QPS_ERR));
    CHECK(!move(a.qp, IBV_QPS_RESET) && is_empty(a.cq));
}

CASE(a_reset_keeps_another_qps_completions_and_their_event) {
    open_connected((struct shape){0});
    struct mrc_qp *other = create_qp(&a, a.cq, (struct shape){.sends = 1, .receives = 1});
    complete_unpolled(7);
    CHECK(!move(other, IBV_QPS_RESET) && !mrc_destroy_qp(other));
    CHECK(!readable(a.channel_fd, 0) && !mrc_req_notify_cq(a.cq, 0) &&
          readable(a.channel_fd, 10000));
    expect(a.cq, 7, IBV_WC_SUCCESS);
}
