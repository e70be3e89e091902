// The elementwise ops, and others whose output values can each be computed independently. `kind` selects the op.
#if kind == "rope"
#include "heads"
#endif

fn value(row: u32, column: u32) -> f32 {
    let at = row * {{ width }} + column;
    #if kind == "input_embeds"
    if row >= batch.counts[2] { return 0.0; }
    return x[at];
    #elif kind == "merge_embeds"
    let input_embed = batch.rows[row].input_embed;
    let own = {{ "y" if is_in_place else "x" }}[at];
    if input_embed >= batch.counts[2] { return own; }
    return {{ "own + " if adds else "" }}other[input_embed * {{ embed_width }} + {{ first_column }} + column];
    #elif kind == "output_rows" or kind == "speculative_rows"
    return x[batch.{{ kind }}[row] * {{ width }} + column];
    #elif kind == "columns"
    return x[row * {{ input_width }} + start[0] + column];
    #elif kind == "concat"
    if column < {{ input_width }} { return x[row * {{ input_width }} + column]; }
    return other[row * {{ width - input_width }} + column - {{ input_width }}];
    #elif kind == "scale"
    return x[at] * constants[0];
    #elif kind == "soft_cap"
    return soft_cap(x[at], constants[0]);
    #elif kind == "positions"
    return x[at] + constants[batch.rows[row].position * {{ width }} + column];
    #elif kind == "gate"
    return gated(other[{{ "row" if is_shared else "at" }}], x[at]);
    #elif kind == "gelu"
    // The tail of the normal distribution by Abramowitz and Stegun's formula 7.1.26.
    let t = 1.0 / (1.0 + 0.231641888 * abs(x[at]));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-0.5 * x[at] * x[at]);
    return x[at] * select(tail, 1.0 - tail, x[at] > 0.0);
    #elif kind == "rope"
    return element(row, column / {{ head_size }}, column % {{ head_size }});
    #elif kind == "im2col"
    #set taps = kernel[0] * kernel[1]
    let patch_index = column / {{ channels * taps }};
    let tap = column % {{ taps }};
    // A coordinate in the leading padding wraps around, and so fails the same check as one past the end.
    let time = patch_index / {{ heights }} * {{ stride[0] }} + tap % {{ kernel[0] }} - {{ padding[0] }};
    let height = patch_index % {{ heights }} * {{ stride[1] }} + tap / {{ kernel[0] }} - {{ padding[1] }};
    if time >= {{ size[0] }} || height >= {{ size[1] }} { return 0.0; }
    let channel = column / {{ taps }} % {{ channels }};
    return x[((row * {{ size[0] }} + time) * {{ size[1] }} + height) * {{ channels }} + channel];
    #elif kind == "moe_sum"
    // The sum of the top-k experts' outputs, each times its routing weight.
    var sum = 0.0;
    for (var choice = row * {{ top_k }}; choice < (row + 1) * {{ top_k }}; choice++) {
        sum += bitcast<f32>(choices[choice].y) * x[choice * {{ width }} + column];
    }
    return sum{% if residual %} + residual[at]{% endif %};
    #endif
}

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let row = invocation.group.y;
    let first_column = invocation.group.x * {{ threads }} + invocation.index;
    for (var column = first_column; column < {{ width }}; column += {{ groups_per_row * threads }}) {
        y[row * {{ width }} + column] = value(row, column);
    }
}
