// Multiplies one token by eight rows of LoRA's A. Each row has 32 lanes, whose sums are added in ascending order.
#include "matmul_input"
#include "lora"

// Each thread's sum, and its sum of squares for a fused norm.
var<workgroup> partial: array<vec2<f32>, 256>;

@compute @workgroup_size(256)
fn main(invocation: Invocation) {
    let token = invocation.group.y;
    let row = invocation.group.x * 8 + invocation.index / 32;
    let lane = invocation.index % 32;
    var sums = vec2(0.0);
    if uses_adapter(token, unit_adapters[invocation.group.x % {{ lora_units }}]) {
        for (var block = lane; block < {{ blocks }}; block += 32) {
            let inputs = load_activations(token, block);
            #for n in range(4)
            sums.x = dot_halves(
                lora_a[(row * {{ blocks }} + block) * 4 + {{ n }}],
                inputs.values[{{ 2 * n }}],
                inputs.values[{{ 2 * n + 1 }}],
                sums.x,
            );
            #endfor
            sums.y += inputs.squares;
        }
    }
    partial[invocation.index] = sums;
    workgroupBarrier();
    if lane == 0 {
        for (var other = 1u; other < 32; other++) { sums += partial[invocation.index + other]; }
        shrunk[token * {{ shrunk_width }} + row] = sums.x * norm_factor(sums.y) * scales[row];
    }
}
