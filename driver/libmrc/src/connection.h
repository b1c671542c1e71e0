/* One connection to the server. Each call gives 0 or an error number, EIO once the server has gone.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "errors.h"
#include "message.h"

struct connection {
    int socket;
    pthread_mutex_t turn; /* from a request until its reply */
    atomic_bool lost;
    atomic_llong next_look_ms;
};

/* The files that travel beside a request, and the one that may come with its reply. */
struct files {
    int sent[2], count;
    int received; /* the caller's to close, or -1 */
};

int connection_open(struct connection *connection);
void connection_close(struct connection *connection);

/* The reply replaces the request. `files` may be NULL. */
int connection_call(struct connection *connection, struct message *message, struct files *files);
/* Destroys something on the server. A server that has gone took it along, so that succeeds. */
int connection_release(struct connection *connection, const char *op, const char *key,
                       uint32_t number);
/* A doorbell, which has no reply. */
int connection_ring(struct connection *connection, const struct message *message);
/* Whether the server is still there. Cheap enough for a spinning caller. */
int connection_check(struct connection *connection);

int open_socket_pair(int ends[2]);
/* The next message of a channel or of the event socket. It waits for `ready`, unless that has
 * O_NONBLOCK. */
int connection_next_event(struct connection *connection, int socket, int ready,
                          struct message *event);
/* Maps and closes the file that came with a reply. */
int map_ring(int file, size_t bytes, int protection, uint8_t **ring);
