// The layout of a KV cache page, in units of 8 elements. A "cell" is one position. For each head, keys are stored as
// [unit][position] and values as [position][unit], so that loads of both coalesce. In an 8-bit cache (`is_q8`), the
// largest magnitude of every four units follows as their scale. A cross-attention cache has all its pages in one slot.

fn head_start(page: u32, head: u32) -> u32 {
    return ({% if cache_kind == "slots" %}page * {{ heads }} + {% endif %}head) * {{ head_len }};
}

fn key_at(cell: u32, unit: u32) -> u32 {
    return unit * 64 + cell;
}

fn value_at(cell: u32, unit: u32) -> u32 {
    return (64 + cell) * {{ units }} + unit;
}

fn scales_at(cell: u32, unit: u32) -> u32 {
    return {{ 128 * units }} + unit / 4 * 64 + cell;
}
