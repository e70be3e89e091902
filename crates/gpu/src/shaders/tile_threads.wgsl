// A GEMM tile without cooperative matrices: 64 rows by 64 tokens on 128 threads, each summing 4 rows for 8 tokens.

#if form == "Bytes"
alias Item = vec4<u32>;
#else
alias Item = vec4<{{ "f16" if form == "Halves" else "f32" }}>;
#endif
#set items = 3 if form == "Bytes" else 8

var<workgroup> weight_items: array<Item, {{ items * 64 }}>;
var<workgroup> input_items: array<Item, {{ items * 64 }}>;

alias Sums = array<vec4<f32>, 8>;

// A thread reads four places that are 16 apart. This puts two pairs of neighbouring rows in them.
fn row_for(place: u32) -> u32 {
    return place / 32 * 32 + place % 16 * 2 + place / 16 % 2;
}

fn stage_weights(place: u32, raw: Raw, b: u32) {
    #if form == "Bytes"
    let block = decode(raw, b);
    let items = array(block.low, block.high, bitcast<vec4<u32>>(vec4(block.scale, block.minimum)));
    #else
    let items = widen(raw, b);
    #endif
    #for n in range(items)
    weight_items[{{ n * 64 }} + place] = Item(items[{{ n }}]);
    #endfor
}

fn stage_inputs(place: u32, units: Units) {
    #for n in range(items)
    #if form == "Halves"
    input_items[{{ n * 64 }} + place] = Item(vec4(unpack2x16float(units[{{ n // 2 }}][{{ n % 2 * 2 }}]), unpack2x16float(units[{{ n // 2 }}][{{ n % 2 * 2 + 1 }}])));
    #else
    input_items[{{ n * 64 }} + place] = bitcast<Item>(units[{{ n }}]);
    #endif
    #endfor
}

fn accumulate(invocation: Invocation, sums: ptr<function, Sums>) {
    let row = thread_of(invocation) % 16;
    let token = thread_of(invocation) / 16;
    #if form == "Bytes"
    #for r in range(4)
    let scales{{ r }} = bitcast<vec4<f32>>(weight_items[{{ 128 + 16 * r }} + row]);
    let w{{ r }} = Block(weight_items[{{ 16 * r }} + row], weight_items[{{ 64 + 16 * r }} + row], scales{{ r }}.xy, scales{{ r }}.zw);
    #endfor
    #for t in range(8)
    let x{{ t }} = Units({% for n in range(3) %}input_items[{{ 64 * n + 8 * t }} + token], {% endfor %});
    (*sums)[{{ t }}] = vec4({% for r in range(4) %}multiply(w{{ r }}, x{{ t }}, (*sums)[{{ t }}][{{ r }}]), {% endfor %});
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

fn finish_all(invocation: Invocation, expert: u32, token: u32, row: u32, sums: ptr<function, Sums>) {
    let thread = thread_of(invocation);
    // A copy that is indexed in a loop keeps the sums themselves in registers, and the code small.
    var pairs = array({% for t in range(8) %}(*sums)[{{ t }}].xy, (*sums)[{{ t }}].zw, {% endfor %});
    for (var n = 0u; n < 16; n++) {
        finish_at(expert, token + n / 2 * 8 + thread / 16, row + n % 2 * 32 + thread % 16 * 2, pairs[n]);
    }
}
