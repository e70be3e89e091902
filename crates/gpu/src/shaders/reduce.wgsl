// Reduces a pair over a whole workgroup: the sum of the first and the largest of the second.

var<workgroup> partial: array<vec2<f32>, {{ threads }}>;

fn combine(a: vec2<f32>, b: vec2<f32>) -> vec2<f32> {
    return vec2(a.x + b.x, max(a.y, b.y));
}

fn reduce(invocation: Invocation, value: vec2<f32>) -> vec2<f32> {
    #if subgroups
    let subgroup_total = vec2(subgroupAdd(value.x), subgroupMax(value.y));
    if invocation.lane == 0 { partial[invocation.subgroup] = subgroup_total; }
    let count = ({{ threads }} + invocation.size - 1) / invocation.size;
    #else
    partial[invocation.index] = value;
    workgroupBarrier();
    let count = 16u;
    if invocation.index < count {
        var part = value;
        for (var i = invocation.index + count; i < {{ threads }}; i += count) { part = combine(part, partial[i]); }
        partial[invocation.index] = part;
    }
    #endif
    workgroupBarrier();
    var result = partial[0];
    for (var i = 1u; i < count; i++) { result = combine(result, partial[i]); }
    return result;
}
