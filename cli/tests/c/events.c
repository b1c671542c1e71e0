/* Completion channels and asynchronous events. */
#include <stdatomic.h>

#include "support.h"

static void take_event(struct end *end) {
    struct mrc_cq *cq;
    void *context;
    CHECK(readable(end->channel_fd, 30000) && !mrc_get_cq_event(end->channel, &cq, &context));
    CHECK(cq == end->cq && context == end);
}

CASE(a_channel_gives_one_event_for_each_request) {
    open_connected((struct shape){0});
    struct mrc_cq *cq;
    CHECK(!fcntl(b.channel_fd, F_SETFL, O_NONBLOCK));
    for (int i = 0; i < 3; i++) {
        CHECK(!post_receive(b.qp, 1) && !post_receive(b.qp, 2) && !mrc_req_notify_cq(b.cq, 0));
        CHECK(!readable(b.channel_fd, 20));
        CHECK(!post_immediate(a.qp, 1, 0, 8) && !post_immediate(a.qp, 2, 0, 8));
        take_event(&b);
        mrc_ack_cq_events(b.cq, 1);
        for (int wr_id = 1; wr_id <= 2; wr_id++) {
            expect(b.cq, wr_id, IBV_WC_SUCCESS);
            expect(a.cq, wr_id, IBV_WC_SUCCESS);
        }
        REFUSED(mrc_get_cq_event(b.channel, &cq, NULL), -1, EAGAIN);
    }
    CHECK(!readable(a.channel_fd, 0));
}

CASE(a_flush_that_the_nic_never_sees_gives_an_event) {
    open_ends((struct shape){0});
    CHECK(!move(a.qp, IBV_QPS_INIT) && !post_receive(a.qp, 1) && !mrc_req_notify_cq(a.cq, 0));
    CHECK(!move(a.qp, IBV_QPS_ERR));
    take_event(&a);
    mrc_ack_cq_events(a.cq, 1);
    expect(a.cq, 1, IBV_WC_WR_FLUSH_ERR);
}

static atomic_bool acknowledged;

static void *acknowledge_late(void *event) {
    usleep(200000);
    acknowledged = true;
    event ? mrc_ack_async_event(event) : mrc_ack_cq_events(a.cq, 1);
    return NULL;
}

CASE(destroying_a_cq_waits_for_its_events_to_be_acknowledged) {
    open_connected((struct shape){0});
    CHECK(!mrc_req_notify_cq(a.cq, 0) && !post_write(1, 0, 1));
    take_event(&a);
    pthread_t thread;
    CHECK(!mrc_destroy_qp(a.qp) && !pthread_create(&thread, NULL, acknowledge_late, NULL));
    CHECK(!mrc_destroy_cq(a.cq) && acknowledged && !pthread_join(thread, NULL));
    a.qp = NULL;
    a.cq = NULL;
}

static void fail_a(void) {
    struct request request;
    prepare(&request, 1, MEMORY - 1, 2);
    CHECK(!post(a.qp, &request));
}

CASE(a_failed_qp_gives_an_event_that_destroying_it_waits_for) {
    open_connected((struct shape){0});
    fail_a();
    struct mrc_async_event event;
    CHECK(!mrc_get_async_event(a.context, &event));
    CHECK(event.event_type == IBV_EVENT_QP_FATAL && event.element.qp == a.qp);
    expect(a.cq, 1, IBV_WC_LOC_PROT_ERR);
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, acknowledge_late, &event));
    CHECK(!mrc_destroy_qp(a.qp) && acknowledged && !pthread_join(thread, NULL));
    a.qp = NULL;
}

CASE(a_failure_from_before_a_reset_is_no_event) {
    open_connected((struct shape){0});
    fail_a();
    CHECK(readable(a.verbs->async_fd, 30000) && !move(a.qp, IBV_QPS_RESET));
    CHECK(!fcntl(a.verbs->async_fd, F_SETFL, O_NONBLOCK));
    REFUSED(mrc_get_async_event(a.context, &(struct mrc_async_event){0}), -1, EAGAIN);
}
