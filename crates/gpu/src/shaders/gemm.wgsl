// The tiled GEMM for many tokens, which is compute-bound. A workgroup takes a tile of weight rows and tokens through
// one block of 32 columns after another. Each block is decoded once into workgroup memory while the next one is
// loading.
//
// If `lanes` is more than 1, the sums are made in the order of that many lanes of the GEMV, and have its bits.
#include "dequantize"
#include "matmul_epilogue"

alias Units = array<vec4<u32>, {{ units }}>;

// The number of tokens in the matmul or, for MoE, of those routed to the workgroup's expert.
fn token_count(expert: u32) -> u32 {
    #if lists
    return lists[({{ first_expert }} + expert) * {{ list_len }}];
    #else
    return batch.counts[{{ count_index }}] * {{ tokens_per_row }};
    #endif
}

fn token_at(expert: u32, index: u32) -> u32 {
    #if lists
    return lists[({{ first_expert }} + expert) * {{ list_len }} + 1 + index];
    #else
    return index;
    #endif
}

fn load_input(row: u32, b: u32) -> Units {
    return Units({% for n in range(units) %}prepared[(b * {{ units }} + {{ n }}) * {{ capacity }} + row], {% endfor %});
}

fn epilogue_at(expert: u32, index: u32, row: u32, sums: vec2<f32>) {
    if index < token_count(expert) {
        let token = token_at(expert, index);
        epilogue(expert, token, row, sums, factors[token / {{ tokens_per_input }}]);
    }
}

#if matrix_side
#include "gemm_coop_matrix"
#else
#include "gemm_scalar"
#endif

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let thread = thread_of(invocation);
    let group = group_of(invocation);
    let expert = group.z;
    let token = group.x * {{ tile_tokens }};
    let row = group.y * {{ tile_rows }};
    let count = token_count(expert);
    if token >= count { return; }
    init_codebook(thread);

    // The first threads each load a row of weights, and the last threads each load a token.
    let from_end = {{ threads - 1 }} - thread;
    let weight_row = expert * {{ rows }} + min(row + row_for(thread), {{ rows - 1 }});
    let input_row = token_at(expert, min(token + from_end, count - 1)) / {{ tokens_per_input }};
    var raw: Raw;
    var units: Units;
    var sums: Sums;
    #if lanes > 1
    var totals: Sums;
    #endif
    // The block that is loading, and the one that was loaded before it.
    var b = 0u;
    var loaded = 0u;
    for (var n = 0u; n <= {{ blocks }}; n++) {
        if thread < {{ tile_rows }} {
            if n > 0 { stage_weights(thread, raw, loaded); }
            if n < {{ blocks }} { raw = fetch(weight_row, b); }
        }
        if from_end < {{ tile_tokens }} {
            if n > 0 { stage_inputs(from_end, units); }
            if n < {{ blocks }} { units = load_input(input_row, b); }
        }
        workgroupBarrier();
        if n > 0 {
            accumulate(invocation, &sums);
            #if lanes > 1
            // That was the last block of a lane.
            if loaded + {{ lanes }} >= {{ blocks }} {
                #for t in range(8)
                totals[{{ t }}] += sums[{{ t }}];
                sums[{{ t }}] = vec4(0.0);
                #endfor
            }
            #endif
        }
        workgroupBarrier();
        loaded = b;
        b = select(b % {{ lanes }} + 1, b + {{ lanes }}, b + {{ lanes }} < {{ blocks }});
    }
    epilogue_tile(invocation, expert, token, row, &{{ "totals" if lanes > 1 else "sums" }});
}
