#include "errors.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static void say(const char *format, va_list arguments) {
    char sentence[1024];
    vsnprintf(sentence, sizeof sentence, format, arguments);
    fprintf(stderr, "lib_mrc: %s\n", sentence);
}

int fail(int code, const char *format, ...) {
    const char *debug = getenv("MRC_DEBUG");
    if (debug && *debug) {
        va_list arguments;
        va_start(arguments, format);
        say(format, arguments);
        va_end(arguments);
    }
    return errno = code;
}

int fail_aloud(int code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
    return errno = code;
}

int as_code(int code) {
    if (code)
        errno = code;
    return code;
}

int as_minus_one(int code) {
    return as_code(code) ? -1 : 0;
}

void *as_null(int code) {
    errno = code;
    return NULL;
}
