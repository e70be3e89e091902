// The GEMV for a few tokens, which is memory-bound. A workgroup stages the activations once, and each group of `lanes`
// threads then multiplies `rows_per_thread` weight rows by them.
//
// Each lane sums every `lanes`-th block of a row, and the lanes' sums are then added in ascending order. The
// batch-invariant GEMM follows that order too.
#include "dequantize"
#include "matmul_input"
#include "matmul_epilogue"
#set units = 3 if input_format == "Int8" else 9
#set totals = tokens + (1 if norm else 0)

// Laid out as [token][unit][block], so that neighbouring lanes read neighbouring words.
var<workgroup> staged: array<vec4<u32>, {{ [tokens * units * chunk, totals * threads] | max }}>;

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
    let group = group_of(invocation);
    let lane = thread % {{ lanes }};
    let row = (group.y * {{ threads // lanes }} + thread / {{ lanes }}) * {{ rows_per_thread }};
    let token = group.x * {{ tokens }};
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
            #for n in range(8)
            total{{ t }}[{{ r }}] = dot_in_order(w{{ r }}[{{ n }}], bitcast<vec4<f32>>(x{{ t }}[{{ n }}]), total{{ t }}[{{ r }}]);
            #endfor
            #endif
            #endfor
            #endfor
        }
        workgroupBarrier();
    }

    // Lane `t` adds up the lanes' sums for token `t`.
    #for t in range(totals)
    staged[{{ t * threads }} + thread] = bitcast<vec4<u32>>(total{{ t }});
    #endfor
    workgroupBarrier();
    for (var t = lane; t < {{ tokens }} && token + t < count; t += {{ lanes }}) {
        var sums = vec4(0.0);
        var squares = 0.0;
        for (var other = thread - lane; other < thread - lane + {{ lanes }}; other++) {
            sums += bitcast<vec4<f32>>(staged[t * {{ threads }} + other]);
            #if norm
            squares += bitcast<f32>(staged[{{ tokens * threads }} + other][t]);
            #endif
        }
        epilogue(expert, token + t, row, sums.xy, norm_factor(squares));
        #if rows_per_thread == 4
        epilogue(expert, token + t, row + 2, sums.zw, norm_factor(squares));
        #endif
    }
}
