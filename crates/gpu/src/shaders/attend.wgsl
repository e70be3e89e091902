// Paged flash attention. A workgroup takes some of a span's queries that share a KV head (GQA), and goes through the
// pages with an online softmax. In a decode step the pages are dealt out to `splits` workgroups (flash decoding), and
// `merge.wgsl` combines their results. A "cell" is one position of a page, and `sight` is the attention mask.
#include "heads"
#include "cells"
// To compute scores, threads stride over cells and queries. To sum values, they stride over units, queries and cells.
#set score_lanes = threads // cell_lanes
#set own_cells = 64 // cell_lanes
#set scored = (queries + score_lanes - 1) // score_lanes
#set own_units = (units + unit_lanes - 1) // unit_lanes
#set query_lanes = [threads // unit_lanes, queries] | min
#set mixed = queries // query_lanes
#set stripes = threads // unit_lanes // query_lanes

const LOWEST = -3e38f;

// Holds the queries at first, and each stripe's sums at the end.
var<workgroup> staged: array<vec4<f32>, {{ [queries * 2 * units, 2 * threads] | max }}>;
var<workgroup> scores: array<f32, {{ queries * 65 }}>;
var<workgroup> tops: array<f32, {{ queries * 4 }}>;
var<workgroup> factors: array<f32, {{ queries }}>;

fn eight(id: u32, at: u32, scales: u32, which: u32) -> mat2x4<f32> {
    let words = pooled(id, at);
    #if is_narrow
    return mat2x4(unpack4x8snorm(words.x), unpack4x8snorm(words.y)) * bitcast<f32>(pooled(id, scales)[which]);
    #else
    return mat2x4(vec4(unpack2x16float(words.x), unpack2x16float(words.y)), vec4(unpack2x16float(words.z), unpack2x16float(words.w)));
    #endif
}

