// Writes keys and values to their KV cache pages, applying any fused RoPE to the keys. `is_q8` selects 8 bits.
#include "heads"
#include "kv_layout"

fn four_values(row: u32, head: u32, i: u32) -> vec4<f32> {
    let at = row * {{ width }} + head * {{ head_size }} + min(i + vec4(0u, 1, 2, 3), vec4({{ head_size - 1 }}u));
    return vec4(values[at.x], values[at.y], values[at.z], values[at.w]);
}

#if is_q8
// Compares magnitudes by their bits, so that a NaN is kept.
fn max_magnitude(so_far: u32, four: vec4<f32>) -> u32 {
    let bits = bitcast<vec4<u32>>(four) & vec4(0x7fffffffu);
    return max(so_far, max(max(bits.x, bits.y), max(bits.z, bits.w)));
}

fn pack_unit(low: vec4<f32>, high: vec4<f32>, scale: f32) -> vec2<u32> {
    return vec2(pack4x8snorm(low / scale), pack4x8snorm(high / scale));
}
#else
fn pack_unit(low: vec4<f32>, high: vec4<f32>, scale: f32) -> vec4<u32> {
    return vec4(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
}
#endif

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let row = invocation.group.y;
    let item = invocation.group.x * {{ threads }} + invocation.index;
    let head = item / {{ units }};
    let unit = item % {{ units }};
    if head >= {{ heads }} { return; }
    #if cache_kind == "slots"
    let position = batch.input_embeds[row].position;
    let id = batch.input_embeds[row].pages;
    #else
    let position = batch.rows[row].position;
    let id = batch.rows[row].{{ cache_kind }};
    #endif
    let start = head_start(position / 64, head);
    let cell = position % 64;
    // The bits of the key's and the value's scale. They start at 1e-30, to avoid a division by zero.
    var bits = vec2(0x0da24260u);
    #if is_q8
    for (var i = unit / 4 * 32; i < unit / 4 * 32 + 32; i += 4) {
        bits.x = max_magnitude(bits.x, four_elements(row, head, i));
        bits.y = max_magnitude(bits.y, four_values(row, head, i));
    }
    if unit % 4 == 0 { pool_write(id, start + scales_at(cell, unit), bits); }
    #endif
    let scales = bitcast<vec2<f32>>(bits);
    let key = pack_unit(four_elements(row, head, 8 * unit), four_elements(row, head, 8 * unit + 4), scales.x);
    pool_write(id, start + key_at(cell, unit), key);
    let value = pack_unit(four_values(row, head, 8 * unit), four_values(row, head, 8 * unit + 4), scales.y);
    pool_write(id, start + value_at(cell, unit), value);
}
