/* What the C tests share. Each case is a process of its own, which fails by exiting with 1. */
#pragma once

#include <arpa/inet.h>
#include <fcntl.h>
#include <mrc.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CHECK(claim) ((claim) ? (void)0 : failed(__FILE__, __LINE__, #claim))
#define REFUSED(call, result, code) (errno = 0, CHECK((call) == (result) && errno == (code)))
#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) {                                    \
        add_case(#name, name);                                                                     \
    }                                                                                              \
    static void name(void)

#define MEMORY (1 << 16)
#define WRITABLE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)
#define TO_RTR (IBV_QP_STATE | IBV_QP_AV | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_PATH_MTU)

struct shape {
    uint32_t sends, receives, cq; /* left out: 16, 16 and 64 */
    bool signal_all;
};

/* A device with one QP, whose two queues share a CQ. mrc0's memory is random, and mrc1's zeros. */
struct end {
    struct ibv_context *verbs;
    struct mrc_context *context;
    struct ibv_pd *pd;
    struct ibv_mr *mr;
    struct mrc_comp_channel *channel;
    struct mrc_cq *cq;
    struct mrc_qp *qp;
    uint8_t *memory;
    int channel_fd;
};

struct request {
    struct ibv_send_wr wr;
    struct ibv_sge sges[4];
};

extern struct end a, b;

_Noreturn void failed(const char *file, int line, const char *claim);
void add_case(const char *name, void (*run)(void));

struct ibv_context *open_device(int index);
/* Opens `a` and `b`, with their QPs in RESET. They are closed when the case returns. */
void open_ends(struct shape shape);
struct mrc_qp *create_qp(const struct end *end, struct mrc_cq *cq, struct shape shape);
/* All that any move needs, towards that QP of that end. */
struct ibv_qp_attr path_to(const struct end *end, struct mrc_qp *qp, enum ibv_qp_state state);
int move(struct mrc_qp *qp, enum ibv_qp_state state);
void connect_qps(struct mrc_qp *of_a, struct mrc_qp *of_b);
void open_connected(struct shape shape);
enum ibv_qp_state state_of(struct mrc_qp *qp);
uint32_t number_of(struct mrc_qp *qp);

/* A signalled write from a's memory to the same place in b's. */
void prepare(struct request *request, uint64_t wr_id, size_t at, uint32_t length);
int post(struct mrc_qp *qp, struct request *request);
int post_write(uint64_t wr_id, size_t at, uint32_t length);
int post_immediate(struct mrc_qp *qp, uint32_t value, size_t at, uint32_t length);
int post_receive(struct mrc_qp *qp, uint64_t wr_id);
struct ibv_wc next_completion(struct mrc_cq *cq);
struct ibv_wc expect(struct mrc_cq *cq, uint64_t wr_id, enum ibv_wc_status status);
bool is_empty(struct mrc_cq *cq);
bool readable(int fd, int wait_ms);
double seconds(void);
