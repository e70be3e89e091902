// The elementwise ops, and others whose output values can each be computed independently. `kind` selects the op.
#if kind == "rope"
#include "heads"
#endif

fn value(row: u32, column: u32) -> f32 {
    let at = row * {{ width }} + column;
    #if kind == "given"
    if row >= batch.counts[2] { return 0.0; }
    return x[at];
    #elif kind == "wanted" or kind == "tentative"
    return x[batch.{{ kind }}[row] * {{ width }} + column];
    #elif kind == "columns"
    return x[row * {{ input_width }} + start[0] + column];
    #elif kind == "join"
    if column < {{ input_width }} { return x[row * {{ input_width }} + column]; }
    return other[row * {{ width - input_width }} + column - {{ input_width }}];
    #elif kind == "scale"
    return x[at] * numbers[0];
    #elif kind == "cap"
    // Some drivers' tanh overflows, and `clamp` would lose a NaN.
    let ratio = x[at] / numbers[0];
    return numbers[0] * select(tanh(ratio), sign(ratio), abs(ratio) > 15.0);
    #elif kind == "positions"
    return x[at] + numbers[batch.rows[row].position * {{ width }} + column];
    #elif kind == "gate"
    return activate(other[{{ "row" if is_shared else "at" }}]) * x[at];
    #elif kind == "gelu"
    // The tail of the normal distribution by Abramowitz and Stegun's formula 7.1.26.
    let t = 1.0 / (1.0 + 0.231641888 * abs(x[at]));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-0.5 * x[at] * x[at]);
    return x[at] * select(tail, 1.0 - tail, x[at] > 0.0);
    #elif kind == "rope"
    return element(row, column / {{ head_size }}, column % {{ head_size }});
    #elif kind == "patches"
    #set taps = kernel[0] * kernel[1]
    let number = column / {{ channels * taps }};
    let tap = column % {{ taps }};
    // This is im2col. A coordinate in the leading padding wraps around, and so fails the same check as one past the
    // end.
    let time = number / {{ heights }} * {{ stride[0] }} + tap % {{ kernel[0] }} - {{ padding[0] }};
    let height = number % {{ heights }} * {{ stride[1] }} + tap / {{ kernel[0] }} - {{ padding[1] }};
    if time >= {{ size[0] }} || height >= {{ size[1] }} { return 0.0; }
    return x[((row * {{ size[0] }} + time) * {{ size[1] }} + height) * {{ channels }} + column / {{ taps }} % {{ channels }}];
    #elif kind == "mix"
    var sum = 0.0;
    for (var choice = row * {{ chosen }}; choice < (row + 1) * {{ chosen }}; choice++) {
        sum += bitcast<f32>(choices[choice].y) * x[choice * {{ width }} + column];
    }
    return sum{% if residual %} + residual[at]{% endif %};
    #endif
}

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let row = invocation.group.y;
    for (var column = invocation.group.x * {{ threads }} + invocation.index; column < {{ width }}; column += {{ across * threads }}) {
        y[row * {{ width }} + column] = value(row, column);
    }
}
