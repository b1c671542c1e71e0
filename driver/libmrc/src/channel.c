/* Completion channels. */
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "objects.h"

/* Since we hold a writing end too, the socket alone would not tell of the server's death. */
static int watch(struct mrc_comp_channel *channel) {
    struct epoll_event message = {.events = EPOLLIN}, hang_up = {.events = EPOLLRDHUP};
    int server = channel->context->device->connection.socket;
    if ((channel->ready = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        epoll_ctl(channel->ready, EPOLL_CTL_ADD, channel->reader, &message) ||
        epoll_ctl(channel->ready, EPOLL_CTL_ADD, server, &hang_up))
        return fail(errno, "cannot make a channel's descriptor: %s", strerror(errno));
    return 0;
}

static void discard(struct mrc_comp_channel *channel) {
    if (channel->ready >= 0)
        close(channel->ready);
    close(channel->reader);
    close(channel->writer);
    free(channel);
}

int mrc_create_comp_channel(struct mrc_context *context, struct mrc_comp_channel **out) {
    if (!context || !out)
        return fail(EINVAL, "mrc_create_comp_channel: an argument is NULL");
    struct mrc_comp_channel *channel = malloc(sizeof *channel);
    int ends[2], error = channel ? open_socket_pair(ends) : ENOMEM;
    if (error) {
        free(channel);
        return as_code(error);
    }
    *channel = (struct mrc_comp_channel){.context = context, .reader = ends[0], .writer = ends[1]};
    struct message message;
    message_begin(&message, "create_channel");
    struct files files = {.sent = {channel->writer}, .count = 1};
    if ((error = watch(channel)) ||
        (error = connection_call(&context->device->connection, &message, &files))) {
        discard(channel);
        return as_code(error);
    }
    channel->number = message_number(&message, "channel");
    pthread_mutex_lock(&context->device->lock);
    context->users++;
    pthread_mutex_unlock(&context->device->lock);
    *out = channel;
    return 0;
}

int mrc_destroy_comp_channel(struct mrc_comp_channel *channel) {
    if (!channel)
        return fail(EINVAL, "mrc_destroy_comp_channel: no channel");
    struct device *device = channel->context->device;
    pthread_mutex_lock(&device->lock);
    int error = channel->cqs ? fail(EBUSY, "mrc_destroy_comp_channel: a CQ still uses it")
                             : connection_release(&device->connection, "destroy_channel", "channel",
                                                  channel->number);
    if (!error) {
        channel->context->users--;
        discard(channel);
    }
    pthread_mutex_unlock(&device->lock);
    return as_code(error);
}

int mrc_get_comp_channel_fd(struct mrc_comp_channel *channel, int *fd) {
    if (!channel || !fd)
        return as_minus_one(fail(EINVAL, "mrc_get_comp_channel_fd: an argument is NULL"));
    *fd = channel->ready;
    return 0;
}

void channel_notify(struct mrc_cq *cq) {
    if (!cq->armed || cq->backlog.first == cq->backlog.end)
        return;
    cq->armed = false;
    struct message event;
    message_begin(&event, "notify");
    message_add_number(&event, "cq", cq->number);
    send(cq->channel->writer, event.text, strlen(event.text), MSG_DONTWAIT | MSG_NOSIGNAL);
}

int mrc_req_notify_cq(struct mrc_cq *cq, int solicited_only) {
    (void)solicited_only;
    if (!cq || !cq->channel)
        return fail(EINVAL, "mrc_req_notify_cq: it needs a CQ that has a channel");
    struct device *device = cq->context->device;
    pthread_mutex_lock(&device->lock);
    cq->armed = true;
    channel_notify(cq);
    int error = cq->armed ? cq_report(cq, true) : 0;
    pthread_mutex_unlock(&device->lock);
    return as_code(error);
}

int mrc_get_cq_event(struct mrc_comp_channel *channel, struct mrc_cq **out, void **cq_context) {
    if (!channel || !out)
        return as_minus_one(fail(EINVAL, "mrc_get_cq_event: an argument is NULL"));
    struct device *device = channel->context->device;
    struct mrc_cq *cq = NULL;
    /* An event may outlive its CQ. */
    while (!cq) {
        struct message event;
        int error =
            connection_next_event(&device->connection, channel->reader, channel->ready, &event);
        if (error)
            return as_minus_one(error);
        pthread_mutex_lock(&device->lock);
        for (cq = channel->cqs; cq && cq->number != message_number(&event, "cq");)
            cq = cq->next_of_channel;
        if (cq) {
            cq->armed = false;
            cq->unacknowledged++;
        }
        pthread_mutex_unlock(&device->lock);
    }
    *out = cq;
    if (cq_context)
        *cq_context = cq->cq_context;
    return 0;
}

void mrc_ack_cq_events(struct mrc_cq *cq, unsigned int count) {
    if (!cq)
        return;
    struct device *device = cq->context->device;
    pthread_mutex_lock(&device->lock);
    cq->unacknowledged -= count < cq->unacknowledged ? count : cq->unacknowledged;
    pthread_cond_broadcast(&device->acknowledged);
    pthread_mutex_unlock(&device->lock);
}
