/* Cases that each need a server of their own, or none. */
#include <linux/vfio.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/syscall.h>

#include "support.h"

CASE(no_server) {
    int count = -1;
    struct ibv_device **list = ibv_get_device_list(&count);
    CHECK(list && !list[0] && count == 0);
    ibv_free_device_list(list);
}

CASE(without_gather_lists_a_write_takes_one_entry) {
    struct ibv_context *verbs = open_device(0);
    struct ibv_device_attr device;
    CHECK(!ibv_query_device(verbs, &device) && device.max_sge == 1);
    CHECK(!ibv_close_device(verbs));
    open_connected((struct shape){0});
    struct request request;
    prepare(&request, 1, 0, 8);
    request.wr.num_sge = 2;
    CHECK(post(a.qp, &request) == EINVAL);
    CHECK(!post_write(2, 0, 8));
    expect(a.cq, 2, IBV_WC_SUCCESS);
}

static void *spin(void *unused) {
    while (is_empty(a.cq))
        continue;
    REFUSED(mrc_poll_cq(a.cq, 1, &(struct ibv_wc){0}), -1, EIO);
    return unused;
}

/* Each on a connection of its own, so that no thread learns of it from another. */
static void *await_completion(void *unused) {
    REFUSED(mrc_get_cq_event(b.channel, &(struct mrc_cq *){0}, NULL), -1, EIO);
    return unused;
}

static void *await_event(void *context) {
    REFUSED(mrc_get_async_event(context, &(struct mrc_async_event){0}), -1, EIO);
    return NULL;
}

CASE(server_dies) {
    open_connected((struct shape){0});
    struct ibv_context *third = open_device(0), *fourth = open_device(0);
    struct mrc_context *context = mrc_create_context(third, NULL);
    void *(*jobs[])(void *) = {spin, await_completion, await_event};
    pthread_t threads[3];
    for (int i = 0; i < 3; i++)
        CHECK(!pthread_create(threads + i, NULL, jobs[i], context));
    usleep(200000);
    CHECK(!kill(atoi(getenv("SERVER_PID")), SIGKILL));
    double killed = seconds();
    for (int i = 0; i < 3; i++)
        CHECK(!pthread_join(threads[i], NULL));
    CHECK(seconds() - killed < 1 && readable(a.channel_fd, 0));
    REFUSED(ibv_alloc_pd(fourth), NULL, EIO);
    REFUSED(post_write(1, 0, 1), EIO, EIO);
    REFUSED(post_receive(b.qp, 1), -1, EIO);
    REFUSED(mrc_req_notify_cq(a.cq, 0), EIO, EIO);
    REFUSED(move(a.qp, IBV_QPS_ERR), EIO, EIO);
    CHECK(!mrc_destroy_context(context) && !ibv_close_device(third) && !ibv_close_device(fourth));
}

/* The scenario takes mrc0's second port down for a while. Writes make its time pass. */
CASE(port_goes_down_and_up) {
    open_connected((struct shape){0});
    enum ibv_event_type wanted[] = {IBV_EVENT_PORT_ERR, IBV_EVENT_PORT_ACTIVE};
    for (int i = 0; i < 2; i++) {
        while (!readable(a.verbs->async_fd, 0))
            CHECK(!post_write(1, 0, MEMORY) && !next_completion(a.cq).status);
        struct mrc_async_event event;
        CHECK(!mrc_get_async_event(a.context, &event));
        CHECK(event.event_type == wanted[i] && event.element.port_num == 2);
        mrc_ack_async_event(&event);
    }
}

static struct vfio_iommu_type1_dma_map mapped;
static int refusal;

/* Stands in for VFIO, which the library reaches through this name. */
int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (request != VFIO_IOMMU_MAP_DMA)
        return (int)syscall(SYS_ioctl, fd, request, argument);
    CHECK(fcntl(fd, F_GETFD) == FD_CLOEXEC);
    mapped = *(struct vfio_iommu_type1_dma_map *)argument;
    return (errno = refusal) ? -1 : 0;
}

CASE(card) {
    static uint8_t memory[100];
    struct ibv_context *verbs = open_device(0);
    struct ibv_pd *pd = ibv_alloc_pd(verbs);
    CHECK(!ibv_dereg_mr(ibv_reg_mr(pd, memory, sizeof memory, 0)));
    CHECK(mapped.argsz == sizeof mapped && mapped.flags == VFIO_DMA_MAP_FLAG_READ);
    CHECK(mapped.vaddr == ((uintptr_t)memory & ~4095ul) && mapped.size == 8192 &&
          mapped.iova == 1ull << 63);
    refusal = ENOMEM;
    REFUSED(ibv_reg_mr(pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE), NULL, ENOMEM);
    CHECK(mapped.flags == (VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE));
    CHECK(!ibv_dealloc_pd(pd) && !ibv_close_device(verbs));
}

/* The server completes each receive as it is posted, so the ring stays as full as can be. */
static void receive_many(uint32_t depth) {
    struct end end = {.verbs = open_device(0)};
    end.context = mrc_create_context(end.verbs, NULL);
    end.pd = ibv_alloc_pd(end.verbs);
    end.cq = mrc_create_cq(end.context, 64, NULL, NULL, 0);
    end.qp = create_qp(&end, end.cq, (struct shape){.sends = 1, .receives = depth});
    struct ibv_qp_attr path = {.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_256};
    CHECK(!move(end.qp, IBV_QPS_INIT) && !mrc_modify_qp(end.qp, &path, TO_RTR, NULL, 0));
    for (uint32_t n = 0; n < depth; n++)
        CHECK(!post_receive(end.qp, n));
    for (uint32_t n = 0; n < 400; n++) {
        CHECK(ntohl(expect(end.cq, n, IBV_WC_SUCCESS).imm_data) == n);
        CHECK(!post_receive(end.qp, n + depth));
    }
    CHECK(!mrc_destroy_qp(end.qp) && !mrc_destroy_cq(end.cq) && !ibv_dealloc_pd(end.pd));
    CHECK(!mrc_destroy_context(end.context) && !ibv_close_device(end.verbs));
}

CASE(tight_ring) {
    receive_many(60);
}

CASE(roomy_ring) {
    receive_many(8);
}
