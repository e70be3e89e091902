// Paged flash attention. A workgroup takes some of a span's queries that share a KV head (GQA), and goes through the
// pages with an online softmax. As in llama.cpp, a "cell" is one position of the KV cache.
//
// The pages are dealt out to `splits` splits by their position. In a decode step each split has its own workgroup (flash
// decoding), and `attention_merge.wgsl` joins their results. In any other step, a batch-invariant kernel takes the same
// splits one after another, and so gets the same bits.
#include "attention_splits"
#include "heads"
#include "kv_layout"
// To compute scores, threads stride over cells and queries. To sum values, they stride over units and queries.
#set score_lanes = threads // cell_lanes
#set cells_per_thread = 64 // cell_lanes
#set scored_queries = (queries + score_lanes - 1) // score_lanes
#set units_per_thread = (units + unit_lanes - 1) // unit_lanes
#set query_lanes = [threads // unit_lanes, queries] | min
#set summed_queries = queries // query_lanes

// The scaled queries.
var<workgroup> staged: array<vec4<f32>, {{ queries * 2 * units }}>;
// Each query's scores for one page, and then their exponentials. Rows are padded to avoid bank conflicts.
var<workgroup> scores: array<f32, {{ queries * 65 }}>;
// For each query, the maxima of four quarters of its scores.
var<workgroup> partial_maxima: array<f32, {{ queries * 4 }}>;
// For each query, its largest score in this split, and the factor that rescales its sums to that.
var<workgroup> maxima: array<f32, {{ queries }}>;
var<workgroup> factors: array<f32, {{ queries }}>;
// For each query, four quarters of its denominator in this split.
var<workgroup> denominators: array<f32, {{ queries * 4 }}>;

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
    #if mask == "CausalOutsideImages"
    if span.is_image == 1 { return vec2(first, span.start + span.rows); }
    #endif
    return vec2(max(first, {{ 1 if mask == "SkipsFirst" else 0 }}), end);
}

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let thread = invocation.index;
    let workgroup = group_of(invocation);
    let span = batch.spans[workgroup.z];
    let head = workgroup.y % {{ heads }};
    let first_split = workgroup.y / {{ heads }};
    let first = workgroup.x * {{ queries }};
    let count = span.rows * {{ group }};
    if first >= count { return; }

    for (var item = thread; item < {{ queries * 2 * units }}; item += {{ threads }}) {
        let query = min(first + item / {{ 2 * units }}, count - 1);
        let query_head = head * {{ group }} + query % {{ group }};
        staged[item] = {{ scale }} * four_elements(span.first + query / {{ group }}, query_head, item % {{ 2 * units }} * 4);
    }

    let cell = thread % {{ cell_lanes }};
    let has_query = thread / {{ cell_lanes }} < {{ queries }};
    #for q in range(scored_queries)
    let query{{ q }} = (thread / {{ cell_lanes }} + {{ q * score_lanes }}) % {{ queries }};
    let bounds{{ q }} = mask_bounds(span, first + query{{ q }});
    #endfor
    let unit = thread % {{ unit_lanes }};
    let query_lane = thread / {{ unit_lanes }} % {{ query_lanes }};
    let sums_values = thread < {{ unit_lanes * query_lanes }};

    // The softmax and the weighted sum of values of each query, over the splits so far.
    #for q in range(summed_queries)
    var softmax{{ q }} = Softmax(LOWEST, 0.0);
    #for u in range(units_per_thread)
    var total{{ q }}_{{ u }} = mat2x4<f32>();
    #endfor
    #endfor

    // The positions that any query of this workgroup attends to.
    let visible = vec2(mask_bounds(span, first).x, mask_bounds(span, first + {{ queries - 1 }}).y);
    let first_page = visible.x / 64;
    let is_split = {{ "batch.split_pages > 0" if partials else "false" }};
    let stride = select({{ splits if is_batch_invariant else 1 }}u, {{ splits }}u, is_split);
    for (var split = first_split; split < select(stride, first_split + 1, is_split); split++) {
        let own_first_page = first_page + (split + stride - first_page % stride) % stride;
        if own_first_page * 64 >= visible.y { continue; }

        // The state of the online softmax within this split.
        #for q in range(scored_queries)
        var running_max{{ q }} = LOWEST;
        #endfor
        var denominator = 0.0;
        #for q in range(summed_queries)
        #for u in range(units_per_thread)
        var sum{{ q }}_{{ u }} = mat2x4<f32>();
        #endfor
        #endfor

        for (var page = own_first_page; page * 64 < visible.y; page += stride) {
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
                    score{{ q }}[{{ c }}] = dot_in_order(key{{ c }}[1], q{{ q }}[1], dot_in_order(key{{ c }}[0], q{{ q }}[0], score{{ q }}[{{ c }}]));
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

            // Update the running maxima, and turn the scores into their exponentials.
            #for q in range(scored_queries)
            if has_query {
                let at = query{{ q }} * 4;
                let page_max = max(max(partial_maxima[at], partial_maxima[at + 1]), max(partial_maxima[at + 2], partial_maxima[at + 3]));
                let new_max = max(running_max{{ q }}, page_max);
                let probabilities = select(vec4(0.0), exp(score{{ q }} - new_max), is_visible{{ q }});
                #for c in range(cells_per_thread)
                scores[query{{ q }} * 65 + cell + {{ c * cell_lanes }}] = probabilities[{{ c }}];
                #endfor
                if cell == 0 {
                    maxima[query{{ q }}] = new_max;
                    factors[query{{ q }}] = rescaling(running_max{{ q }}, new_max);
                }
                running_max{{ q }} = new_max;
            }
            #endfor
            workgroupBarrier();

            // Rescale the denominators, and add this page's exponentials.
            if thread < {{ 4 * queries }} {
                var page_sum = 0.0;
                for (var c = thread % 4; c < 64; c += 4) { page_sum += scores[thread / 4 * 65 + c]; }
                denominator = fma(denominator, factors[thread / 4], page_sum);
                denominators[thread] = denominator;
            }

            // Rescale the sums, and add this page's weighted values, P V.
            if sums_values {
                #for q in range(summed_queries)
                #for u in range(units_per_thread)
                sum{{ q }}_{{ u }} *= factors[query_lane + {{ q * query_lanes }}];
                #endfor
                #endfor
                for (var c = max(visible.x, page * 64) - page * 64; c < min(visible.y - page * 64, 64); c++) {
                    #for u in range(units_per_thread)
                    let unit{{ u }} = min(unit + {{ u * unit_lanes }}, {{ units - 1 }});
                    let value{{ u }} = load_unit(id, start + value_at(c, unit{{ u }}), start + scales_at(c, unit{{ u }}), 1);
                    #endfor
                    #for q in range(summed_queries)
                    let weight{{ q }} = vec4(scores[(query_lane + {{ q * query_lanes }}) * 65 + c]);
                    #for u in range(units_per_thread)
                    sum{{ q }}_{{ u }} = mat2x4({% for h in range(2) %}fma(value{{ u }}[{{ h }}], weight{{ q }}, sum{{ q }}_{{ u }}[{{ h }}]), {% endfor %});
                    #endfor
                    #endfor
                }
            }
        }

        workgroupBarrier();
        #for q in range(summed_queries)
        {
            let query = query_lane + {{ q * query_lanes }};
            let quarters = vec4({% for n in range(4) %}denominators[4 * query + {{ n }}], {% endfor %});
            let scales = add_split(&softmax{{ q }}, Softmax(maxima[query], (quarters.x + quarters.y) + (quarters.z + quarters.w)));
            #for u in range(units_per_thread)
            total{{ q }}_{{ u }} = mat2x4({% for h in range(2) %}add_split_sums(total{{ q }}_{{ u }}[{{ h }}], sum{{ q }}_{{ u }}[{{ h }}], scales), {% endfor %});
            #endfor
        }
        #endfor
    }
    if !sums_values { return; }

    // Write the normalized output or, for one split of several, its partial result.
    var softmaxes = array({% for q in range(summed_queries) %}softmax{{ q }}, {% endfor %});
    var totals = array({% for q in range(summed_queries) %}{% for u in range(units_per_thread) %}total{{ q }}_{{ u }}, {% endfor %}{% endfor %});
    for (var n = 0u; n < {{ summed_queries * units_per_thread }}; n++) {
        let query = first + query_lane + n / {{ units_per_thread }} * {{ query_lanes }};
        if query >= count { break; }
        let softmax = softmaxes[n / {{ units_per_thread }}];
        let column = 8 * (unit + n % {{ units_per_thread }} * {{ unit_lanes }});
        let query_head = head * {{ group }} + query % {{ group }};
        let result = (span.first + query / {{ group }}) * {{ heads * group }} + query_head;
        #if partials
        if is_split {
            let at = (result * {{ splits }} + first_split) * {{ head_size + 2 }};
            for (var i = column; i < min(column + 8, {{ head_size }}); i++) {
                partials[at + 2 + i] = totals[n][i / 4 % 2][i % 4];
            }
            if column == 0 {
                partials[at] = softmax.max_score;
                partials[at + 1] = softmax.denominator;
            }
            continue;
        }
        #endif
        for (var i = column; i < min(column + 8, {{ head_size }}); i++) {
            y[result * {{ head_size }} + i] = totals[n][i / 4 % 2][i % 4] * normalizer(softmax, query_head);
        }
    }
}
