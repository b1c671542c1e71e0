#include "connection.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define LOOK_EVERY_MS 50

union control {
    char bytes[CMSG_SPACE(2 * sizeof(int))];
    struct cmsghdr aligned;
};

static void socket_path(char *path, size_t size) {
    const char *given = getenv("MRC_SERVER"), *runtime = getenv("XDG_RUNTIME_DIR");
    if (given && *given)
        snprintf(path, size, "%s", given);
    else if (runtime && *runtime)
        snprintf(path, size, "%s/mrc/server.sock", runtime);
    else
        snprintf(path, size, "/tmp/mrc-%u/server.sock", getuid());
}

static int reach(int socket, const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path)
        return fail_aloud(ENAMETOOLONG, "%s is too long for a socket's path", path);
    strcpy(address.sun_path, path);
    while (connect(socket, (struct sockaddr *)&address, sizeof address))
        if (errno != EINTR)
            return fail_aloud(errno, "no server at %s (%s); start `mrc serve`, or set MRC_SERVER",
                              path, strerror(errno));
    /* The server is about to be given all of our memory. */
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) || peer.uid != geteuid())
        return fail_aloud(EACCES, "the server at %s belongs to another user", path);
    return 0;
}

int connection_open(struct connection *connection) {
    char path[PATH_MAX];
    socket_path(path, sizeof path);
    connection->socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (connection->socket < 0)
        return fail_aloud(errno, "cannot make a socket: %s", strerror(errno));
    int error = reach(connection->socket, path);
    if (error) {
        close(connection->socket);
        return error;
    }
    pthread_mutex_init(&connection->turn, NULL);
    atomic_init(&connection->lost, false);
    atomic_init(&connection->next_look_ms, 0);
    return 0;
}

void connection_close(struct connection *connection) {
    close(connection->socket);
    pthread_mutex_destroy(&connection->turn);
}

static int lose(struct connection *connection) {
    if (atomic_exchange(&connection->lost, true))
        return EIO;
    /* After a lost request or reply the two ends are out of step, so the server must let go too. */
    shutdown(connection->socket, SHUT_RDWR);
    return fail_aloud(EIO, "the connection to the server has ended");
}

static int send_message(struct connection *connection, const struct message *message,
                        const struct files *files) {
    struct iovec text = {(void *)message->text, strlen(message->text)};
    struct msghdr header = {.msg_iov = &text, .msg_iovlen = 1};
    union control control = {0};
    if (files && files->count) {
        size_t bytes = (size_t)files->count * sizeof(int);
        header.msg_control = &control;
        header.msg_controllen = CMSG_SPACE(bytes);
        control.aligned.cmsg_level = SOL_SOCKET;
        control.aligned.cmsg_type = SCM_RIGHTS;
        control.aligned.cmsg_len = CMSG_LEN(bytes);
        memcpy(control.bytes + CMSG_LEN(0), files->sent, bytes);
    }
    while (sendmsg(connection->socket, &header, MSG_NOSIGNAL) < 0)
        if (errno != EINTR)
            return lose(connection);
    return 0;
}

static int receive_reply(struct connection *connection, struct message *reply,
                         struct files *files) {
    struct iovec text = {reply->text, sizeof reply->text - 1};
    struct msghdr header = {.msg_iov = &text, .msg_iovlen = 1};
    union control control = {0};
    if (files) {
        header.msg_control = &control;
        header.msg_controllen = CMSG_LEN(sizeof(int));
    }
    ssize_t length;
    do
        length = recvmsg(connection->socket, &header, MSG_CMSG_CLOEXEC);
    while (length < 0 && errno == EINTR);
    if (length <= 0)
        return lose(connection);
    reply->text[length] = 0;
    if (files && CMSG_FIRSTHDR(&header) && control.aligned.cmsg_type == SCM_RIGHTS)
        memcpy(&files->received, control.bytes + CMSG_LEN(0), sizeof(int));
    return 0;
}

int connection_call(struct connection *connection, struct message *message, struct files *files) {
    char op[32], sentence[512];
    message_text(message, "op", op, sizeof op);
    if (files)
        files->received = -1;
    pthread_mutex_lock(&connection->turn);
    int error = send_message(connection, message, files);
    if (!error)
        error = receive_reply(connection, message, files);
    pthread_mutex_unlock(&connection->turn);
    if (error || !message_has(message, "errno"))
        return error;
    message_text(message, "error", sentence, sizeof sentence);
    return fail((int)message_number(message, "errno"), "%s: %s", op, sentence);
}

int connection_release(struct connection *connection, const char *op, const char *key,
                       uint32_t number) {
    struct message message;
    message_begin(&message, op);
    message_add_number(&message, key, number);
    int error = connection_call(connection, &message, NULL);
    return connection->lost ? 0 : error;
}

int connection_ring(struct connection *connection, const struct message *message) {
    return send_message(connection, message, NULL);
}

static int look(struct connection *connection) {
    struct pollfd hang_up = {.fd = connection->socket, .events = POLLRDHUP};
    return poll(&hang_up, 1, 0) > 0 ? lose(connection) : 0;
}

int connection_check(struct connection *connection) {
    if (connection->lost)
        return EIO;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    long long ms = now.tv_sec * 1000LL + now.tv_nsec / 1000000;
    if (ms < connection->next_look_ms)
        return 0;
    connection->next_look_ms = ms + LOOK_EVERY_MS;
    return look(connection);
}

int open_socket_pair(int ends[2]) {
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return fail(errno, "cannot make a socket pair: %s", strerror(errno));
    return 0;
}

int connection_next_event(struct connection *connection, int socket, int ready,
                          struct message *event) {
    for (;;) {
        ssize_t length = recv(socket, event->text, sizeof event->text - 1, MSG_DONTWAIT);
        if (length > 0) {
            event->text[length] = 0;
            return 0;
        }
        if (length == 0 || errno != EAGAIN || look(connection))
            return lose(connection);
        if (fcntl(ready, F_GETFL) & O_NONBLOCK)
            return EAGAIN;
        struct pollfd either[] = {{.fd = ready, .events = POLLIN},
                                  {.fd = connection->socket, .events = POLLRDHUP}};
        if (poll(either, 2, -1) < 0)
            return errno;
    }
}

int map_ring(int file, size_t bytes, int protection, uint8_t **ring) {
    /* The kernel drops a file for which the process has no room. */
    if (file < 0)
        return fail(EMFILE, "too many open files to receive a ring");
    void *mapped = mmap(NULL, bytes, protection, MAP_SHARED, file, 0);
    int error = mapped == MAP_FAILED ? fail(errno, "cannot map a ring: %s", strerror(errno)) : 0;
    close(file);
    if (!error)
        *ring = mapped;
    return error;
}
