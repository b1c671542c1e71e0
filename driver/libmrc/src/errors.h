/* Failures: errno for the program, and a sentence for its user. */
#pragma once

#define PRINTF(at) __attribute__((format(printf, at, at + 1)))

/* Sets errno and returns it. The sentence is printed if MRC_DEBUG is set. */
int fail(int code, const char *format, ...) PRINTF(2);
/* The same, but always printed: for what no errno would lead a user to. */
int fail_aloud(int code, const char *format, ...) PRINTF(2);

/* An error number or 0, in each of the three forms in which the interface returns it. */
int as_code(int code);
int as_minus_one(int code);
void *as_null(int code);
