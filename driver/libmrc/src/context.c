/* MRC contexts, and what a device and this library can do. */
#include <stdlib.h>

#include "objects.h"

void mrc_query_version(uint32_t *newest, uint32_t *oldest, uint32_t *vendor_newest,
                       uint32_t *vendor_oldest) {
    if (newest)
        *newest = MRC_API_CURRENT_VERSION;
    if (oldest)
        *oldest = MRC_API_LAST_SUPPORTED_VERSION;
    if (vendor_newest)
        *vendor_newest = MRC_VENDOR_API_CURRENT_VERSION;
    if (vendor_oldest)
        *vendor_oldest = MRC_VENDOR_API_LAST_SUPPORTED_VERSION;
}

int mrc_query_device(struct ibv_context *verbs, struct mrc_device_attr *attr, int *supported) {
    if (!verbs || !attr || !supported)
        return as_minus_one(fail(EINVAL, "mrc_query_device: an argument is NULL"));
    const struct device *device = device_of(verbs);
    *attr = (struct mrc_device_attr){
        .mrc_protocol_version = MRC_PROTOCOL_VERSION_1,
        .wimm_attr = {.max_wimm = device->max_wimm, .max_wimm_dest = device->max_wimm},
        .mpr_attr = {.max_mpr = device->mpr / MRC_MPR_UNIT, .mpr_resolution = 1},
        .qp_attr = {.max_qp_hint = device->max_qps},
        .cap = MRC_DEVICE_CAP_TRIM_NACK | MRC_DEVICE_CAP_DYNAMIC_MPR | MRC_DEVICE_CAP_SVC_TIME,
    };
    *supported = 1;
    return 0;
}

int mrc_query_device_ex(struct ibv_context *verbs, struct mrc_context *context,
                        struct mrc_device_attr *attr, int *supported) {
    if (context && context->device != device_of(verbs))
        return as_minus_one(fail(EINVAL, "mrc_query_device_ex: the context is another device's"));
    return mrc_query_device(verbs, attr, supported);
}

static bool too_new(uint32_t asked, uint32_t newest) {
    return asked > newest && asked != MRC_API_VER_LATEST;
}

struct mrc_context *mrc_create_context(struct ibv_context *verbs, struct mrc_context_attr *attr) {
    if (!verbs)
        return as_null(fail(EINVAL, "mrc_create_context: no device"));
    if (attr && (too_new(attr->mrc_api_version_used, MRC_API_CURRENT_VERSION) ||
                 too_new(attr->mrc_vendor_api_version_used, MRC_VENDOR_API_CURRENT_VERSION)))
        return as_null(
            fail(EOPNOTSUPP, "mrc_create_context: that version is newer than this library"));
    struct mrc_context *context = calloc(1, sizeof *context);
    if (!context)
        return as_null(ENOMEM);
    struct device *device = context->device = device_of(verbs);
    pthread_mutex_lock(&device->lock);
    device->contexts++;
    pthread_mutex_unlock(&device->lock);
    return context;
}

int mrc_destroy_context(struct mrc_context *context) {
    if (!context)
        return as_minus_one(fail(EINVAL, "mrc_destroy_context: no context"));
    struct device *device = context->device;
    pthread_mutex_lock(&device->lock);
    bool busy = context->users || context->hints;
    device->contexts -= !busy;
    pthread_mutex_unlock(&device->lock);
    if (busy)
        return as_minus_one(
            fail(EBUSY, "mrc_destroy_context: it still has QPs, CQs, channels or hints"));
    free(context);
    return 0;
}
