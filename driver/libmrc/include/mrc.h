/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The application interface of OCP MRC 1.0, as lib_mrc.so provides it.
 *
 * A call that gives a pointer gives NULL on failure. One that gives an int gives 0, or on failure
 * the error number; those marked "-1" give that instead. Every failure sets errno, and is explained
 * on stderr if MRC_DEBUG is set in the environment. All calls may be made from any thread.
 */
#ifndef MRC_NIC_MRC_H
#define MRC_NIC_MRC_H

#include <infiniband/verbs.h>
#include <stdint.h>

#include "mrc_api_ver.h"

#ifdef __cplusplus
extern "C" {
#endif

#define MRC_MAX_VENDOR_CFG_SIZE 128

struct mrc_comp_channel;
struct mrc_context;
struct mrc_cq;
struct mrc_qp;
struct mrc_qp_hint;

/* ---- Devices and contexts ---- */

enum mrc_protocol_version {
    MRC_PROTOCOL_VERSION_0 = 0, /* whichever the NIC speaks */
    MRC_PROTOCOL_VERSION_1 = 1,
};

enum mrc_device_cap {
    MRC_DEVICE_CAP_TRIM_NACK = 0x1,
    MRC_DEVICE_CAP_DYNAMIC_MPR = 0x2,
    MRC_DEVICE_CAP_SVC_TIME = 0x4,
};

/* Throughout, a PSN window (MPR) is counted in blocks of 128 packets. */
struct mrc_device_attr {
    uint32_t mrc_protocol_version;
    struct {
        uint16_t max_wimm, max_wimm_dest;
    } wimm_attr;
    struct {
        uint8_t max_mpr, mpr_resolution;
    } mpr_attr;
    struct {
        uint32_t max_qp_hint;
    } qp_attr;
    uint32_t cap; /* MRC_DEVICE_CAP_ bits */
};

struct mrc_context_attr {
    uint32_t mrc_api_version_used, mrc_vendor_api_version_used;
};

void mrc_query_version(uint32_t *newest, uint32_t *oldest, uint32_t *vendor_newest,
                       uint32_t *vendor_oldest);
int mrc_query_device(struct ibv_context *verbs, struct mrc_device_attr *attr,
                     int *supported); /* -1 */
#if MRC_API_VER_USED >= MRC_API_VER(1, 0, 1)
int mrc_query_device_ex(struct ibv_context *verbs, struct mrc_context *context,
                        struct mrc_device_attr *attr, int *supported); /* -1 */
#endif

/* `attr` may be NULL. A context cannot be destroyed before all that was made from it. */
struct mrc_context *mrc_create_context(struct ibv_context *verbs, struct mrc_context_attr *attr);
int mrc_destroy_context(struct mrc_context *context); /* -1 */

/* ---- Completions ---- */

struct mrc_cq *mrc_create_cq(struct mrc_context *context, int entries, void *cq_context,
                             struct mrc_comp_channel *channel, int vector);
/* Waits until each event that was got for it has been acknowledged. */
int mrc_destroy_cq(struct mrc_cq *cq);
/* How many completions it stored, or -1. */
int mrc_poll_cq(struct mrc_cq *cq, int most, struct ibv_wc *wc);

int mrc_create_comp_channel(struct mrc_context *context, struct mrc_comp_channel **channel);
int mrc_destroy_comp_channel(struct mrc_comp_channel *channel);
/* For poll() and its kin. O_NONBLOCK on it makes mrc_get_cq_event fail with EAGAIN, not wait. */
int mrc_get_comp_channel_fd(struct mrc_comp_channel *channel, int *fd); /* -1 */
/* One event, as soon as the queue is not empty. Every completion counts as solicited. */
int mrc_req_notify_cq(struct mrc_cq *cq, int solicited_only);
int mrc_get_cq_event(struct mrc_comp_channel *channel, struct mrc_cq **cq,
                     void **cq_context); /* -1 */
void mrc_ack_cq_events(struct mrc_cq *cq, unsigned int count);

/* ---- Hints: kept and given back, though this NIC has no use for them ---- */

enum mrc_qp_hint_attr_mask {
    MRC_QP_HINT_NUM_QPS_PER_PEER = 0x1,
    MRC_QP_HINT_NUM_SEND_PEERS = 0x2,
    MRC_QP_HINT_NUM_REMOTE_RECV_PEERS = 0x4,
    MRC_QP_HINT_VENDOR_CFG = INT32_MIN, /* bit 31 */
};

struct mrc_qp_hint_attr {
    int num_qps_per_peer, num_send_peers, num_remote_recv_peers;
    uint8_t vendor_cfg[MRC_MAX_VENDOR_CFG_SIZE];
};

struct mrc_qp_hint_init_attr {
    struct mrc_qp_hint_attr attr;
};

struct mrc_qp_hint *mrc_create_qp_hint(struct mrc_context *context,
                                       struct mrc_qp_hint_init_attr *init);
int mrc_query_qp_hint(struct mrc_qp_hint *hint, struct mrc_qp_hint_attr *attr, int mask);  /* -1 */
int mrc_modify_qp_hint(struct mrc_qp_hint *hint, struct mrc_qp_hint_attr *attr, int mask); /* -1 */
int mrc_destroy_qp_hint(struct mrc_qp_hint *hint);                                         /* -1 */

/* ---- Queue pairs ---- */

struct mrc_qp_init_attr {
    void *qp_context;
    struct mrc_cq *send_cq, *recv_cq;
    struct ibv_qp_cap cap; /* mrc_create_qp leaves the QP's real limits here */
    int sq_sig_all;
    struct ibv_pd *pd;
    uint64_t send_ops_flags;
    enum mrc_protocol_version protocol_version;
};

enum mrc_qp_attr_mask {
    MRC_QP_MAX_WIMM = 0x001,
    MRC_QP_MAX_WIMM_DEST = 0x002,
    MRC_QP_MPR = 0x004,
    MRC_QP_MPR_DEST = 0x008,
    MRC_QP_TIMEOUT = 0x010,
    MRC_QP_EV_PROFILE_ID = 0x020,
    MRC_QP_CC_PROFILE_ID = 0x040,
    MRC_QP_HINT = 0x080,
    MRC_QP_RETRY_CNT = 0x100,
    MRC_QP_CAP = 0x200,
    MRC_QP_VENDOR_CFG = INT32_MIN, /* bit 31 */
};

enum mrc_qp_cap {
    MRC_QP_CAP_TRIM_NACK_DEST_UNSUPPORTED = 0x1,
    MRC_QP_CAP_DYNAMIC_MPR = 0x2,
    MRC_QP_CAP_SVC_TIME_DEST_UNSUPPORTED = 0x4,
};

/* A name that ends in _dest limits what the peer sends us. Its twin limits what we send. */
struct mrc_qp_attr {
    struct {
        uint8_t mpr, mpr_dest;
    } mpr;
    struct {
        uint16_t max_wimm, max_wimm_dest;
    } wimm;
    uint8_t timeout; /* 1024 ns << timeout, from 0 to 24 */
    struct {
        uint64_t ev_profile_id, cc_profile_id; /* only 0, the NIC's default */
    } profile;
    struct {
        uint8_t linear_cnt, exp_cnt; /* up to 7; up to 24, or 25 for no limit */
    } retry;
    struct mrc_qp_hint *qp_hint;
    uint32_t cap; /* MRC_QP_CAP_ bits */
    uint8_t vendor_cfg[MRC_MAX_VENDOR_CFG_SIZE];
};

struct mrc_qp *mrc_create_qp(struct mrc_context *context, struct mrc_qp_init_attr *init);
/* Waits until each event that was got for it has been acknowledged. */
int mrc_destroy_qp(struct mrc_qp *qp);
int mrc_get_qpn(struct mrc_qp *qp, uint32_t *number); /* -1 */
/* Either structure may be NULL if its mask is 0. A call that fails changes nothing. */
int mrc_modify_qp(struct mrc_qp *qp, struct ibv_qp_attr *verbs, int verbs_mask,
                  struct mrc_qp_attr *attr, int mask);
/* Fills the whole of each structure that is not NULL. */
int mrc_query_qp(struct mrc_qp *qp, struct ibv_qp_attr *verbs, int verbs_mask,
                 struct mrc_qp_attr *attr, int mask, struct mrc_qp_init_attr *init);

/* On failure, the requests before `*refused` are posted and the rest are not. */
int mrc_post_send(struct mrc_qp *qp, struct ibv_send_wr *list, struct ibv_send_wr **refused);
int mrc_post_recv(struct mrc_qp *qp, struct ibv_recv_wr *list,
                  struct ibv_recv_wr **refused); /* -1 */

/* ---- Asynchronous events ---- */

struct mrc_async_event {
    union {
        struct mrc_cq *cq;
        struct mrc_qp *qp;
        int port_num;
    } element;
    enum ibv_event_type event_type;
};

/* Waits, unless the ibv_context's async_fd has O_NONBLOCK. */
int mrc_get_async_event(struct mrc_context *context, struct mrc_async_event *event); /* -1 */
void mrc_ack_async_event(struct mrc_async_event *event);

#ifdef __cplusplus
}
#endif

#endif
