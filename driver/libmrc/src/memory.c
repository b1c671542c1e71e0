/* Protection domains and memory regions. */
#include <inttypes.h>
#include <linux/vfio.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "objects.h"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

/* MRC has no reads or atomics, but programs that were written for RC ask for them by habit. */
#define KNOWN_ACCESS                                                                               \
    (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |                   \
     IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_ZERO_BASED | IBV_ACCESS_HUGETLB |                       \
     IBV_ACCESS_OPTIONAL_RANGE)

struct ibv_pd *ibv_alloc_pd(struct ibv_context *verbs) {
    if (!verbs)
        return as_null(fail(EINVAL, "ibv_alloc_pd: no device"));
    struct domain *domain = calloc(1, sizeof *domain);
    if (!domain)
        return as_null(ENOMEM);
    struct message message;
    message_begin(&message, "alloc_pd");
    int error = connection_call(&device_of(verbs)->connection, &message, NULL);
    if (error) {
        free(domain);
        return as_null(error);
    }
    domain->verbs = (struct ibv_pd){.context = verbs, .handle = message_number(&message, "pd")};
    return &domain->verbs;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    if (!pd)
        return fail(EINVAL, "ibv_dealloc_pd: no PD");
    if (((struct domain *)pd)->users)
        return fail(EBUSY, "ibv_dealloc_pd: the PD still has QPs or memory regions");
    int error =
        connection_release(&device_of(pd->context)->connection, "dealloc_pd", "pd", pd->handle);
    if (!error)
        free(pd);
    return as_code(error);
}

/* The server goes through /proc/self/mem, which would write even to a read-only page. */
static int check_mapped(uintptr_t from, uintptr_t end, bool writable) {
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return fail(errno, "cannot read /proc/self/maps: %s", strerror(errno));
    uintptr_t low, high;
    char rights[5];
    while (from < end &&
           fscanf(maps, "%" SCNxPTR "-%" SCNxPTR " %4s%*[^\n]", &low, &high, rights) == 3) {
        if (high <= from)
            continue;
        if (low > from || rights[0] != 'r' || (writable && rights[1] != 'w'))
            break;
        from = high;
    }
    fclose(maps);
    if (from < end)
        return fail(EFAULT, "ibv_reg_mr: the memory at 0x%" PRIxPTR " is not %s", from,
                    writable ? "writable" : "readable");
    return 0;
}

/* On a card. Only the process that owns the pages can pin them; the server unmaps them. */
static int pin(int container, const struct message *reply, bool writable) {
    if (container < 0)
        return fail(EMFILE, "too many open files to receive the VFIO container");
    struct vfio_iommu_type1_dma_map map = {
        .argsz = sizeof map,
        .flags = VFIO_DMA_MAP_FLAG_READ | (writable ? VFIO_DMA_MAP_FLAG_WRITE : 0),
        .vaddr = message_number(reply, "pin_address"),
        .iova = message_number(reply, "pin_bus"),
        .size = message_number(reply, "pin_length"),
    };
    if (ioctl(container, VFIO_IOMMU_MAP_DMA, &map))
        return fail(errno, "ibv_reg_mr: cannot pin the memory: %s", strerror(errno));
    return 0;
}

static int register_region(struct ibv_mr *mr, uint64_t iova, unsigned access) {
    struct connection *connection = &device_of(mr->context)->connection;
    struct message message;
    message_begin(&message, "reg_mr");
    message_add_number(&message, "pd", mr->pd->handle);
    message_add_number(&message, "address", (uintptr_t)mr->addr);
    message_add_number(&message, "length", mr->length);
    message_add_number(&message, "iova", access & IBV_ACCESS_ZERO_BASED ? 0 : iova);
    message_add_flag(&message, "remote_write", access & IBV_ACCESS_REMOTE_WRITE);
    struct files files = {0};
    int error = connection_call(connection, &message, &files);
    if (error)
        return error;
    mr->handle = mr->lkey = message_number(&message, "l_key");
    mr->rkey = message_number(&message, "r_key");
    if (message_has(&message, "pin_bus"))
        error = pin(files.received, &message, access & IBV_ACCESS_LOCAL_WRITE);
    if (files.received >= 0)
        close(files.received);
    if (error)
        connection_release(connection, "dereg_mr", "l_key", mr->handle);
    return error;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access) {
    uintptr_t from = (uintptr_t)address;
    if (!pd || from + length < from)
        return as_null(fail(EINVAL, "ibv_reg_mr: no PD, or a range that wraps"));
    if (access & ~KNOWN_ACCESS)
        return as_null(
            fail(EOPNOTSUPP, "ibv_reg_mr: access 0x%x is not supported", access & ~KNOWN_ACCESS));
    if (access & IBV_ACCESS_REMOTE_WRITE && !(access & IBV_ACCESS_LOCAL_WRITE))
        return as_null(fail(EINVAL, "ibv_reg_mr: remote writes need IBV_ACCESS_LOCAL_WRITE too"));
    int error = check_mapped(from, from + length, access & IBV_ACCESS_LOCAL_WRITE);
    if (error)
        return as_null(error);
    struct ibv_mr *mr = malloc(sizeof *mr);
    if (!mr)
        return as_null(ENOMEM);
    *mr = (struct ibv_mr){.context = pd->context, .pd = pd, .addr = address, .length = length};
    if ((error = register_region(mr, iova, access))) {
        free(mr);
        return as_null(error);
    }
    ((struct domain *)pd)->users++;
    return mr;
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                               int access) {
    return ibv_reg_mr_iova2(pd, address, length, iova, (unsigned)access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access) {
    return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, (unsigned)access);
}

/* Programs probe for it, and libibverbs's own would crash on a PD that is not its own. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int file, int access) {
    (void)pd, (void)offset, (void)length, (void)iova, (void)file, (void)access;
    return as_null(fail(EOPNOTSUPP, "ibv_reg_dmabuf_mr: only host memory can be registered"));
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    if (!mr)
        return fail(EINVAL, "ibv_dereg_mr: no memory region");
    int error =
        connection_release(&device_of(mr->context)->connection, "dereg_mr", "l_key", mr->handle);
    if (!error) {
        ((struct domain *)mr->pd)->users--;
        free(mr);
    }
    return as_code(error);
}
