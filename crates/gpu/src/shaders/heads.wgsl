// Reads the heads of `x`, and applies RoPE if `angles` is bound. Elements past the end of a head read as zero.

fn element(row: u32, head: u32, i: u32) -> f32 {
    if i >= {{ head_size }} { return 0.0; }
    let at = row * {{ width }} + head * {{ head_size }};
    #if angles
    if i < {{ 2 * pairs }} {
        let pair = i % {{ pairs }};
        let turn = angles[row * {{ pairs }} + pair];
        let both = vec2(x[at + pair], x[at + pair + {{ pairs }}]);
        return select(both.y * turn.x + both.x * turn.y, both.x * turn.x - both.y * turn.y, i < {{ pairs }});
    }
    #endif
    return x[at + i];
}

fn four_elements(row: u32, head: u32, i: u32) -> vec4<f32> {
    return vec4(element(row, head, i), element(row, head, i + 1), element(row, head, i + 2), element(row, head, i + 3));
}
