// Dequantizes the embedding rows that were uploaded for this step, unless input embeddings (`given`) replace them.
#include "blocks"

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    begin(invocation.index);
    let row = invocation.group.y;
    let b = invocation.group.x * {{ threads }} + invocation.index;
    if b >= {{ blocks }} { return; }
    var values = widen(fetch(row, b), b);
    for (var column = b * 32; column < min(b * 32 + 32, {{ columns }}); column++) {
        var value = values[column / 4 % 8][column % 4];
        #if given
        let stand_in = batch.rows[row].given;
        if stand_in < batch.counts[2] { value = given[stand_in * {{ columns }} + column]; }
        #endif
        y[row * {{ columns }} + column] = value;
    }
}
