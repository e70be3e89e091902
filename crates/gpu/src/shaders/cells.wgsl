// Where keys and values lie in a page, in units of 8 elements. For each head, keys go by unit and then position, and values
// by position and then unit, so that neighbouring threads read neighbouring words of both. In 8 bits, the largest magnitudes
// of every four units follow. A cache of given rows has all its pages in one slot.

fn head_start(page: u32, head: u32) -> u32 {
    return ({% if store == "slots" %}page * {{ heads }} + {% endif %}head) * {{ head_len }};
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
