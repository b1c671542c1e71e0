#include "message.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void message_begin(struct message *message, const char *op) {
    snprintf(message->text, sizeof message->text, "{\"op\":\"%s\"}", op);
}

/* Over the closing brace, so that the message is always whole. */
static void add(struct message *message, const char *key, const char *quote, const char *value) {
    size_t at = strlen(message->text) - 1;
    snprintf(message->text + at, sizeof message->text - at, ",\"%s\":%s%s%s}", key, quote, value,
             quote);
}

void message_add_number(struct message *message, const char *key, uint64_t value) {
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRIu64, value);
    add(message, key, "", digits);
}

void message_add_flag(struct message *message, const char *key, bool value) {
    add(message, key, "", value ? "true" : "false");
}

void message_add_text(struct message *message, const char *key, const char *value) {
    add(message, key, "\"", value);
}

void message_add_gid(struct message *message, const char *key, const uint8_t gid[16]) {
    char digits[33];
    for (int i = 0; i < 16; i++)
        snprintf(digits + 2 * i, 3, "%02x", gid[i]);
    message_add_text(message, key, digits);
}

/* Where the key's value starts, or "". It steps over strings, which may hold anything. */
static const char *find(const struct message *message, const char *key) {
    for (const char *at = message->text; (at = strchr(at, '"'));) {
        const char *name = ++at;
        while (*at && *at != '"')
            at += at[0] == '\\' && at[1] ? 2 : 1;
        if (!*at)
            break;
        size_t length = (size_t)(at++ - name);
        at += strspn(at, " ");
        if (*at == ':' && length == strlen(key) && !memcmp(name, key, length))
            return at + 1 + strspn(at + 1, " ");
    }
    return "";
}

bool message_has(const struct message *message, const char *key) {
    const char *value = find(message, key);
    return *value && *value != 'n';
}

uint64_t message_number(const struct message *message, const char *key) {
    return strtoull(find(message, key), NULL, 10);
}

bool message_flag(const struct message *message, const char *key) {
    return *find(message, key) == 't';
}

void message_text(const struct message *message, const char *key, char *out, size_t size) {
    const char *at = find(message, key);
    size_t length = 0;
    if (*at == '"') {
        for (at++; *at && *at != '"' && length + 1 < size; at++) {
            if (at[0] == '\\' && (at[1] == '"' || at[1] == '\\'))
                at++;
            out[length++] = *at;
        }
    }
    out[length] = 0;
}

bool message_is(const struct message *message, const char *key, const char *value) {
    char text[32];
    message_text(message, key, text, sizeof text);
    return !strcmp(text, value);
}

void message_gid(const struct message *message, const char *key, uint8_t gid[16]) {
    char digits[33] = {0};
    message_text(message, key, digits, sizeof digits);
    for (int i = 0; i < 16; i++)
        gid[i] = (uint8_t)strtoul((char[]){digits[2 * i], digits[2 * i + 1], 0}, NULL, 16);
}
