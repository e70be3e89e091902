// Combines the splits of flash decoding. Each wrote its largest score, its softmax denominator and its sum of values.

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let column = invocation.group.x * {{ threads }} + invocation.index;
    if column >= {{ width }} { return; }
    let start = (invocation.group.y * {{ width // head_size }} + column / {{ head_size }}) * {{ splits * (head_size + 2) }};
    let end = start + min({{ (given_len + 63) // 64 if given_len else "batch.split_pages" }}, {{ splits }}u) * {{ head_size + 2 }};
    var top = -3e38f;
    for (var at = start; at < end; at += {{ head_size + 2 }}) { top = max(top, partials[at]); }
    var sums = vec2(0.0);
    for (var at = start; at < end; at += {{ head_size + 2 }}) {
        sums += exp(max(partials[at] - top, -100.0)) * vec2(partials[at + 1], partials[at + 2 + column % {{ head_size }}]);
    }
    y[invocation.group.y * {{ width }} + column] = sums.y / sums.x;
}
