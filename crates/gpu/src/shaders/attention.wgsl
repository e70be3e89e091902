// Paged flash attention. A workgroup takes some of a span's queries that share a KV head (GQA), and goes through the
// pages with an online softmax. In a decode step the pages are dealt out to `splits` workgroups (flash decoding), and
// `attention_merge.wgsl` combines their results. As in llama.cpp, a "cell" is one position of the KV cache.
#include "heads"
#include "kv_layout"
// To compute scores, threads stride over cells and queries. To sum values, they stride over units, queries and cells.
#set score_lanes = threads // cell_lanes
#set cells_per_thread = 64 // cell_lanes
#set scored_queries = (queries + score_lanes - 1) // score_lanes
#set units_per_thread = (units + unit_lanes - 1) // unit_lanes
#set query_lanes = [threads // unit_lanes, queries] | min
#set summed_queries = queries // query_lanes
#set stripes = threads // unit_lanes // query_lanes

const LOWEST = -3e38f;

// Holds the queries at first, and each stripe's sums at the end.
var<workgroup> staged: array<vec4<f32>, {{ [queries * 2 * units, 2 * threads] | max }}>;
// Each query's scores for one page, and then their exponentials. Rows are padded to avoid bank conflicts.
var<workgroup> scores: array<f32, {{ queries * 65 }}>;
// For each query, the maxima of four quarters of its scores.
var<workgroup> partial_maxima: array<f32, {{ queries * 4 }}>;
// For each query, the factor that rescales its sums to the new maximum. At the end, it holds that maximum.
var<workgroup> factors: array<f32, {{ queries }}>;

// Loads 8 elements of a key or a value. `scale_index` is 0 for a key's scale, and 1 for a value's.
fn load_unit(id: u32, at: u32, scales: u32, scale_index: u32) -> mat2x4<f32> {
    let words = pool_read(id, at);
    #if is_q8
    return mat2x4(unpack4x8snorm(words.x), unpack4x8snorm(words.y)) * bitcast<f32>(pool_read(id, scales)[scale_index]);
    #else
    return mat2x4(
        vec4(unpack2x16float(words.x), unpack2x16float(words.y)),
        vec4(unpack2x16float(words.z), unpack2x16float(words.w)),
    );
    #endif
}

