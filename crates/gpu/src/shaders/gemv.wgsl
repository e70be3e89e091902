// The GEMV for a few tokens, which is memory-bound. A workgroup stages the activations once, and each group of `lanes`
// threads then multiplies `rows_per_thread` weight rows by them. A token's sums do not depend on the number of tokens.
#include "dequantize"
#include "matmul_input"
#include "matmul_epilogue"
#set units = 3 if input_format == "Int8" else 9
#set totals = tokens + (1 if norm else 0)
#set crosses_subgroups = not subgroups or min_subgroup_size < lanes

// Laid out as [token][unit][block], so that neighbouring lanes read neighbouring words.
var<workgroup> staged: array<vec4<u32>, {{ [tokens * units * chunk, totals * threads if crosses_subgroups else 0] | max }}>;

fn stage(token: u32, stage_index: u32, inputs: Inputs) {
    #if input_format == "Int8"
    let units = quantize_int8(inputs);
    #else
    let units = array({% for n in range(8) %}bitcast<vec4<u32>>(inputs.values[{{ n }}]), {% endfor %}vec4(bitcast<u32>(inputs.squares)));
    #endif
    #for n in range(units)
    staged[(token * {{ units }} + {{ n }}) * {{ chunk }} + stage_index] = units[{{ n }}];
    #endfor
}

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let thread = thread_of(invocation);
    let lane = thread % {{ lanes }};
    let row = (invocation.group.y * {{ threads // lanes }} + thread / {{ lanes }}) * {{ rows_per_thread }};
    let token = invocation.group.x * {{ tokens }};
    let count = batch.counts[{{ count_index }}] * {{ tokens_per_row }};
    #if choices
    let expert = choices[token].x - {{ first_expert }};
    if expert >= {{ experts }} { return; }
    #else
    let expert = 0u;
    #endif
    #for r in range(rows_per_thread)
    let row{{ r }} = expert * {{ rows }} + min(row + {{ r }}, {{ rows - 1 }});
    var next{{ r }} = fetch(row{{ r }}, min(lane, {{ blocks - 1 }}));
    #endfor
    init_codebook(thread);
    // One total per token with the sums of its rows, then, with a fused norm, one with every token's sum of squares.
    #for t in range(totals)
    var total{{ t }} = vec4(0.0);
    #endfor

    for (var first = 0u; first < {{ blocks }}; first += {{ chunk }}) {
        for (var item = thread; item < {{ tokens * chunk }}; item += {{ threads }}) {
            let stage_index = item % {{ chunk }};
            if first + stage_index < {{ blocks }} {
                let input_row = min(token + item / {{ chunk }}, count - 1) / {{ tokens_per_input }};
                stage(item / {{ chunk }}, stage_index, load_activations(input_row, first + stage_index));
            }
        }
        workgroupBarrier();
        for (var b = first + lane; b < min(first + {{ chunk }}, {{ blocks }}); b += {{ lanes }}) {
            #for r in range(rows_per_thread)
            let raw{{ r }} = next{{ r }};
            #endfor
            // Prefetch the next block.
            if b + {{ lanes }} < {{ blocks }} {
                #for r in range(rows_per_thread)
                next{{ r }} = fetch(row{{ r }}, b + {{ lanes }});
                #endfor
            }
            #for t in range(tokens)
            let x{{ t }} = array({% for n in range(units) %}staged[{{ (t * units + n) * chunk }} + b - first], {% endfor %});
            #if norm
            total{{ tokens }}[{{ t }}] += bitcast<f32>(x{{ t }}[{{ units - 1 }}].w);
            #endif
            #endfor
            #for r in range(rows_per_thread)
            let w{{ r }} = {{ "decode" if input_format == "Int8" else "dequantize" }}(raw{{ r }}, b);
            #for t in range(tokens)
            #if input_format == "Int8"
            total{{ t }}[{{ r }}] = dot_int8(w{{ r }}, x{{ t }}, total{{ t }}[{{ r }}]);
            #else
            {
                var sums = vec4(total{{ t }}[{{ r }}], 0.0, 0.0, 0.0);
                #for n in range(8)
                sums = fma(w{{ r }}[{{ n }}], bitcast<vec4<f32>>(x{{ t }}[{{ n }}]), sums);
                #endfor
                total{{ t }}[{{ r }}] = (sums.x + sums.y) + (sums.z + sums.w);
            }
            #endif
            #endfor
            #endfor
        }
        #if chunk < blocks or crosses_subgroups
        workgroupBarrier();
        #endif
    }

    // Sum over the lanes: by shuffles within a subgroup, and through workgroup memory between subgroups.
    #if subgroups
    let reduced_lanes = {% if crosses_subgroups %}min(invocation.size, {{ lanes }}){% else %}{{ lanes }}u{% endif %};
    for (var distance = 1u; distance < reduced_lanes; distance *= 2) {
        #for t in range(totals)
        total{{ t }} += subgroupShuffleXor(total{{ t }}, distance);
        #endfor
    }
    #else
    let reduced_lanes = 1u;
    #endif
    #if crosses_subgroups
    #for t in range(totals)
    staged[{{ t * threads }} + thread] = bitcast<vec4<u32>>(total{{ t }});
    #endfor
    workgroupBarrier();
    #endif
    if lane > 0 { return; }
    #if crosses_subgroups
    for (var other = reduced_lanes; other < {{ lanes }}; other += reduced_lanes) {
        #for t in range(totals)
        total{{ t }} += bitcast<vec4<f32>>(staged[{{ t * threads }} + thread + other]);
        #endfor
    }
    #endif
    #for t in range(tokens)
    if token + {{ t }} < count {
        let sums = total{{ t }}{% if norm %} * norm_factor(total{{ tokens }}[{{ t }}]){% endif %};
        epilogue(expert, token + {{ t }}, row, sums.xy);
        #if rows_per_thread == 4
        epilogue(expert, token + {{ t }}, row + 2, sums.zw);
        #endif
    }
    #endfor
}
