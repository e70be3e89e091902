// Dequantizes the embedding rows that were uploaded for this step.
#include "dequantize"

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    init_codebook(invocation.index);
    let row = invocation.group.y;
    let b = invocation.group.x * {{ threads }} + invocation.index;
    if b >= {{ blocks }} { return; }
    var values = dequantize(fetch(row, b), b);
    for (var column = b * 32; column < min(b * 32 + 32, {{ columns }}); column++) {
        y[row * {{ columns }} + column] = values[column / 4 % 8][column % 4];
    }
}
