// Converts activations to the format that the GEMM reads, laid out as [block][unit][row]. Each row also gets a factor
// that its sums are multiplied by. For f16, a row is scaled to a maximum of 256, since activations can exceed f16's
// range.
#include "inputs"
#include "reduce"

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let row = invocation.group.x;
    var own = vec2(0.0);
    #if norm or form == "Halves"
    for (var b = invocation.index; b < {{ blocks }}; b += {{ threads }}) {
        let inputs = inputs_of(row, b);
        own = combined(own, vec2(inputs.squares, largest_of(inputs)));
    }
    own = reduce(invocation, own);
    #endif
    let scale = {% if form == "Halves" %}own.y / 256.0{% else %}1.0f{% endif %};
    if invocation.index == 0 { factors[row] = scale * factor_for(own.x); }

    for (var b = invocation.index; b < {{ blocks }}; b += {{ threads }}) {
        let inputs = inputs_of(row, b);
        #if form == "Bytes"
        let units = rounded(inputs);
        #endif
        #for n in range(units)
        {
            #if form == "Bytes"
            let unit = units[{{ n }}];
            #elif form == "Halves"
            let low = inputs.values[{{ 2 * n }}] * (1.0 / scale);
            let high = inputs.values[{{ 2 * n + 1 }}] * (1.0 / scale);
            let unit = vec4(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
            #else
            let unit = bitcast<vec4<u32>>(inputs.values[{{ n }}]);
            #endif
            prepared[(b * {{ units }} + {{ n }}) * {{ capacity }} + row] = unit;
        }
        #endfor
    }
}
