// The tiled GEMM for many tokens, which is compute-bound. A workgroup takes a tile of weight rows and tokens through
// one block of 32 columns after another. Each block is decoded once into workgroup memory while the next one is
// loading.
#include "blocks"
#include "outputs"

alias Units = array<vec4<u32>, {{ units }}>;

// The number of tokens in the matmul or, for MoE, of those routed to the workgroup's expert.
fn count_of(expert: u32) -> u32 {
    return {% if lists %}lists[({{ first_expert }} + expert) * {{ list_len }}]{% else %}batch.counts[{{ counted }}] * {{ per_row }}{% endif %};
}

fn token_at(expert: u32, index: u32) -> u32 {
    return {% if lists %}lists[({{ first_expert }} + expert) * {{ list_len }} + 1 + index]{% else %}index{% endif %};
}

fn units_of(row: u32, b: u32) -> Units {
    return Units({% for n in range(units) %}prepared[(b * {{ units }} + {{ n }}) * {{ capacity }} + row], {% endfor %});
}

fn finish_at(expert: u32, index: u32, row: u32, sums: vec2<f32>) {
    if index < count_of(expert) {
        let token = token_at(expert, index);
        finish(token, row, sums * factors[token / {{ sharing }}]);
    }
}

#if side
#include "tile_matrices"
#else
#include "tile_threads"
#endif

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let thread = thread_of(invocation);
    let expert = invocation.group.z;
    let token = invocation.group.x * {{ tile_tokens }};
    let row = invocation.group.y * {{ tile_rows }};
    let count = count_of(expert);
    if token >= count { return; }
    begin(thread);

    // The first threads each load a row of weights, and the last threads each load a token.
    let from_end = {{ threads - 1 }} - thread;
    let own_row = expert * {{ rows }} + min(row + row_for(thread), {{ rows - 1 }});
    let own_input = token_at(expert, min(token + from_end, count - 1)) / {{ sharing }};
    var raw: Raw;
    var units: Units;
    var sums: Sums;
    for (var b = 0u; b <= {{ blocks }}; b++) {
        if thread < {{ tile_rows }} {
            if b > 0 { stage_weights(thread, raw, b - 1); }
            if b < {{ blocks }} { raw = fetch(own_row, b); }
        }
        if from_end < {{ tile_tokens }} {
            if b > 0 { stage_inputs(from_end, units); }
            if b < {{ blocks }} { units = units_of(own_input, b); }
        }
        workgroupBarrier();
        if b > 0 { accumulate(invocation, &sums); }
        workgroupBarrier();
    }
    finish_all(invocation, expert, token, row, &sums);
}
