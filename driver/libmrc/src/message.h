/* The server's messages: JSON objects with no object or array inside. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Only an error's sentence can be longer than this, and that may be cut short. */
struct message {
    char text[2048];
};

void message_begin(struct message *message, const char *op);
void message_add_number(struct message *message, const char *key, uint64_t value);
void message_add_flag(struct message *message, const char *key, bool value);
/* `value` must need no escapes. */
void message_add_text(struct message *message, const char *key, const char *value);
void message_add_gid(struct message *message, const char *key, const uint8_t gid[16]);

bool message_has(const struct message *message, const char *key);
/* What is absent or null reads as 0, false or empty. */
uint64_t message_number(const struct message *message, const char *key);
bool message_flag(const struct message *message, const char *key);
bool message_is(const struct message *message, const char *key, const char *value);
void message_text(const struct message *message, const char *key, char *out, size_t size);
void message_gid(const struct message *message, const char *key, uint8_t gid[16]);
