/* Finding, opening and querying devices, under the names of verbs. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "objects.h"

#undef ibv_query_port

#define PROTOCOL_VERSION 1
/* Programs for RoCE expect their routable address at index 3, so all four hold the NIC's one. */
#define GIDS 4

enum {
    PHYSICAL_DISABLED = 3,
    PHYSICAL_LINK_UP = 5
};

static size_t count_devices(void) {
    struct connection connection;
    if (connection_open(&connection))
        return 0;
    struct message message;
    message_begin(&message, "devices");
    int error = connection_call(&connection, &message, NULL);
    connection_close(&connection);
    return error ? 0 : message_number(&message, "count");
}

struct ibv_device **ibv_get_device_list(int *count) {
    size_t found = count_devices();
    /* One block: the pointers, their NULL, and the devices. */
    struct ibv_device **list = calloc(found + 1, sizeof *list + sizeof **list);
    if (!list)
        return as_null(ENOMEM);
    for (size_t i = 0; i < found; i++) {
        list[i] = (struct ibv_device *)(list + found + 1) + i;
        list[i]->node_type = IBV_NODE_CA;
        list[i]->transport_type = IBV_TRANSPORT_IB;
        snprintf(list[i]->name, sizeof list[i]->name, "mrc%zu", i);
        snprintf(list[i]->dev_name, sizeof list[i]->dev_name, "mrc%zu", i);
    }
    if (count)
        *count = (int)found;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) {
    free(list);
}

const char *ibv_get_device_name(struct ibv_device *device) {
    return device ? device->name : as_null(fail(EINVAL, "ibv_get_device_name: no device"));
}

int ibv_get_device_index(struct ibv_device *device) {
    int index;
    if (!device || sscanf(device->name, "mrc%d", &index) != 1)
        return as_minus_one(fail(ENODEV, "that is not a device of ibv_get_device_list"));
    return index;
}

__be64 ibv_get_device_guid(struct ibv_device *identity) {
    struct ibv_context *verbs = ibv_open_device(identity);
    if (!verbs)
        return 0;
    __be64 guid = device_of(verbs)->gid.global.interface_id;
    ibv_close_device(verbs);
    return guid;
}

/* Gives the server our memory and one end of the event socket. */
static int introduce(struct device *device, int index, struct message *message) {
    int memory = open("/proc/self/mem", O_RDWR | O_CLOEXEC), events[2];
    if (memory < 0)
        return fail_aloud(errno, "cannot open /proc/self/mem: %s", strerror(errno));
    int error = open_socket_pair(events);
    if (!error) {
        message_begin(message, "open");
        message_add_number(message, "version", PROTOCOL_VERSION);
        message_add_number(message, "device", (uint64_t)index);
        struct files files = {.sent = {memory, events[1]}, .count = 2};
        error = connection_call(&device->connection, message, &files);
        close(events[1]);
        if (error)
            close(events[0]);
        device->verbs.async_fd = events[0];
    }
    close(memory);
    return error;
}

struct ibv_context *ibv_open_device(struct ibv_device *identity) {
    int index = ibv_get_device_index(identity);
    if (index < 0)
        return NULL;
    struct device *device = calloc(1, sizeof *device);
    if (!device)
        return as_null(ENOMEM);
    struct message reply;
    int error = connection_open(&device->connection);
    if (!error && (error = introduce(device, index, &reply)))
        connection_close(&device->connection);
    if (error) {
        free(device);
        return as_null(error);
    }
    /* With abi_compat left NULL, the inline functions of verbs.h call us by name. */
    device->identity = *identity;
    device->verbs.device = &device->identity;
    device->verbs.cmd_fd = -1;
    device->verbs.num_comp_vectors = 1;
    pthread_mutex_init(&device->lock, NULL);
    pthread_cond_init(&device->acknowledged, NULL);
    message_gid(&reply, "gid", device->gid.raw);
    device->planes = message_number(&reply, "planes");
    device->link_gbps = message_number(&reply, "link_gbps");
    device->max_qps = message_number(&reply, "qps");
    device->max_mrs = message_number(&reply, "mrs");
    device->max_cqs = message_number(&reply, "cqs");
    device->mpr = message_number(&reply, "mpr");
    device->max_wimm = message_number(&reply, "max_wimm");
    device->mtu = message_number(&reply, "mtu");
    device->max_sges = message_flag(&reply, "no_gather") ? 1 : MRC_MAX_SGES;
    return &device->verbs;
}

int ibv_close_device(struct ibv_context *verbs) {
    if (!verbs)
        return as_minus_one(fail(EINVAL, "ibv_close_device: no device"));
    struct device *device = device_of(verbs);
    if (device->contexts)
        return as_minus_one(fail(EBUSY, "ibv_close_device: destroy its MRC contexts first"));
    connection_close(&device->connection);
    close(verbs->async_fd);
    pthread_cond_destroy(&device->acknowledged);
    pthread_mutex_destroy(&device->lock);
    free(device->qps);
    free(device);
    return 0;
}

