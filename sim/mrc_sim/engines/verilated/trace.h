// Records as lines of a trace file, byte for byte as lockstep/trace_file.py writes them.
#pragma once
#include <algorithm>
#include <charconv>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

struct Tables {
    uint32_t crc[8][256];
    char base64[4096][2];

    Tables() {
        for (uint32_t byte = 0; byte < 256; byte++) {
            uint32_t state = byte;
            for (auto& table : crc) {
                for (int bit = 0; bit < 8; bit++) state = state >> 1 ^ (state & 1 ? 0xEDB88320 : 0);
                table[byte] = state;
            }
        }
        const char* digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
        for (int n = 0; n < 4096; n++) base64[n][0] = digits[n >> 6], base64[n][1] = digits[n & 63];
    }
};
inline const Tables TABLES;

inline uint32_t crc32(uint32_t state, std::string_view data) {
    const auto& t = TABLES.crc;
    size_t at = 0;
    for (state = ~state; at + 8 <= data.size(); at += 8) {
        uint64_t w;
        std::memcpy(&w, &data[at], 8);
        w ^= state;
        state = t[7][w & 255] ^ t[6][w >> 8 & 255] ^ t[5][w >> 16 & 255] ^ t[4][w >> 24 & 255]
                ^ t[3][w >> 32 & 255] ^ t[2][w >> 40 & 255] ^ t[1][w >> 48 & 255] ^ t[0][w >> 56];
    }
    for (; at < data.size(); at++) state = state >> 8 ^ t[0][(state ^ data[at]) & 255];
    return ~state;
}

inline void append_base64(std::string& text, std::string_view data) {
    const size_t start = text.size(), size = data.size();
    text.resize(start + (size + 2) / 3 * 4);
    const auto* in = reinterpret_cast<const uint8_t*>(data.data());
    char* out = &text[start];
    for (size_t at = 0; at < size; at += 3, out += 4) {
        const uint32_t group = in[at] << 16 | (at + 1 < size ? in[at + 1] << 8 : 0)
                               | (at + 2 < size ? in[at + 2] : 0);
        std::memcpy(out, TABLES.base64[group >> 12], 2);
        std::memcpy(out + 2, TABLES.base64[group & 4095], 2);
    }
    for (size_t spare = (3 - size % 3) % 3; spare; spare--) *(out - spare) = '=';
}

// One value of a record: a number, or with `bytes` set, `kind` or `data`.
struct Value {
    std::string_view name, bytes;
    char digits[20];
    int length = 0;

    Value(std::string_view name, std::string_view bytes) : name(name), bytes(bytes) {}
    Value(std::string_view name, uint64_t number) : name(name) {
        length = std::to_chars(digits, digits + sizeof digits, number).ptr - digits;
    }
    std::string_view text() const { return length ? std::string_view(digits, length) : bytes; }
};

struct TracePort {
    struct Field {
        std::string_view name;
        int offset, bits;
    };
    std::string_view kind;
    const void* pins;
    std::vector<Field> fields;
};

struct Trace {
    std::string text;  // not yet fetched
    uint64_t count = 0;

    void record(int64_t cycle, std::string_view kind, std::initializer_list<Value> values) {
        begin(cycle, kind);
        values_.insert(values_.end(), values);
        end();
    }

    void record(int64_t cycle, const TracePort& port) {
        begin(cycle, port.kind);
        const auto* pins = static_cast<const uint8_t*>(port.pins);
        for (const auto& field : port.fields) {
            uint64_t word = 0;
            std::memcpy(&word, pins + field.offset / 8, (field.offset % 8 + field.bits + 7) / 8);
            values_.emplace_back(field.name, word >> field.offset % 8 & ((1ull << field.bits) - 1));
        }
        end();
    }

private:
    std::vector<Value> values_;

    void begin(int64_t cycle, std::string_view kind) {
        values_ = {{"n", ++count}, {"cycle", uint64_t(cycle)}, {"kind", kind}};
    }

    void end() {
        text += '{';
        for (const auto& value : values_) {
            text.append("\"").append(value.name).append(value.length ? "\":" : "\":\"");
            if (value.name == "data") append_base64(text, value.bytes);
            else text += value.text();
            text += value.length ? "," : "\",";
        }
        std::sort(values_.begin(), values_.end(), [](auto& a, auto& b) { return a.name < b.name; });
        uint32_t crc = 0;
        for (const auto& value : values_) crc = crc32(crc, value.text());
        text.append("\"crc\":").append(Value("crc", crc).text()).append("}\n");
    }
};
