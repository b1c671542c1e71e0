/* The fields of ring entries, at the places that the driver's own definitions give. */
#pragma once

#include <stdint.h>

#include "mrc_rings.h"

/* Into an entry that starts as zeros. */
#define PUT(entry, field, value) put_bits(entry, MRC_##field##_LSB, MRC_##field##_BITS, value)
#define GET(entry, field) get_bits(entry, MRC_##field##_LSB, MRC_##field##_BITS)

/* Both need a field to lie within eight bytes. */
static inline void put_bits(uint8_t *entry, unsigned lsb, unsigned bits, uint64_t value) {
    value = (value & UINT64_MAX >> (64 - bits)) << lsb % 8;
    for (unsigned byte = lsb / 8; byte <= (lsb + bits - 1) / 8; byte++, value >>= 8)
        entry[byte] |= (uint8_t)value;
}

static inline uint64_t get_bits(const uint8_t *entry, unsigned lsb, unsigned bits) {
    uint64_t value = 0;
    for (unsigned byte = (lsb + bits - 1) / 8 + 1; byte-- > lsb / 8;)
        value = value << 8 | entry[byte];
    return value >> lsb % 8 & UINT64_MAX >> (64 - bits);
}