// The range of positions that a query attends to.
fn seen(span: Span, query: u32) -> vec2<u32> {
    let position = span.start + min(query / {{ group }}, span.rows - 1);
    #if given_len
    let end = {{ given_len }}u;
    #elif sight == "Whole"
    let end = span.start + span.rows;
    #else
    let end = position{{ "" if sight == "Earlier" else " + 1" }};
    #endif
    let first = {% if window %}end - min(end, {{ window + 1 if sight == "Earlier" else window }}){% else %}0u{% endif %};
    return vec2(max(first, {{ 1 if sight == "SkipsFirst" else 0 }}), end);
}

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let thread = invocation.index;
    let span = batch.spans[invocation.group.z];
    let head = invocation.group.y % {{ heads }};
    let split = invocation.group.y / {{ heads }};
    let first = invocation.group.x * {{ queries }};
    let count = span.rows * {{ group }};
    if first >= count { return; }
    for (var item = thread; item < {{ queries * 2 * units }}; item += {{ threads }}) {
        let query = min(first + item / {{ 2 * units }}, count - 1);
        let own_head = head * {{ group }} + query % {{ group }};
        staged[item] = {{ scale }} * four_elements(span.first + query / {{ group }}, own_head, item % {{ 2 * units }} * 4);
    }

    let cell = thread % {{ cell_lanes }};
    let scores_any = thread / {{ cell_lanes }} < {{ queries }};
    #for q in range(scored)
    let query{{ q }} = (thread / {{ cell_lanes }} + {{ q * score_lanes }}) % {{ queries }};
    let seen{{ q }} = seen(span, first + query{{ q }});
    var top{{ q }} = LOWEST;
    var total{{ q }} = 0.0;
    #endfor
    let unit = thread % {{ unit_lanes }};
    let mixer = thread / {{ unit_lanes }} % {{ query_lanes }};
    let stripe = thread / {{ unit_lanes * query_lanes }};
    #for q in range(mixed)
    #for u in range(own_units)
    var sum{{ q }}_{{ u }} = mat2x4<f32>();
    #endfor
    #endfor

    let all = vec2(seen(span, first).x, seen(span, first + {{ queries - 1 }}).y);
    let is_split = {{ "batch.split_pages > 0" if partials else "false" }};
    let stride = select(1u, {{ splits }}u, is_split);
    for (var page = all.x / 64 + (split + stride - all.x / 64 % stride) % stride; page * 64 < all.y; page += stride) {
        let id = {% if store == "slots" %}span.slot{% else %}batch.pages[span.{{ store }} + page]{% endif %};
        let start = head_start(page, head);
        workgroupBarrier();
        #for q in range(scored)
        var score{{ q }} = vec4(0.0);
        #endfor
        if scores_any {
            for (var u = 0u; u < {{ units }}; u++) {
                #for c in range(own_cells)
                let key{{ c }} = eight(id, start + key_at(cell + {{ c * cell_lanes }}, u), start + scales_at(cell + {{ c * cell_lanes }}, u), 0);
                #endfor
                #for q in range(scored)
                let q{{ q }} = mat2x4(staged[query{{ q }} * {{ 2 * units }} + 2 * u], staged[query{{ q }} * {{ 2 * units }} + 2 * u + 1]);
                #for c in range(own_cells)
                score{{ q }}[{{ c }}] += dot(key{{ c }}[0], q{{ q }}[0]) + dot(key{{ c }}[1], q{{ q }}[1]);
                #endfor
                #endfor
            }
        }
        // Masked cells may hold stale data, which must never reach a result.
        let positions = page * 64 + cell + vec4(0u, 1, 2, 3) * {{ cell_lanes }};
        #for q in range(scored)
        let sees{{ q }} = (positions >= seen{{ q }}.xxxx) & (positions < seen{{ q }}.yyyy);
        score{{ q }} = select(vec4(LOWEST), score{{ q }}, sees{{ q }});
        #for c in range(own_cells)
        if scores_any { scores[query{{ q }} * 65 + cell + {{ c * cell_lanes }}] = score{{ q }}[{{ c }}]; }
        #endfor
        #endfor
        workgroupBarrier();
        if thread < {{ 4 * queries }} {
            var top = LOWEST;
            for (var c = thread % 4; c < 64; c += 4) { top = max(top, scores[thread / 4 * 65 + c]); }
            tops[thread] = top;
        }
        workgroupBarrier();
        #for q in range(scored)
        if scores_any {
            let at = query{{ q }} * 4;
            let top = max(top{{ q }}, max(max(tops[at], tops[at + 1]), max(tops[at + 2], tops[at + 3])));
            let factor = select(exp(max(top{{ q }} - top, -100.0)), 1.0, top == top{{ q }});
            let shares = select(vec4(0.0), exp(score{{ q }} - top), sees{{ q }});
            top{{ q }} = top;
            total{{ q }} *= factor;
            #for c in range(own_cells)
            total{{ q }} += shares[{{ c }}];
            scores[query{{ q }} * 65 + cell + {{ c * cell_lanes }}] = shares[{{ c }}];
            #endfor
            if cell == 0 { factors[query{{ q }}] = factor; }
        }
        #endfor
        workgroupBarrier();
        #for q in range(mixed)
        #for u in range(own_units)
        sum{{ q }}_{{ u }} *= factors[mixer + {{ q * query_lanes }}];
        #endfor
        #endfor
        for (var c = stripe; c < min(all.y - page * 64, 64); c += {{ stripes }}) {
            if page * 64 + c < all.x { continue; }
            #for u in range(own_units)
            let unit{{ u }} = min(unit + {{ u * unit_lanes }}, {{ units - 1 }});
            let value{{ u }} = eight(id, start + value_at(c, unit{{ u }}), start + scales_at(c, unit{{ u }}), 1);
            #for q in range(mixed)
            sum{{ q }}_{{ u }} += value{{ u }} * scores[(mixer + {{ q * query_lanes }}) * 65 + c];
            #endfor
            #endfor
        }
    }

    workgroupBarrier();
    #for q in range(scored)
    if scores_any { scores[query{{ q }} * 65 + cell] = total{{ q }}; }
    if scores_any && cell == 0 { factors[query{{ q }}] = top{{ q }}; }
    #endfor
    #if stripes > 1
    staged[thread] = sum0_0[0];
    staged[{{ threads }} + thread] = sum0_0[1];
    #endif
    workgroupBarrier();
    #if stripes > 1
    if stripe > 0 { return; }
    for (var other = thread + {{ threads // stripes }}; other < {{ threads }}; other += {{ threads // stripes }}) {
        sum0_0 += mat2x4(staged[other], staged[{{ threads }} + other]);
    }
    #endif
    var sums = array({% for q in range(mixed) %}{% for u in range(own_units) %}sum{{ q }}_{{ u }}, {% endfor %}{% endfor %});
    for (var n = 0u; n < {{ mixed * own_units }}; n++) {
        let own = mixer + n / {{ own_units }} * {{ query_lanes }};
        let column = 8 * (unit + n % {{ own_units }} * {{ unit_lanes }});
        if first + own >= count { break; }
        var total = 0.0;
        for (var c = 0u; c < {{ cell_lanes }}; c++) { total += scores[own * 65 + c]; }
        let result = (span.first + (first + own) / {{ group }}) * {{ heads * group }} + head * {{ group }} + (first + own) % {{ group }};
        #if partials
        if is_split {
            let at = (result * {{ splits }} + split) * {{ head_size + 2 }};
            for (var i = column; i < min(column + 8, {{ head_size }}); i++) { partials[at + 2 + i] = sums[n][i / 4 % 2][i % 4]; }
            if column == 0 { partials[at] = factors[own]; partials[at + 1] = total; }
            continue;
        }
        #endif
        for (var i = column; i < min(column + 8, {{ head_size }}); i++) { y[result * {{ head_size }} + i] = sums[n][i / 4 % 2][i % 4] / total; }
    }
}
