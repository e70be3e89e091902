// Combines the splits of flash decoding. Each wrote its largest score, its softmax denominator and its sum of values.

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let column = invocation.group.x * {{ threads }} + invocation.index;
    if column >= {{ width }} { return; }
    let head = invocation.group.y * {{ width // head_size }} + column / {{ head_size }};
    let pages = {{ (encoder_rows + 63) // 64 if encoder_rows else "batch.split_pages" }};
    let start = head * {{ splits * (head_size + 2) }};
    let end = start + min(u32(pages), {{ splits }}u) * {{ head_size + 2 }};
    var max_score = -3e38f;
    for (var at = start; at < end; at += {{ head_size + 2 }}) { max_score = max(max_score, partials[at]); }
    // The denominator, and this column's sum.
    var sums = vec2(0.0);
    for (var at = start; at < end; at += {{ head_size + 2 }}) {
        let factor = exp(max(partials[at] - max_score, -100.0));
        sums += factor * vec2(partials[at + 1], partials[at + 2 + column % {{ head_size }}]);
    }
    #if sinks
    sums.x += exp(min(sinks[column / {{ head_size }}] - max_score, 80.0));
    #endif
    y[invocation.group.y * {{ width }} + column] = sums.y / sums.x;
}
