// The GEMV for a few tokens, which is memory-bound. A workgroup stages the activations once, and each group of `lanes`
// threads then streams `depth` weight rows past them. A token's sums do not depend on the number of tokens.
#include "blocks"
#include "inputs"
#include "outputs"
#set units = 3 if form == "Bytes" else 9
#set totals = tokens + (1 if norm else 0)
#set crosses_subgroups = not subgroups or least_subgroup < lanes

// Laid out as [token][unit][block], so that neighbouring lanes read neighbouring words.
var<workgroup> staged: array<vec4<u32>, {{ [tokens * units * chunk, totals * threads if crosses_subgroups else 0] | max }}>;

fn stage(token: u32, place: u32, inputs: Inputs) {
    #if form == "Bytes"
    let units = rounded(inputs);
    #else
    let units = array({% for n in range(8) %}bitcast<vec4<u32>>(inputs.values[{{ n }}]), {% endfor %}vec4(bitcast<u32>(inputs.squares)));
    #endif
    #for n in range(units)
    staged[(token * {{ units }} + {{ n }}) * {{ chunk }} + place] = units[{{ n }}];
    #endfor
}

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let thread = thread_of(invocation);
    let lane = thread % {{ lanes }};
    let row = (invocation.group.y * {{ threads // lanes }} + thread / {{ lanes }}) * {{ depth }};
    let token = invocation.group.x * {{ tokens }};
    let count = batch.counts[{{ counted }}] * {{ per_row }};
    #if choices
    let expert = choices[token].x - {{ first_expert }};
    if expert >= {{ experts }} { return; }
    #else
    let expert = 0u;
    #endif
    #for r in range(depth)
    let row{{ r }} = expert * {{ rows }} + min(row + {{ r }}, {{ rows - 1 }});
    var next{{ r }} = fetch(row{{ r }}, min(lane, {{ blocks - 1 }}));
    #endfor
    begin(thread);
    // One total per token with the sums of its rows, then, with a fused norm, one with every token's sum of squares.
    #for t in range(totals)
    var total{{ t }} = vec4(0.0);
    #endfor

    for (var first = 0u; first < {{ blocks }}; first += {{ chunk }}) {
        for (var item = thread; item < {{ tokens * chunk }}; item += {{ threads }}) {
            let place = item % {{ chunk }};
            if first + place < {{ blocks }} {
                stage(item / {{ chunk }}, place, inputs_of(min(token + item / {{ chunk }}, count - 1) / {{ sharing }}, first + place));
            }
        }
        workgroupBarrier();
        for (var b = first + lane; b < min(first + {{ chunk }}, {{ blocks }}); b += {{ lanes }}) {
            #for r in range(depth)
            let raw{{ r }} = next{{ r }};
            #endfor
            if b + {{ lanes }} < {{ blocks }} {
                #for r in range(depth)
                next{{ r }} = fetch(row{{ r }}, b + {{ lanes }});
                #endfor
            }
            #for t in range(tokens)
            let x{{ t }} = array({% for n in range(units) %}staged[{{ (t * units + n) * chunk }} + b - first], {% endfor %});
            #if norm
            total{{ tokens }}[{{ t }}] += bitcast<f32>(x{{ t }}[{{ units - 1 }}].w);
            #endif
            #endfor
            #for r in range(depth)
            let w{{ r }} = {{ "decode" if form == "Bytes" else "widen" }}(raw{{ r }}, b);
            #for t in range(tokens)
            #if form == "Bytes"
            total{{ t }}[{{ r }}] = multiply(w{{ r }}, x{{ t }}, total{{ t }}[{{ r }}]);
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

    #if subgroups
    let together = {% if crosses_subgroups %}min(invocation.size, {{ lanes }}){% else %}{{ lanes }}u{% endif %};
    for (var distance = 1u; distance < together; distance *= 2) {
        #for t in range(totals)
        total{{ t }} += subgroupShuffleXor(total{{ t }}, distance);
        #endfor
    }
    #else
    let together = 1u;
    #endif
    #if crosses_subgroups
    #for t in range(totals)
    staged[{{ t * threads }} + thread] = bitcast<vec4<u32>>(total{{ t }});
    #endfor
    workgroupBarrier();
    #endif
    if lane > 0 { return; }
    #if crosses_subgroups
    for (var other = together; other < {{ lanes }}; other += together) {
        #for t in range(totals)
        total{{ t }} += bitcast<vec4<f32>>(staged[{{ t * threads }} + thread + other]);
        #endfor
    }
    #endif
    #for t in range(tokens)
    if token + {{ t }} < count {
        let sums = total{{ t }}{% if norm %} * factor_for(total{{ tokens }}[{{ t }}]){% endif %};
        finish(token + {{ t }}, row, sums.xy);
        #if depth == 4
        finish(token + {{ t }}, row + 2, sums.zw);
        #endif
    }
    #endfor
}
