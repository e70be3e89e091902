// The epilogue of a matmul: bias, activation and residual. The weight rows are either those of several stacked outputs,
// or gate and up rows interleaved.

fn add_bias(expert: u32, row: u32, sum: f32) -> f32 {
    return sum{% if bias %} + bias[({{ first_expert }} + expert) * {{ rows }} + {{ first_row }} + row]{% endif %};
}

fn write_output(token: u32, column: u32, value: f32) {
    #for width in widths
    #set start = widths[:loop.index0] | sum
    if column < {{ start + width }} {
        let at = token * {{ width }} + column - {{ start }};
        y{{ loop.index0 }}[at] = value{% if residual %} + residual[at]{% endif %};
        return;
    }
    #endfor
}

// Writes the results for an even weight row and the row after it. Outside an MoE layer, `expert` is 0.
fn epilogue(expert: u32, token: u32, row: u32, sums: vec2<f32>) {
    #if activation
    if row < {{ rows }} {
        let gate = add_bias(expert, row, sums.x);
        let up = add_bias(expert, row + 1, sums.y);
        write_output(token, ({{ first_row }} + row) / 2, gated(gate, up));
    }
    #else
    if row < {{ rows }} { write_output(token, {{ first_row }} + row, add_bias(expert, row, sums.x)); }
    if row + 1 < {{ rows }} { write_output(token, {{ first_row + 1 }} + row, add_bias(expert, row + 1, sums.y)); }
    #endif
}
