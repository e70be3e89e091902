// The MoE router: picks a row's top-k experts from the highest score down, and computes their weights. With
// `biases`, the routing is by the sigmoid of each logit and not by their softmax.

var<workgroup> top_experts: array<u32, {{ top_k }}>;

// Maps scores to integers in the same order, so that even with NaNs each rank goes to exactly one expert.
fn sort_key(start: u32, expert: u32) -> i32 {
    #if biases
    let bits = bitcast<i32>(sigmoid(scores[start + expert]) + biases[expert]);
    #else
    let bits = bitcast<i32>(scores[start + expert]);
    #endif
    return bits ^ ((bits >> 31) & 0x7fffffff);
}

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let start = invocation.group.x * {{ experts }};
    for (var expert = invocation.index; expert < {{ experts }}; expert += {{ threads }}) {
        let own_key = sort_key(start, expert);
        var rank = 0u;
        for (var other = 0u; other < {{ experts }}; other++) {
            let other_key = sort_key(start, other);
            rank += u32(other_key > own_key || (other_key == own_key && other < expert));
        }
        if rank < {{ top_k }} { top_experts[rank] = expert; }
    }
    workgroupBarrier();
    for (var rank = invocation.index; rank < {{ top_k }}; rank += {{ threads }}) {
        #if biases
        var denominator = {{ epsilon if norm_topk_prob else "1.0" }};
        #if norm_topk_prob
        for (var i = 0u; i < {{ top_k }}; i++) { denominator += sigmoid(scores[start + top_experts[i]]); }
        #endif
        let weight = sigmoid(scores[start + top_experts[rank]]) / denominator * scales[top_experts[rank]];
        #else
        let max_score = scores[start + top_experts[0]];
        var denominator = 0.0;
        for (var i = 0u; i < {{ top_k if norm_topk_prob else experts }}; i++) {
            denominator += exp(scores[start + {{ "top_experts[i]" if norm_topk_prob else "i" }}] - max_score);
        }
        let weight = exp(scores[start + top_experts[rank]] - max_score) / denominator * scales[top_experts[rank]];
        #endif
        choices[invocation.group.x * {{ top_k }} + rank] = vec2(top_experts[rank], bitcast<u32>(weight));
    }
}
