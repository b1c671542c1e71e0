// Waits on a channel, and the rule that an offer holds until it is taken.
#pragma once
#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <random>
#include <string>
#include <string_view>

// Seeded pauses: mostly brief, and now and then long.
struct Stalls {
    uint64_t chance = 0;  // per cycle, of 2^32
    std::mt19937_64 random;

    int64_t cycles() {
        const uint64_t draw = random();
        if (uint32_t(draw) >= chance) return 0;
        return 1 + (draw >> 40) % ((draw >> 32 & 63) ? 3 : 64);
    }
};

// Whether our side of one channel takes part in a cycle.
struct Gate {
    int64_t until = 0;

    bool open(int64_t cycle, Stalls& stalls) {
        if (stalls.chance && cycle >= until) until = cycle + stalls.cycles();
        return cycle >= until;
    }
};

template <class T> std::string_view bytes_of(const T& pin) {
    return {reinterpret_cast<const char*>(&pin), sizeof pin};
}

// A beat that the NIC offered in the last cycle, and that was not taken.
struct Offer {
    bool waiting = false;
    std::string beat;
    int64_t waited = 0;  // cycles before this one in which it was offered

    bool kept(bool valid, bool ready, std::initializer_list<std::string_view> pins) {
        waited = waiting ? waited + 1 : 0;
        if (waiting) {
            if (!valid) return false;
            size_t at = 0;
            for (auto pin : pins) {
                if (beat.compare(at, pin.size(), pin)) return false;
                at += pin.size();
            }
        } else if (valid && !ready) {
            beat.clear();
            for (auto pin : pins) beat += pin;
        }
        waiting = valid && !ready;
        return true;
    }
};
