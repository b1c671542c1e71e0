/* Many threads on one QP and one CQ. */
#include <stdatomic.h>

#include "support.h"

enum {
    POSTERS = 4,
    POLLERS = 2,
    EACH = 150,
    WRITES = POSTERS * EACH,
    BYTES = 100
};

static atomic_int completed, times_seen[WRITES];

static void *post_share(void *first) {
    for (size_t n = (size_t)first; n < (size_t)first + EACH; n++)
        for (int error; (error = post_write(n, n * BYTES, BYTES)); usleep(1000))
            CHECK(error == ENOMEM);
    return NULL;
}

static void *poll_all(void *unused) {
    for (struct ibv_wc wc[3]; completed < WRITES; usleep(50)) {
        int count = mrc_poll_cq(a.cq, 3, wc);
        CHECK(count >= 0);
        for (int i = 0; i < count; i++, completed++) {
            size_t at = wc[i].wr_id * BYTES;
            CHECK(!wc[i].status && !times_seen[wc[i].wr_id]++);
            CHECK(!memcmp(a.memory + at, b.memory + at, BYTES));
        }
    }
    return unused;
}

/* Requests with replies, on the socket that the doorbells take. */
static void *churn(void *unused) {
    while (completed < WRITES) {
        struct ibv_mr *mr = ibv_reg_mr(a.pd, a.memory, 100, 0);
        struct mrc_qp *qp = create_qp(&a, a.cq, (struct shape){.sends = 1, .receives = 1});
        CHECK(mr && state_of(qp) == IBV_QPS_RESET && state_of(a.qp) == IBV_QPS_RTS);
        CHECK(!mrc_destroy_qp(qp) && !ibv_dereg_mr(mr));
        usleep(2000);
    }
    return unused;
}

CASE(threads_share_a_qp_and_a_cq) {
    open_connected((struct shape){0});
    pthread_t threads[POSTERS + POLLERS + 2];
    for (size_t i = 0; i < sizeof threads / sizeof *threads; i++) {
        void *(*job)(void *) = i < POSTERS ? post_share : i < POSTERS + POLLERS ? poll_all : churn;
        CHECK(!pthread_create(threads + i, NULL, job, (void *)(i * EACH)));
    }
    for (size_t i = 0; i < sizeof threads / sizeof *threads; i++)
        CHECK(!pthread_join(threads[i], NULL));
    CHECK(completed == WRITES && is_empty(a.cq) && !b.memory[WRITES * BYTES]);
}
