/* A growing queue of completions. */
#include <stdlib.h>

#include "objects.h"

int backlog_reserve(struct backlog *backlog, size_t count) {
    if (backlog->end + count <= backlog->size)
        return 0;
    size_t held = backlog->end - backlog->first, size = 2 * (held + count);
    struct ibv_wc *items = malloc(size * sizeof *items);
    if (!items)
        return fail(ENOMEM, "no memory for %zu completions", size);
    backlog_take(backlog, held, items);
    free(backlog->items);
    *backlog = (struct backlog){.items = items, .end = held, .size = size};
    return 0;
}

void backlog_add(struct backlog *backlog, struct ibv_wc wc) {
    backlog->items[backlog->end++] = wc;
}

size_t backlog_take(struct backlog *backlog, size_t most, struct ibv_wc *wc) {
    size_t count = 0;
    while (count < most && backlog->first < backlog->end)
        wc[count++] = backlog->items[backlog->first++];
    if (backlog->first == backlog->end)
        backlog->first = backlog->end = 0;
    return count;
}

void backlog_forget(struct backlog *backlog, uint32_t qp) {
    size_t kept = backlog->first;
    for (size_t i = backlog->first; i < backlog->end; i++)
        if (backlog->items[i].qp_num != qp)
            backlog->items[kept++] = backlog->items[i];
    backlog->end = kept;
}
