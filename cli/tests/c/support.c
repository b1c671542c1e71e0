#include "support.h"

#include <dirent.h>
#include <time.h>

struct end a, b;

static struct {
    const char *name;
    void (*run)(void);
} cases[64];
static size_t case_count;

void failed(const char *file, int line, const char *claim) {
    fprintf(stderr, "%s:%d: not so: %s (errno: %m)\n", file, line, claim);
    _exit(1);
}

void add_case(const char *name, void (*run)(void)) {
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

struct ibv_context *open_device(int index) {
    int count;
    struct ibv_device **list = ibv_get_device_list(&count);
    CHECK(list && index < count && !list[count]);
    struct ibv_context *verbs = ibv_open_device(list[index]);
    CHECK(verbs);
    ibv_free_device_list(list);
    return verbs;
}

struct mrc_qp *create_qp(const struct end *end, struct mrc_cq *cq, struct shape shape) {
    struct mrc_qp_init_attr init = {.send_cq = cq,
                                    .recv_cq = cq,
                                    .pd = end->pd,
                                    .sq_sig_all = shape.signal_all,
                                    .cap = {.max_send_wr = shape.sends ? shape.sends : 16,
                                            .max_recv_wr = shape.receives ? shape.receives : 16}};
    struct mrc_qp *qp = mrc_create_qp(end->context, &init);
    CHECK(qp);
    return qp;
}

static void open_end(struct end *end, int index, struct shape shape) {
    end->verbs = open_device(index);
    CHECK(end->context = mrc_create_context(end->verbs, NULL));
    CHECK(end->pd = ibv_alloc_pd(end->verbs));
    CHECK(end->memory = calloc(1, MEMORY));
    CHECK(end->mr = ibv_reg_mr(end->pd, end->memory, MEMORY, WRITABLE));
    CHECK(!mrc_create_comp_channel(end->context, &end->channel));
    CHECK(!mrc_get_comp_channel_fd(end->channel, &end->channel_fd));
    CHECK(end->cq = mrc_create_cq(end->context, shape.cq ? shape.cq : 64, end, end->channel, 0));
    end->qp = create_qp(end, end->cq, shape);
}

void open_ends(struct shape shape) {
    open_end(&a, 0, shape);
    open_end(&b, 1, shape);
    srand(1);
    for (size_t i = 0; i < MEMORY; i++)
        a.memory[i] = (uint8_t)(rand() % 255 + 1);
}

static void close_end(struct end *end) {
    if (!end->verbs)
        return;
    CHECK(!end->qp || !mrc_destroy_qp(end->qp));
    CHECK(!end->cq || !mrc_destroy_cq(end->cq));
    CHECK(!mrc_destroy_comp_channel(end->channel) && !mrc_destroy_context(end->context));
    CHECK(!ibv_dereg_mr(end->mr) && !ibv_dealloc_pd(end->pd) && !ibv_close_device(end->verbs));
    free(end->memory);
    *end = (struct end){0};
}

uint32_t number_of(struct mrc_qp *qp) {
    uint32_t number;
    CHECK(!mrc_get_qpn(qp, &number));
    return number;
}

/* Far apart from one connection to the next, so that no old packet fits a new one. */
static uint32_t first_psn = 0xfffff0;

struct ibv_qp_attr path_to(const struct end *end, struct mrc_qp *qp, enum ibv_qp_state state) {
    struct ibv_qp_attr attr = {.qp_state = state,
                               .dest_qp_num = number_of(qp),
                               .path_mtu = IBV_MTU_1024,
                               .rq_psn = first_psn,
                               .sq_psn = first_psn,
                               .ah_attr.is_global = 1};
    CHECK(!ibv_query_gid(end->verbs, 1, 3, &attr.ah_attr.grh.dgid));
    return attr;
}

int move(struct mrc_qp *qp, enum ibv_qp_state state) {
    return mrc_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE, NULL, 0);
}

static void connect_qp(struct mrc_qp *qp, struct ibv_qp_attr attr) {
    CHECK(!move(qp, IBV_QPS_INIT) && !mrc_modify_qp(qp, &attr, TO_RTR, NULL, 0));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!mrc_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN, NULL, 0));
}

