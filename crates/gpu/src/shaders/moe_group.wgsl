// Groups MoE choices by expert. Each expert's list is a count and then its choices, whose order changes no result.

var<workgroup> count: atomic<u32>;

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let expert = invocation.group.x;
    if invocation.index == 0 { atomicStore(&count, 0u); }
    workgroupBarrier();
    let choice_count = batch.counts[{{ count_index }}] * {{ top_k }};
    for (var choice = invocation.index; choice < choice_count; choice += {{ threads }}) {
        if choices[choice].x == expert { lists[expert * {{ list_len }} + 1 + atomicAdd(&count, 1u)] = choice; }
    }
    workgroupBarrier();
    if invocation.index == 0 { lists[expert * {{ list_len }}] = atomicLoad(&count); }
}
