// The epilogue of a matmul: bias, activation and residual. The weight rows are either those of several stacked outputs,
// or gate and up rows interleaved.

fn biased(row: u32, sum: f32) -> f32 {
    return sum{% if bias %} + bias[{{ first_row }} + row]{% endif %};
}

fn put(token: u32, column: u32, value: f32) {
    #for width in widths
    #set start = widths[:loop.index0] | sum
    if column < {{ start + width }} {
        let at = token * {{ width }} + column - {{ start }};
        y{{ loop.index0 }}[at] = value{% if residual %} + residual[at]{% endif %};
        return;
    }
    #endfor
}

// Writes the results for an even weight row and the row after it.
fn finish(token: u32, row: u32, sums: vec2<f32>) {
    #if activation
    if row < {{ rows }} { put(token, ({{ first_row }} + row) / 2, activate(biased(row, sums.x)) * biased(row + 1, sums.y)); }
    #else
    if row < {{ rows }} { put(token, {{ first_row }} + row, biased(row, sums.x)); }
    if row + 1 < {{ rows }} { put(token, {{ first_row + 1 }} + row, biased(row + 1, sums.y)); }
    #endif
}
