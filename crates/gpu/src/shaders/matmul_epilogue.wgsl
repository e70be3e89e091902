// The epilogue of a matmul: bias, activation and residual. The weight rows are either those of several stacked outputs,
// or gate and up rows interleaved.

fn scale_and_bias(expert: u32, row: u32, sum: f32, factor: f32) -> f32 {
    #if bias
    return fma(sum, factor, bias[({{ first_expert }} + expert) * {{ rows }} + {{ first_row }} + row]);
    #else
    return sum * factor;
    #endif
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

// Writes the results for an even weight row and the row after it, whose sums are first multiplied by `factor`.
// Outside an MoE layer, `expert` is 0.
fn epilogue(expert: u32, token: u32, row: u32, sums: vec2<f32>, factor: f32) {
    #if activation
    if row < {{ rows }} {
        let gate = scale_and_bias(expert, row, sums.x, factor);
        let up = scale_and_bias(expert, row + 1, sums.y, factor);
        write_output(token, ({{ first_row }} + row) / 2, gated(gate, up));
    }
    #else
    if row < {{ rows }} { write_output(token, {{ first_row }} + row, scale_and_bias(expert, row, sums.x, factor)); }
    if row + 1 < {{ rows }} { write_output(token, {{ first_row + 1 }} + row, scale_and_bias(expert, row + 1, sums.y, factor)); }
    #endif
}
