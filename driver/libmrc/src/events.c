/* Asynchronous events. */
#include "objects.h"

/* The QP may have been reset or destroyed since the event was sent, and its number used again. */
static bool still_failed(struct mrc_qp *qp) {
    struct message message;
    message_begin(&message, "query_qp");
    message_add_number(&message, "qp", qp->number);
    return connection_call(&qp->context->device->connection, &message, NULL) ||
           message_is(&message, "state", "ERR");
}

static bool decode(struct device *device, const struct message *message,
                   struct mrc_async_event *event) {
    if (message_is(message, "event", "port")) {
        event->element.port_num = (int)message_number(message, "port");
        event->event_type =
            message_flag(message, "up") ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR;
        return true;
    }
    if (!message_is(message, "event", "qp_failed"))
        return false;
    pthread_mutex_lock(&device->lock);
    struct mrc_qp *qp = find_qp(device, message_number(message, "qp"));
    bool news = qp && still_failed(qp);
    if (news) {
        qp->life.state = IBV_QPS_ERR;
        qp->unacknowledged++;
        *event = (struct mrc_async_event){.element.qp = qp, .event_type = IBV_EVENT_QP_FATAL};
    }
    pthread_mutex_unlock(&device->lock);
    return news;
}

int mrc_get_async_event(struct mrc_context *context, struct mrc_async_event *event) {
    if (!context || !event)
        return as_minus_one(fail(EINVAL, "mrc_get_async_event: an argument is NULL"));
    struct device *device = context->device;
    struct message message;
    int socket = device->verbs.async_fd, error;
    do
        error = connection_next_event(&device->connection, socket, socket, &message);
    while (!error && !decode(device, &message, event));
    return as_minus_one(error);
}

void mrc_ack_async_event(struct mrc_async_event *event) {
    if (!event || event->event_type != IBV_EVENT_QP_FATAL)
        return;
    struct mrc_qp *qp = event->element.qp;
    struct device *device = qp->context->device;
    pthread_mutex_lock(&device->lock);
    qp->unacknowledged -= qp->unacknowledged > 0;
    pthread_cond_broadcast(&device->acknowledged);
    pthread_mutex_unlock(&device->lock);
}
