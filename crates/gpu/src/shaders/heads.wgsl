// Reads the heads of `x`, and applies RoPE if `angles` is bound. Elements past the end of a head read as zero.

fn element(row: u32, head: u32, i: u32) -> f32 {
    if i >= {{ head_size }} { return 0.0; }
    let at = row * {{ width }} + head * {{ head_size }};
    #if angles
    if i < {{ 2 * pairs }} {
        let pair = i % {{ pairs }};
        let cos_sin = angles[row * {{ pairs }} + pair];
        let halves = vec2(x[at + pair], x[at + pair + {{ pairs }}]);
        return select(
            fma(halves.y, cos_sin.x, halves.x * cos_sin.y),
            fma(halves.x, cos_sin.x, -halves.y * cos_sin.y),
            i < {{ pairs }},
        );
    }
    #endif
    return x[at + i];
}

fn four_elements(row: u32, head: u32, i: u32) -> vec4<f32> {
    return vec4(element(row, head, i), element(row, head, i + 1), element(row, head, i + 2), element(row, head, i + 3));
}