int ibv_query_device(struct ibv_context *verbs, struct ibv_device_attr *attr) {
    if (!verbs || !attr)
        return fail(EINVAL, "ibv_query_device: an argument is NULL");
    const struct device *device = device_of(verbs);
    *attr = (struct ibv_device_attr){
        .node_guid = device->gid.global.interface_id,
        .sys_image_guid = device->gid.global.interface_id,
        .max_mr_size = INT64_MAX,
        .page_size_cap = (uint64_t)sysconf(_SC_PAGESIZE),
        .max_qp = (int)device->max_qps,
        .max_qp_wr = MRC_MAX_RING,
        .max_sge = (int)device->max_sges,
        .max_cq = (int)device->max_cqs,
        .max_cqe = MRC_MAX_RING,
        .max_mr = (int)device->max_mrs,
        .max_pd = (int)device->max_qps,
        .max_pkeys = 1,
        .phys_port_cnt = (uint8_t)device->planes,
    };
    return 0;
}

static int check_port(struct ibv_context *verbs, uint32_t port, const void *out) {
    if (!verbs || !out)
        return fail(EINVAL, "an argument of a port's query is NULL");
    if (port < 1 || port > device_of(verbs)->planes)
        return fail(EINVAL, "the ports are 1 to %u, not %u", device_of(verbs)->planes, port);
    return 0;
}

/* Verbs give a rate as codes for a number of lanes and for a lane's speed. */
static void set_rate(struct ibv_port_attr *attr, uint32_t gbps) {
    static const struct {
        uint32_t gbps;
        uint8_t width, speed;
    } rates[] = {{0, 1, 1},    {10, 1, 4},   {25, 1, 32},   {40, 2, 4},   {50, 1, 64},
                 {100, 2, 32}, {200, 2, 64}, {400, 2, 128}, {800, 4, 128}};
    for (size_t i = 0; i < sizeof rates / sizeof *rates && rates[i].gbps <= gbps; i++) {
        attr->active_width = rates[i].width;
        attr->active_speed = rates[i].speed;
    }
}

int ibv_query_port(struct ibv_context *verbs, uint8_t port, struct _compat_ibv_port_attr *out) {
    struct message message;
    message_begin(&message, "query_links");
    int error = check_port(verbs, port, out);
    if (error || (error = connection_call(&device_of(verbs)->connection, &message, NULL)))
        return as_code(error);
    bool up = message_number(&message, "links") >> (port - 1) & 1;
    struct ibv_port_attr attr = {
        .state = up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
        .max_mtu = mtu_code(device_of(verbs)->mtu),
        .active_mtu = mtu_code(device_of(verbs)->mtu),
        .gid_tbl_len = GIDS,
        .max_msg_sz = MRC_MAX_MESSAGE,
        .pkey_tbl_len = 1,
        .phys_state = up ? PHYSICAL_LINK_UP : PHYSICAL_DISABLED,
        .link_layer = IBV_LINK_LAYER_ETHERNET,
    };
    set_rate(&attr, device_of(verbs)->link_gbps);
    /* The structure has grown since, and an old program's ends here. */
    memcpy(out, &attr, offsetof(struct ibv_port_attr, link_layer) + sizeof attr.link_layer);
    return 0;
}

int _ibv_query_gid_ex(struct ibv_context *verbs, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size) {
    int error = check_port(verbs, port, entry);
    if (error)
        return error;
    if (index >= GIDS || flags || size < sizeof *entry)
        return fail(EINVAL, "a GID's index is from 0 to %d, and its query takes no flags",
                    GIDS - 1);
    *entry = (struct ibv_gid_entry){.gid = device_of(verbs)->gid,
                                    .gid_index = index,
                                    .port_num = port,
                                    .gid_type = IBV_GID_TYPE_ROCE_V2};
    return 0;
}

int ibv_query_gid(struct ibv_context *verbs, uint8_t port, int index, union ibv_gid *gid) {
    struct ibv_gid_entry entry = {0};
    int error = ibv_query_gid_ex(verbs, port, (uint32_t)index, gid ? &entry : NULL, 0);
    if (!error)
        *gid = entry.gid;
    return as_minus_one(error);
}

int ibv_query_pkey(struct ibv_context *verbs, uint8_t port, int index, __be16 *pkey) {
    int error = check_port(verbs, port, pkey);
    if (!error && index)
        error = fail(EINVAL, "the only P_Key is at index 0");
    if (!error)
        *pkey = 0xffff;
    return as_minus_one(error);
}

/* A fork takes no page away from the parent's regions, so there is nothing to prepare. */
int ibv_fork_init(void) {
    return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void) {
    return IBV_FORK_UNNEEDED;
}

/* Programs probe for these, and libibverbs's own would crash on a device that is not its own. */

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *verbs) {
    (void)verbs;
    return as_null(fail(EOPNOTSUPP, "use mrc_create_comp_channel, not ibv_create_comp_channel"));
}

struct ibv_cq *ibv_create_cq(struct ibv_context *verbs, int entries, void *cq_context,
                             struct ibv_comp_channel *channel, int vector) {
    (void)verbs, (void)entries, (void)cq_context, (void)channel, (void)vector;
    return as_null(fail(EOPNOTSUPP, "use mrc_create_cq, not ibv_create_cq"));
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
    (void)pd, (void)init;
    return as_null(fail(EOPNOTSUPP, "use mrc_create_qp, not ibv_create_qp"));
}
