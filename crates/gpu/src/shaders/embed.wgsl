// Dequantizes the embedding rows that were uploaded for this step, unless input embeddings replace them.
#include "dequantize"

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    init_codebook(invocation.index);
    let row = invocation.group.y;
    let b = invocation.group.x * {{ threads }} + invocation.index;
    if b >= {{ blocks }} { return; }
    var values = dequantize(fetch(row, b), b);
    for (var column = b * 32; column < min(b * 32 + 32, {{ columns }}); column++) {
        var value = values[column / 4 % 8][column % 4];
        #if input_embeds
        let input_embed = batch.rows[row].input_embed;
        if input_embed < batch.counts[2] { value = input_embeds[input_embed * {{ columns }} + column]; }
        #endif
        y[row * {{ columns }} + column] = value;
    }
}
