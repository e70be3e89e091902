// A causal convolution or, without `taps`, a token shift. Each thread scans one column over the rows of a span. The
// state after the committed rows is saved in the slot.

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let column = invocation.group.x * {{ threads }} + invocation.index;
    let span = batch.spans[invocation.group.y];
    if column >= {{ width }} { return; }
    #for i in range(history_len)
    var x{{ i }} = select(0.0, pool_read(span.slot, {{ i * width }} + column), span.start > 0);
    #endfor
    for (var n = 0u; n <= span.rows; n++) {
        #for i in range(history_len)
        if n == span.committed { pool_write(span.slot, {{ i * width }} + column, x{{ i }}); }
        #endfor
        if n == span.rows { break; }
        let at = (span.first + n) * {{ width }} + column;
        let x{{ history_len }} = input0[at];
        #if taps
        let sum = {{ "bias[column]" if bias else "0.0" }}{% for i in range(history_len + 1) %} + x{{ i }} * taps[{{ i * width }} + column]{% endfor %};
        y[at] = sum{{ " * sigmoid(sum)" if has_silu else "" }};
        #else
        y[at] = x0;
        #endif
        #for i in range(history_len)
        x{{ i }} = x{{ i + 1 }};
        #endfor
    }
}
