// Joins the splits of attention. The kernel that goes through all splits itself and the one that merges the results of
// many workgroups both use these functions, so that they give the same bits.

const LOWEST = -3e38f;

// The factor that takes the sums of a softmax from one maximum to a new one.
fn rescaling(old_max: f32, new_max: f32) -> f32 {
    return select(exp(max(old_max - new_max, -100.0)), 1.0, old_max == new_max);
}

// The largest score of some positions, and the sum of their exponentials relative to it.
struct Softmax {
    max_score: f32,
    denominator: f32,
}

// Adds a split to `total`. Returns the factors for the sums of values: that of the total so far, and that of the split.
fn add_split(total: ptr<function, Softmax>, split: Softmax) -> vec2<f32> {
    let new_max = max((*total).max_score, split.max_score);
    let factors = vec2(rescaling((*total).max_score, new_max), rescaling(split.max_score, new_max));
    *total = Softmax(new_max, fma(split.denominator, factors.y, (*total).denominator * factors.x));
    return factors;
}

fn add_split_sums(total: vec4<f32>, split: vec4<f32>, factors: vec2<f32>) -> vec4<f32> {
    return fma(split, factors.yyyy, total * factors.x);
}

// What a query head's sums of values are multiplied by in the end.
fn normalizer(total: Softmax, query_head: u32) -> f32 {
    #if sinks
    return 1.0 / (total.denominator + exp(min(sinks[query_head] - total.max_score, 80.0)));
    #else
    return 1.0 / total.denominator;
    #endif
}
