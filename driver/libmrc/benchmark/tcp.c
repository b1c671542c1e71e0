/* The TCP connection over which the two ends swap addresses and keep in step. */
#include <endian.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#include "bench.h"

static int listen_at(int listener, const struct addrinfo *address) {
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    setsockopt(listener, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    return bind(listener, address->ai_addr, address->ai_addrlen) || listen(listener, 1);
}

static int accept_client(int listener) {
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    char port[NI_MAXSERV] = "?";
    if (!getsockname(listener, (struct sockaddr *)&address, &size))
        getnameinfo((struct sockaddr *)&address, size, NULL, 0, port, sizeof port, NI_NUMERICSERV);
    printf("Waiting for a client on port %s\n", port);
    fflush(stdout);
    int client = accept(listener, NULL, NULL);
    if (client < 0)
        die("cannot accept a client: %m");
    close(listener);
    return client;
}

/* A socket that is connected, or at the server listening; or -1. */
static int open_first(const struct addrinfo *address, bool client) {
    for (; address; address = address->ai_next) {
        int made = socket(address->ai_family, SOCK_STREAM, 0);
        if (made < 0)
            continue;
        if (!(client ? connect(made, address->ai_addr, address->ai_addrlen)
                     : listen_at(made, address)))
            return made;
        close(made);
    }
    return -1;
}

int tcp_meet(const struct options *options) {
    const char *name = options->host ? options->host : options->bind;
    struct addrinfo hints = {.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM}, *found;
    char port[12];
    snprintf(port, sizeof port, "%u", options->port);
    int error = getaddrinfo(name, port, &hints, &found);
    if (error)
        die("cannot resolve %s: %s", name, gai_strerror(error));
    int made = open_first(found, options->host);
    /* A script starts both ends at once, so the server gets five seconds to begin listening. */
    for (int tries = 50; made < 0 && options->host && errno == ECONNREFUSED && tries; tries--) {
        usleep(100000);
        made = open_first(found, true);
    }
    if (made < 0)
        die("cannot %s port %s of %s: %m", options->host ? "reach" : "listen on", port,
            name ? name : "this host");
    freeaddrinfo(found);
    if (!options->host)
        made = accept_client(made);
    setsockopt(made, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return made;
}

void tcp_exchange(int socket, const uint64_t *mine, uint64_t *theirs, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (send(socket, &(uint64_t){htobe64(mine[i])}, 8, MSG_NOSIGNAL) != 8)
            die("the peer has gone");
    for (size_t i = 0; i < count; i++) {
        if (recv(socket, theirs + i, 8, MSG_WAITALL) != 8)
            die("the peer has gone");
        theirs[i] = be64toh(theirs[i]);
    }
}

void tcp_barrier(int socket) {
    tcp_exchange(socket, &(uint64_t){0}, &(uint64_t){0}, 1);
}

void tcp_check_peer(int socket) {
    if (poll(&(struct pollfd){.fd = socket, .events = POLLRDHUP}, 1, 0) > 0)
        die("the peer has gone");
}
