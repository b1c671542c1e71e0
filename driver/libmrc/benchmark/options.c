/* The command line, with the flags of perftest. */
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench.h"

#define MOST_ENTRIES 32768

/* clang-format off */
static const char HELP[] =
    "With no HOST it is the server, and waits for one client. Give both ends the same test.\n\n"
    "  -d, --ib-dev=NAME        The device (the first)\n"
    "  -x, --gid-index=N        The GID's index (0)\n"
    "  -p, --port=N             The TCP port (18515). With 0 the server picks one, and prints it\n"
    "      --bind_source_ip=IP  The server listens on this address alone (on all)\n"
    "  -s, --size=BYTES         The message (65536; latency 2), or with -a the largest (8 MiB)\n"
    "  -a, --all                Sizes from 1 byte up, doubling\n"
    "  -n, --iters=N            Messages of each size, on each QP (1000)\n"
    "  -m, --mtu=BYTES          256, 512, 1024, 2048 or 4096 (4096)\n"
    "      --write_with_imm     Write with Immediate\n"
    "      --check              Check the data that arrives\n"
    "For bandwidth only:\n"
    "  -q, --qp=N               QPs (1)\n"
    "  -t, --tx-depth=N         Writes in flight on each QP (128)\n"
    "  -r, --rx-depth=N         Receives posted at a time on each QP (512)\n"
    "  -l, --post_list=N        Writes in each call (1)\n"
    "  -Q, --cq-mod=N           Writes for each completion (1)\n"
    "      --report_gbits       Gb/sec, not MiB/sec\n";
/* clang-format on */

enum {
    BIND = 256,
    IMMEDIATE,
    CHECK,
    GBITS
};

static const struct option NAMES[] = {{"ib-dev", 1, NULL, 'd'},
                                      {"gid-index", 1, NULL, 'x'},
                                      {"port", 1, NULL, 'p'},
                                      {"bind_source_ip", 1, NULL, BIND},
                                      {"size", 1, NULL, 's'},
                                      {"all", 0, NULL, 'a'},
                                      {"iters", 1, NULL, 'n'},
                                      {"mtu", 1, NULL, 'm'},
                                      {"write_with_imm", 0, NULL, IMMEDIATE},
                                      {"check", 0, NULL, CHECK},
                                      {"qp", 1, NULL, 'q'},
                                      {"tx-depth", 1, NULL, 't'},
                                      {"rx-depth", 1, NULL, 'r'},
                                      {"post_list", 1, NULL, 'l'},
                                      {"cq-mod", 1, NULL, 'Q'},
                                      {"report_gbits", 0, NULL, GBITS},
                                      {"help", 0, NULL, 'h'},
                                      {0}};

void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s: ", program_invocation_short_name);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(1);
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory)
        die("no memory for %zu bytes", count * size);
    return memory;
}

static uint32_t number(int flag, uint32_t least, uint32_t most) {
    char *end;
    long long value = strtoll(optarg, &end, 10);
    if (end == optarg || *end || value < least || value > most)
        die("-%c takes a number from %u to %u, not '%s'", flag, least, most, optarg);
    return (uint32_t)value;
}

static void take(struct options *o, int flag) {
    switch (flag) {
    case 'd':
        o->device = optarg;
        break;
    case 'x':
        o->gid_index = number(flag, 0, 255);
        break;
    case 'p':
        o->port = number(flag, 0, 65535);
        break;
    case 's':
        o->size = number(flag, 1, 1u << 31);
        break;
    case 'a':
        o->all = true;
        break;
    case 'n':
        o->iterations = number(flag, 1, 100000000);
        break;
    case 'm':
        o->mtu = number(flag, 256, 4096);
        break;
    case 'q':
        o->qps = number(flag, 1, 4096);
        break;
    case 't':
        o->tx_depth = number(flag, 1, MOST_ENTRIES);
        break;
    case 'r':
        o->rx_depth = number(flag, 1, MOST_ENTRIES);
        break;
    case 'l':
        o->post_list = number(flag, 1, MOST_ENTRIES);
        break;
    case 'Q':
        o->cq_mod = number(flag, 1, MOST_ENTRIES);
        break;
    case BIND:
        o->bind = optarg;
        break;
    case IMMEDIATE:
        o->immediate = true;
        break;
    case CHECK:
        o->check = true;
        break;
    case GBITS:
        o->gbits = true;
        break;
    case 'h':
        printf("Usage: %s [OPTIONS] [HOST]\n%s", program_invocation_short_name, HELP);
        exit(0);
    default:
        die("--help lists the options");
    }
}

struct options parse_options(int count, char **words, bool latency) {
    struct options o = {.port = 18515,
                        .iterations = 1000,
                        .qps = 1,
                        .mtu = 4096,
                        .tx_depth = 128,
                        .rx_depth = 512,
                        .post_list = 1,
                        .cq_mod = 1};
    for (int flag;
         (flag = getopt_long(count, words, "d:x:p:s:an:m:q:t:r:l:Q:h", NAMES, NULL)) >= 0;)
        take(&o, flag);
    if (count - optind > 1)
        die("give one host, not '%s' and '%s'", words[optind], words[optind + 1]);
    o.host = words[optind];
    if (!o.size)
        o.size = o.all ? 8 << 20 : latency ? 2 : 65536;
    if (o.mtu & (o.mtu - 1))
        die("-m takes 256, 512, 1024, 2048 or 4096, not %u", o.mtu);
    if (o.cq_mod > o.tx_depth || o.post_list > o.tx_depth)
        die("-Q and -l cannot be more than -t, which is %u", o.tx_depth);
    if (o.host && o.bind)
        die("--bind_source_ip is for the server");
    if (latency && o.qps > 1)
        die("latency is measured on one QP");
    if (o.immediate && o.qps * (o.rx_depth + 1) > MOST_ENTRIES)
        die("the receives of %u QPs do not fit one CQ; lower -r", o.qps);
    return o;
}

uint32_t first_size(const struct options *options) {
    return options->all ? 1 : options->size;
}

uint32_t next_size(const struct options *options, uint32_t size) {
    if (size == options->size)
        return 0;
    return size > options->size / 2 ? options->size : 2 * size;
}
