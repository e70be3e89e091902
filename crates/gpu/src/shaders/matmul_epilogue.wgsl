// The epilogue of a matmul: bias, LoRA, activation and residual. The weight rows are either those of several stacked outputs,
// or gate and up rows interleaved.

fn scale_and_bias(expert: u32, row: u32, sum: f32, factor: f32) -> f32 {
    #if bias
    return fma(sum, factor, bias[({{ first_expert }} + expert) * {{ rows }} + {{ first_row }} + row]);
    #else
    return sum * factor;
    #endif
}

#if lora_b
#include "lora"

// Adds the updates of a token's adapters to the result of a weight row, which counts from the first shard's start.
fn add_loras(token: u32, row: u32, result: f32) -> f32 {
    #if activation
    let matrix = row % 2;
    #else
    let matrix = 0u{% for n in range(1, widths | length) %} + u32(row >= {{ widths[:n] | sum }}){% endfor %};
    #endif
    let first = (token * {{ shrunk_width }} + matrix * {{ 8 * lora_units }}) / 4;
    var adapters = array({% for adapter in unit_adapters %}{{ adapter }}u, {% endfor %});
    var sum = result;
    for (var unit = 0u; unit < {{ lora_units }}; unit++) {
        if uses_adapter(token, adapters[unit]) {
            sum = dot_halves(lora_b[row * {{ lora_units }} + unit], shrunk[first + 2 * unit], shrunk[first + 2 * unit + 1], sum);
        }
    }
    return sum;
}
#endif

// The result of a weight row, before any activation.
fn result_of(expert: u32, token: u32, row: u32, sum: f32, factor: f32) -> f32 {
    let result = scale_and_bias(expert, row, sum, factor);
    return {% if lora_b %}add_loras(token, {{ first_row }} + row, result){% else %}result{% endif %};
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
        let gate = result_of(expert, token, row, sums.x, factor);
        let up = result_of(expert, token, row + 1, sums.y, factor);
        write_output(token, ({{ first_row }} + row) / 2, gated(gate, up));
    }
    #else
    if row < {{ rows }} { write_output(token, {{ first_row }} + row, result_of(expert, token, row, sums.x, factor)); }
    if row + 1 < {{ rows }} { write_output(token, {{ first_row + 1 }} + row, result_of(expert, token, row + 1, sums.y, factor)); }
    #endif
}
