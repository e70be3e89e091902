// A GEMM tile on cooperative matrices (tensor cores). Each of four subgroups accumulates 4 by 2 matrices of rows by
// tokens. The workgroup is sized for four of the largest subgroups. If they are smaller, the extra ones only load data.
#set stride = 40
#set matrix = "coop_mat" ~ matrix_side ~ "x" ~ matrix_side

// The weight rows and then the tokens, padded to avoid bank conflicts.
var<workgroup> staged: array<f16, {{ (tile_rows + tile_tokens) * stride }}>;
var<workgroup> results: array<f32, {{ 4 * matrix_side * matrix_side }}>;

struct Sums {
    #for n in range(8)
    m{{ n }}: {{ matrix }}<f32, C>,
    #endfor
}

fn row_for(stage_index: u32) -> u32 {
    return stage_index;
}

fn stage_weights(stage_index: u32, raw: Raw, b: u32) {
    let values = dequantize(raw, b);
    #for i in range(32)
    staged[stage_index * {{ stride }} + {{ i }}] = f16(values[{{ i // 4 }}][{{ i % 4 }}]);
    #endfor
}

fn stage_inputs(stage_index: u32, units: Units) {
    #for i in range(32)
    staged[({{ tile_rows }} + stage_index) * {{ stride }} + {{ i }}] = f16(unpack2x16float(units[{{ i // 8 }}][{{ i // 2 % 4 }}])[{{ i % 2 }}]);
    #endfor
}

fn accumulate(invocation: Invocation, sums: ptr<function, Sums>) {
    if invocation.subgroup >= 4 { return; }
    let rows = invocation.subgroup % 2 * {{ 4 * matrix_side * stride }};
    let tokens = {{ tile_rows * stride }} + invocation.subgroup / 2 * {{ 2 * matrix_side * stride }};
    for (var k = 0u; k < 32; k += {{ matrix_side }}) {
        #for t in range(2)
        let x{{ t }} = coopLoadT<{{ matrix }}<f16, A>>(&staged[tokens + {{ t * matrix_side * stride }} + k], {{ stride }}u);
        #endfor
        #for r in range(4)
        let w{{ r }} = coopLoad<{{ matrix }}<f16, B>>(&staged[rows + {{ r * matrix_side * stride }} + k], {{ stride }}u);
        (*sums).m{{ r }} = coopMultiplyAdd(x0, w{{ r }}, (*sums).m{{ r }});
        (*sums).m{{ 4 + r }} = coopMultiplyAdd(x1, w{{ r }}, (*sums).m{{ 4 + r }});
        #endfor
    }
}

fn epilogue_tile(invocation: Invocation, expert: u32, token: u32, row: u32, sums: ptr<function, Sums>) {
    for (var n = 0u; n < 8; n++) {
        #for n in range(8)
        if invocation.subgroup < 4 && n == {{ n }} {
            let finished = (*sums).m{{ n }};
            coopStoreT(finished, &results[invocation.subgroup * {{ matrix_side * matrix_side }}], {{ matrix_side }}u);
        }
        #endfor
        workgroupBarrier();
        for (var at = 2 * invocation.index; at < {{ 4 * matrix_side * matrix_side }}; at += {{ 2 * threads }}) {
            let owner = at / {{ matrix_side * matrix_side }};
            let index = token + (owner / 2 * 2 + n / 4) * {{ matrix_side }} + at / {{ matrix_side }} % {{ matrix_side }};
            let weight_row = row + (owner % 2 * 4 + n % 4) * {{ matrix_side }} + at % {{ matrix_side }};
            epilogue_at(expert, index, weight_row, vec2(results[at], results[at + 1]));
        }
        workgroupBarrier();
    }
}
