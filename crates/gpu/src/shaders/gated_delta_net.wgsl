// The gated delta net's recurrence. Each thread holds one column of a head's state matrix, in registers if it is short
// enough, and scans it over the rows of a span. The inputs are the query, key, value, decay and beta.
// `each` runs a statement for every element `i` of the column, unrolled if the column is short.
#macro each(statement)
    #if len <= 32
    #for i in range(len)
    { const i = {{ i }}u; {{ statement }} }
    #endfor
    #else
    for (var i = 0u; i < {{ len }}; i++) { {{ statement }} }
    #endif
#endmacro

fn softplus(x: f32) -> f32 {
    // `log` loses precision near 1, so small arguments use its series.
    let small = exp(-abs(x));
    return max(x, 0.0) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.02);
}

fn horizontal_sum(parts: {{ pool_type }}) -> f32 {
    return {{ "parts" if pool_type == "f32" else "parts.x + parts.y + parts.z + parts.w" }};
}

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let column = invocation.group.x * {{ threads }} + invocation.index;
    let span = batch.spans[invocation.group.y];
    if column >= {{ width }} { return; }
    let head = column / {{ value_size }};
    var state: array<{{ pool_type }}, {{ len }}>;
    if span.start > 0 {
        {{ each("state[i] = pool_read(span.slot, i * " ~ width ~ " + column);") }}
    }
    for (var n = 0u; n <= span.rows; n++) {
        if n == span.committed {
            {{ each("pool_write(span.slot, i * " ~ width ~ " + column, state[i]);") }}
        }
        if n == span.rows { break; }
        let row = span.first + n;
        let keys = (row * {{ key_count }} + key_heads[head]) * {{ len }};
        let decay = exp(rates[head] * softplus(input3[row * {{ heads }} + head] + biases[head]));
        var sums = {{ pool_type }}();
        {{ each("state[i] *= decay; sums += state[i] * input1[keys + i];") }}
        let beta = sigmoid(input4[row * {{ heads }} + head]);
        let delta = beta * (input2[row * {{ width }} + column] - horizontal_sum(sums));
        sums = {{ pool_type }}();
        {{ each("state[i] += input1[keys + i] * delta; sums += state[i] * input0[keys + i];") }}
        y[row * {{ width }} + column] = horizontal_sum(sums);
    }
}
