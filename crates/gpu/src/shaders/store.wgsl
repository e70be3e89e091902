// Writes keys and values to their KV cache pages, applying any fused RoPE to the keys. `is_narrow` selects 8 bits.
#include "heads"
#include "cells"

fn four_values(row: u32, head: u32, i: u32) -> vec4<f32> {
    let at = row * {{ width }} + head * {{ head_size }} + min(i + vec4(0u, 1, 2, 3), vec4({{ head_size - 1 }}u));
    return vec4(values[at.x], values[at.y], values[at.z], values[at.w]);
}

#if is_narrow
// Compares magnitudes by their bits, so that a NaN is kept.
fn largest(known: u32, four: vec4<f32>) -> u32 {
    let bits = bitcast<vec4<u32>>(four) & vec4(0x7fffffffu);
    return max(known, max(max(bits.x, bits.y), max(bits.z, bits.w)));
}

fn packed(low: vec4<f32>, high: vec4<f32>, scale: f32) -> vec2<u32> {
    return vec2(pack4x8snorm(low / scale), pack4x8snorm(high / scale));
}
#else
fn packed(low: vec4<f32>, high: vec4<f32>, scale: f32) -> vec4<u32> {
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
    #if store == "slots"
    let position = batch.given[row].position;
    let id = batch.given[row].pages;
    #else
    let position = batch.rows[row].position;
    let id = batch.rows[row].{{ store }};
    #endif
    let start = head_start(position / 64, head);
    let cell = position % 64;
    var bits = vec2(0x0da24260u);
    #if is_narrow
    for (var i = unit / 4 * 32; i < unit / 4 * 32 + 32; i += 4) {
        bits = vec2(largest(bits.x, four_elements(row, head, i)), largest(bits.y, four_values(row, head, i)));
    }
    if unit % 4 == 0 { keep(id, start + scales_at(cell, unit), bits); }
    #endif
    let scales = bitcast<vec2<f32>>(bits);
    keep(id, start + key_at(cell, unit), packed(four_elements(row, head, 8 * unit), four_elements(row, head, 8 * unit + 4), scales.x));
    keep(id, start + value_at(cell, unit), packed(four_values(row, head, 8 * unit), four_values(row, head, 8 * unit + 4), scales.y));
}
