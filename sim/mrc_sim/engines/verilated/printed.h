// Keeps what Verilator prints, which is the message of a failed assertion.
#pragma once
#include <cstdarg>
#include <cstdio>
#include <string>

inline std::string printed;

inline void keep_printed(const char* format, ...) {
    char line[512];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    if (printed.empty()) printed = line;
}

#define VL_PRINTF keep_printed
