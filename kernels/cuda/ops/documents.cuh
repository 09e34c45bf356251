// Which positions of a sequence see each other.

#pragma once

#include "rows.cuh"

// The positions from `first` up to, but not including, `end`.
struct Span {
    u32 first, end;

    INLINE bool has(u32 position) const { return position - first < end - first; }
};

struct Documents {
    // The start and the end of each position's document. Absent if each sequence is one document.
    u64 bounds;
    u64 len;

    // It holds `position` and lies inside the sequence, whatever the table says.
    INLINE Span around(u64 sequence, u32 position) const {
        if (!bounds) return {0, u32(len)};
        const u32* pair = at<u32>(bounds) + 2 * (sequence * len + position);
        return {min(pair[0], position), min(max(pair[1], position + 1), u32(len))};
    }
};
