// The MoE router: picks a row's top-k (`chosen`) experts from the highest score down, and computes their weights.

var<workgroup> picked: array<u32, {{ chosen }}>;

// Maps scores to integers in the same order, so that even with NaNs each rank goes to exactly one expert.
fn key(at: u32) -> i32 {
    let bits = bitcast<i32>(scores[at]);
    return bits ^ ((bits >> 31) & 0x7fffffff);
}

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let start = invocation.group.x * {{ experts }};
    for (var expert = invocation.index; expert < {{ experts }}; expert += {{ threads }}) {
        let own = key(start + expert);
        var rank = 0u;
        for (var other = 0u; other < {{ experts }}; other++) {
            let theirs = key(start + other);
            rank += u32(theirs > own || (theirs == own && other < expert));
        }
        if rank < {{ chosen }} { picked[rank] = expert; }
    }
    workgroupBarrier();
    for (var rank = invocation.index; rank < {{ chosen }}; rank += {{ threads }}) {
        let top = scores[start + picked[0]];
        var total = 0.0;
        for (var i = 0u; i < {{ chosen if renormalizes else experts }}; i++) {
            total += exp(scores[start + {{ "picked[i]" if renormalizes else "i" }}] - top);
        }
        let weight = exp(scores[start + picked[rank]] - top) / total * scales[picked[rank]];
        choices[invocation.group.x * {{ chosen }} + rank] = vec2(picked[rank], bitcast<u32>(weight));
    }
}
