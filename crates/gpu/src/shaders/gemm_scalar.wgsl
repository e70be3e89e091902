// A GEMM tile without cooperative matrices: 64 rows by 64 tokens on 128 threads, each summing 4 rows for 8 tokens.

#if input_format == "Int8"
alias Item = vec4<u32>;
#else
alias Item = vec4<{{ "f16" if input_format == "F16" else "f32" }}>;
#endif
#set items = 3 if input_format == "Int8" else 8

var<workgroup> weight_items: array<Item, {{ items * 64 }}>;
var<workgroup> input_items: array<Item, {{ items * 64 }}>;

alias Sums = array<vec4<f32>, 8>;

// The weight row that is staged at an index. A thread reads four indices that are 16 apart, and this order gives it two
// pairs of neighbouring rows, as the epilogue needs.
fn row_for(stage_index: u32) -> u32 {
    return stage_index / 32 * 32 + stage_index % 16 * 2 + stage_index / 16 % 2;
}

fn stage_weights(stage_index: u32, raw: Raw, b: u32) {
    #if input_format == "Int8"
    let block = decode(raw, b);
    let items = array(block.low, block.high, bitcast<vec4<u32>>(vec4(block.scale, block.minimum)));
    #else
    let items = dequantize(raw, b);
    #endif
    #for n in range(items)
    weight_items[{{ n * 64 }} + stage_index] = Item(items[{{ n }}]);
    #endfor
}

fn stage_inputs(stage_index: u32, units: Units) {
    #for n in range(items)
    #if input_format == "F16"
    input_items[{{ n * 64 }} + stage_index] = Item(vec4(
        unpack2x16float(units[{{ n // 2 }}][{{ n % 2 * 2 }}]),
        unpack2x16float(units[{{ n // 2 }}][{{ n % 2 * 2 + 1 }}]),
    ));
    #else
    input_items[{{ n * 64 }} + stage_index] = bitcast<Item>(units[{{ n }}]);
    #endif
    #endfor
}

fn accumulate(invocation: Invocation, sums: ptr<function, Sums>) {
    let row = thread_of(invocation) % 16;
    let token = thread_of(invocation) / 16;
    #if input_format == "Int8"
    #for r in range(4)
    let scales{{ r }} = bitcast<vec4<f32>>(weight_items[{{ 128 + 16 * r }} + row]);
    let w{{ r }} = Block(weight_items[{{ 16 * r }} + row], weight_items[{{ 64 + 16 * r }} + row], scales{{ r }}.xy, scales{{ r }}.zw);
    #endfor
    #for t in range(8)
    let x{{ t }} = Units({% for n in range(3) %}input_items[{{ 64 * n + 8 * t }} + token], {% endfor %});
    (*sums)[{{ t }}] = vec4({% for r in range(4) %}dot_int8(w{{ r }}, x{{ t }}, (*sums)[{{ t }}][{{ r }}]), {% endfor %});
    #endfor
    #else
    for (var at = 0u; at < 512; at += 64) {
        let w = transpose(mat4x4({% for r in range(4) %}vec4<f32>(weight_items[at + {{ 16 * r }} + row]), {% endfor %}));
        #for t in range(8)
        let x{{ t }} = vec4<f32>(input_items[at + {{ 8 * t }} + token]);
        (*sums)[{{ t }}] = fma(w[3], x{{ t }}.wwww, fma(w[2], x{{ t }}.zzzz, fma(w[1], x{{ t }}.yyyy, fma(w[0], x{{ t }}.xxxx, (*sums)[{{ t }}]))));
        #endfor
    }
    #endif
}

fn epilogue_tile(invocation: Invocation, expert: u32, token: u32, row: u32, sums: ptr<function, Sums>) {
    let thread = thread_of(invocation);
    // The loop indexes a copy, so that the sums themselves can stay in registers. A loop also keeps the code small.
    var pairs = array({% for t in range(8) %}(*sums)[{{ t }}].xy, (*sums)[{{ t }}].zw, {% endfor %});
    for (var n = 0u; n < 16; n++) {
        epilogue_at(expert, token + n / 2 * 8 + thread / 16, row + n % 2 * 32 + thread % 16 * 2, pairs[n]);
    }
}
