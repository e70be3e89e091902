// A causal convolution or, without `taps`, a token shift. Each thread scans one column over the rows of a span. The
// state after the committed (`firm`) rows is saved in the slot.

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let column = invocation.group.x * {{ threads }} + invocation.index;
    let span = batch.spans[invocation.group.y];
    if column >= {{ width }} { return; }
    #for i in range(earlier)
    var x{{ i }} = select(0.0, pooled(span.slot, {{ i * width }} + column), span.start > 0);
    #endfor
    for (var n = 0u; n <= span.rows; n++) {
        #for i in range(earlier)
        if n == span.firm { keep(span.slot, {{ i * width }} + column, x{{ i }}); }
        #endfor
        if n == span.rows { break; }
        let at = (span.first + n) * {{ width }} + column;
        let x{{ earlier }} = input0[at];
        #if taps
        let sum = 0.0{% for i in range(earlier + 1) %} + x{{ i }} * taps[{{ i * width }} + column]{% endfor %};
        y[at] = sum * sigmoid(sum);
        #else
        y[at] = x0;
        #endif
        #for i in range(earlier)
        x{{ i }} = x{{ i + 1 }};
        #endfor
    }
}
