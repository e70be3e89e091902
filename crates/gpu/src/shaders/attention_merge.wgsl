// Combines the splits of flash decoding. Each wrote its largest score, its softmax denominator and its sum of values.
#include "attention_splits"

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let column = invocation.group.x * {{ threads }} + invocation.index;
    if column >= {{ width }} { return; }
    let head = invocation.group.y * {{ width // head_size }} + column / {{ head_size }};
    let pages = {{ (encoder_rows + 63) // 64 if encoder_rows else "batch.split_pages" }};
    let start = head * {{ splits * (head_size + 2) }};
    let end = start + min(u32(pages), {{ splits }}u) * {{ head_size + 2 }};
    var total = Softmax(LOWEST, 0.0);
    var sum = vec4(0.0);
    for (var at = start; at < end; at += {{ head_size + 2 }}) {
        let factors = add_split(&total, Softmax(partials[at], partials[at + 1]));
        sum = add_split_sums(sum, vec4(partials[at + 2 + column % {{ head_size }}]), factors);
    }
    y[invocation.group.y * {{ width }} + column] = sum.x * normalizer(total, column / {{ head_size }});
}