void connect_qps(struct mrc_qp *of_a, struct mrc_qp *of_b) {
    connect_qp(of_a, path_to(&b, of_b, IBV_QPS_RTR));
    connect_qp(of_b, path_to(&a, of_a, IBV_QPS_RTR));
    first_psn += 0x10000;
}

void open_connected(struct shape shape) {
    open_ends(shape);
    connect_qps(a.qp, b.qp);
}

enum ibv_qp_state state_of(struct mrc_qp *qp) {
    struct ibv_qp_attr attr;
    CHECK(!mrc_query_qp(qp, &attr, IBV_QP_STATE, NULL, 0, NULL));
    return attr.qp_state;
}

void prepare(struct request *request, uint64_t wr_id, size_t at, uint32_t length) {
    request->sges[0] = (struct ibv_sge){(uintptr_t)a.memory + at, length, a.mr->lkey};
    request->wr = (struct ibv_send_wr){.wr_id = wr_id,
                                       .sg_list = request->sges,
                                       .num_sge = 1,
                                       .opcode = IBV_WR_RDMA_WRITE,
                                       .send_flags = IBV_SEND_SIGNALED,
                                       .wr.rdma = {(uintptr_t)b.memory + at, b.mr->rkey}};
}

int post(struct mrc_qp *qp, struct request *request) {
    struct ibv_send_wr *refused = NULL;
    int error = mrc_post_send(qp, &request->wr, &refused);
    CHECK(refused == (error ? &request->wr : NULL));
    return error;
}

int post_write(uint64_t wr_id, size_t at, uint32_t length) {
    struct request request;
    prepare(&request, wr_id, at, length);
    return post(a.qp, &request);
}

int post_immediate(struct mrc_qp *qp, uint32_t value, size_t at, uint32_t length) {
    struct request request;
    prepare(&request, value, at, length);
    request.wr.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    request.wr.imm_data = htonl(value);
    return post(qp, &request);
}

int post_receive(struct mrc_qp *qp, uint64_t wr_id) {
    struct ibv_recv_wr wr = {.wr_id = wr_id}, *refused = NULL;
    int result = mrc_post_recv(qp, &wr, &refused);
    CHECK(refused == (result ? &wr : NULL));
    return result;
}

struct ibv_wc next_completion(struct mrc_cq *cq) {
    struct ibv_wc wc;
    int count;
    for (double deadline = seconds() + 60; !(count = mrc_poll_cq(cq, 1, &wc)); usleep(100))
        CHECK(seconds() < deadline);
    CHECK(count == 1);
    return wc;
}

struct ibv_wc expect(struct mrc_cq *cq, uint64_t wr_id, enum ibv_wc_status status) {
    struct ibv_wc wc = next_completion(cq);
    if (wc.wr_id != wr_id || wc.status != status)
        fprintf(stderr, "wanted %lu: %s, and got %lu: %s\n", wr_id, ibv_wc_status_str(status),
                wc.wr_id, ibv_wc_status_str(wc.status));
    CHECK(wc.wr_id == wr_id && wc.status == status);
    return wc;
}

bool is_empty(struct mrc_cq *cq) {
    return !mrc_poll_cq(cq, 1, &(struct ibv_wc){0});
}

bool readable(int fd, int wait_ms) {
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, wait_ms) == 1;
}

double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Descriptors and shared mappings, which the leak checker does not see. */
static int count_held(void) {
    int count = 0;
    DIR *files = opendir("/proc/self/fd");
    while (readdir(files))
        count++;
    closedir(files);
    FILE *maps = fopen("/proc/self/maps", "r");
    for (char rights[5]; fscanf(maps, "%*s %4s%*[^\n]", rights) == 1;)
        count += rights[3] == 's';
    fclose(maps);
    return count;
}

int main(int count, char **words) {
    size_t chosen = 0;
    while (count == 2 && chosen < case_count && strcmp(cases[chosen].name, words[1]))
        chosen++;
    CHECK(count == 2 && chosen < case_count);
    int held = count_held();
    cases[chosen].run();
    close_end(&a);
    close_end(&b);
    CHECK(count_held() == held);
    return 0;
}