// The range of positions that a query attends to.
fn mask_bounds(span: Span, query: u32) -> vec2<u32> {
    let position = span.start + min(query / {{ group }}, span.rows - 1);
    #if encoder_rows
    let end = {{ encoder_rows }}u;
    #elif mask == "Bidirectional"
    let end = span.start + span.rows;
    #else
    let end = position{{ "" if mask == "Earlier" else " + 1" }};
    #endif
    #if window
    let first = end - min(end, {{ window + 1 if mask == "Earlier" else window }});
    #else
    let first = 0u;
    #endif
    return vec2(max(first, {{ 1 if mask == "SkipsFirst" else 0 }}), end);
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

    // Stage the scaled queries.
    for (var item = thread; item < {{ queries * 2 * units }}; item += {{ threads }}) {
        let query = min(first + item / {{ 2 * units }}, count - 1);
        let query_head = head * {{ group }} + query % {{ group }};
        staged[item] = {{ scale }} * four_elements(span.first + query / {{ group }}, query_head, item % {{ 2 * units }} * 4);
    }

    // The state of the online softmax: each query's running maximum and denominator, and its weighted sum of values.
    let cell = thread % {{ cell_lanes }};
    let has_query = thread / {{ cell_lanes }} < {{ queries }};
    #for q in range(scored_queries)
    let query{{ q }} = (thread / {{ cell_lanes }} + {{ q * score_lanes }}) % {{ queries }};
    let bounds{{ q }} = mask_bounds(span, first + query{{ q }});
    var running_max{{ q }} = LOWEST;
    var denominator{{ q }} = 0.0;
    #endfor
    let unit = thread % {{ unit_lanes }};
    let query_lane = thread / {{ unit_lanes }} % {{ query_lanes }};
    let stripe = thread / {{ unit_lanes * query_lanes }};
    #for q in range(summed_queries)
    #for u in range(units_per_thread)
    var sum{{ q }}_{{ u }} = mat2x4<f32>();
    #endfor
    #endfor

    // The positions that any query of this workgroup attends to.
    let visible = vec2(mask_bounds(span, first).x, mask_bounds(span, first + {{ queries - 1 }}).y);
    let is_split = {{ "batch.split_pages > 0" if partials else "false" }};
    let stride = select(1u, {{ splits }}u, is_split);
    let first_page = visible.x / 64;
    for (var page = first_page + (split + stride - first_page % stride) % stride; page * 64 < visible.y; page += stride) {
        #if cache_kind == "slots"
        let id = span.slot;
        #else
        let id = batch.block_tables[span.{{ cache_kind }} + page];
        #endif
        let start = head_start(page, head);
        workgroupBarrier();

        // Compute the scores, Q K^T.
        #for q in range(scored_queries)
        var score{{ q }} = vec4(0.0);
        #endfor
        if has_query {
            for (var u = 0u; u < {{ units }}; u++) {
                #for c in range(cells_per_thread)
                let key{{ c }} = load_unit(id, start + key_at(cell + {{ c * cell_lanes }}, u), start + scales_at(cell + {{ c * cell_lanes }}, u), 0);
                #endfor
                #for q in range(scored_queries)
                let q{{ q }} = mat2x4(staged[query{{ q }} * {{ 2 * units }} + 2 * u], staged[query{{ q }} * {{ 2 * units }} + 2 * u + 1]);
                #for c in range(cells_per_thread)
                score{{ q }}[{{ c }}] += dot(key{{ c }}[0], q{{ q }}[0]) + dot(key{{ c }}[1], q{{ q }}[1]);
                #endfor
                #endfor
            }
        }

        // Apply the mask. Masked cells may hold stale data, which must never reach a result.
        let positions = page * 64 + cell + vec4(0u, 1, 2, 3) * {{ cell_lanes }};
        #for q in range(scored_queries)
        #if has_softcap
        #for c in range(cells_per_thread)
        score{{ q }}[{{ c }}] = soft_cap(score{{ q }}[{{ c }}], {{ softcap }});
        #endfor
        #endif
        let is_visible{{ q }} = (positions >= bounds{{ q }}.xxxx) & (positions < bounds{{ q }}.yyyy);
        score{{ q }} = select(vec4(LOWEST), score{{ q }}, is_visible{{ q }});
        #for c in range(cells_per_thread)
        if has_query { scores[query{{ q }} * 65 + cell + {{ c * cell_lanes }}] = score{{ q }}[{{ c }}]; }
        #endfor
        #endfor
        workgroupBarrier();

        // Find each query's largest score.
        if thread < {{ 4 * queries }} {
            var largest = LOWEST;
            for (var c = thread % 4; c < 64; c += 4) { largest = max(largest, scores[thread / 4 * 65 + c]); }
            partial_maxima[thread] = largest;
        }
        workgroupBarrier();

        // Update the online softmax.
        #for q in range(scored_queries)
        if has_query {
            let at = query{{ q }} * 4;
            let page_max = max(max(partial_maxima[at], partial_maxima[at + 1]), max(partial_maxima[at + 2], partial_maxima[at + 3]));
            let new_max = max(running_max{{ q }}, page_max);
            let factor = select(exp(max(running_max{{ q }} - new_max, -100.0)), 1.0, new_max == running_max{{ q }});
            let probabilities = select(vec4(0.0), exp(score{{ q }} - new_max), is_visible{{ q }});
            running_max{{ q }} = new_max;
            denominator{{ q }} *= factor;
            #for c in range(cells_per_thread)
            denominator{{ q }} += probabilities[{{ c }}];
            scores[query{{ q }} * 65 + cell + {{ c * cell_lanes }}] = probabilities[{{ c }}];
            #endfor
            if cell == 0 { factors[query{{ q }}] = factor; }
        }
        #endfor
        workgroupBarrier();

        // Rescale the sums, and add this page's weighted values, P V.
        #for q in range(summed_queries)
        #for u in range(units_per_thread)
        sum{{ q }}_{{ u }} *= factors[query_lane + {{ q * query_lanes }}];
        #endfor
        #endfor
        for (var c = stripe; c < min(visible.y - page * 64, 64); c += {{ stripes }}) {
            if page * 64 + c < visible.x { continue; }
            #for u in range(units_per_thread)
            let unit{{ u }} = min(unit + {{ u * unit_lanes }}, {{ units - 1 }});
            let value{{ u }} = load_unit(id, start + value_at(c, unit{{ u }}), start + scales_at(c, unit{{ u }}), 1);
            #for q in range(summed_queries)
            sum{{ q }}_{{ u }} += value{{ u }} * scores[(query_lane + {{ q * query_lanes }}) * 65 + c];
            #endfor
            #endfor
        }
    }

    // Combine the threads' denominators and the stripes' sums, through workgroup memory.
    workgroupBarrier();
    #for q in range(scored_queries)
    if has_query { scores[query{{ q }} * 65 + cell] = denominator{{ q }}; }
    if has_query && cell == 0 { factors[query{{ q }}] = running_max{{ q }}; }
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

    // Write the normalized output or, for a split, its partial result.
    var sums = array({% for q in range(summed_queries) %}{% for u in range(units_per_thread) %}sum{{ q }}_{{ u }}, {% endfor %}{% endfor %});
    for (var n = 0u; n < {{ summed_queries * units_per_thread }}; n++) {
        let local_query = query_lane + n / {{ units_per_thread }} * {{ query_lanes }};
        let column = 8 * (unit + n % {{ units_per_thread }} * {{ unit_lanes }});
        let query = first + local_query;
        if query >= count { break; }
        var denominator = 0.0;
        for (var c = 0u; c < {{ cell_lanes }}; c++) { denominator += scores[local_query * 65 + c]; }
        let row = span.first + query / {{ group }};
        let result = row * {{ heads * group }} + head * {{ group }} + query % {{ group }};
        #if partials
        if is_split {
            let at = (result * {{ splits }} + split) * {{ head_size + 2 }};
            for (var i = column; i < min(column + 8, {{ head_size }}); i++) {
                partials[at + 2 + i] = sums[n][i / 4 % 2][i % 4];
            }
            if column == 0 {
                partials[at] = factors[local_query];
                partials[at + 1] = denominator;
            }
            continue;
        }
        #endif
        #if sinks
        denominator += exp(min(sinks[result % {{ heads * group }}] - factors[local_query], 80.0));
        #endif
        for (var i = column; i < min(column + 8, {{ head_size }}); i++) {
            y[result * {{ head_size }} + i] = sums[n][i / 4 % 2][i % 4] / denominator;
        }
    }
}
