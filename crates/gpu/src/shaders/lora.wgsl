// What LoRA's shrink kernel and the matmuls that expand its result share.

// Whether the sequence of a matmul's token uses an adapter.
fn uses_adapter(token: u32, adapter: u32) -> bool {
    let row = {% if takes_output_rows %}batch.output_rows[token]{% else %}token{% endif %};
    return ((batch.rows[row].adapters[adapter / 32] >> (adapter % 32)) & 1) == 1;
}

// Adds the dot product of eight F16 weights and eight values to `sum`.
fn dot_halves(weights: vec4<u32>, first: vec4<f32>, second: vec4<f32>, sum: f32) -> f32 {
    let half_way = dot_in_order(vec4(unpack2x16float(weights.x), unpack2x16float(weights.y)), first, sum);
    return dot_in_order(vec4(unpack2x16float(weights.z), unpack2x16float(weights.w)), second, half_way);
}
