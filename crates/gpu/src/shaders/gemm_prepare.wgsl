// Converts activations to the format that the GEMM reads, laid out as [block][unit][row]. Each row also gets a factor
// that its sums are multiplied by. For f16, a row is scaled to a maximum of 256, since activations can exceed f16's
// range.
#include "matmul_input"
#include "reduce"

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let row = invocation.group.x;
    // The row's sum of squares, and its largest magnitude.
    var totals = vec2(0.0);
    #if input_format == "F16"
    for (var b = invocation.index; b < {{ blocks }}; b += {{ threads }}) {
        let inputs = load_activations(row, b);
        totals = combine(totals, vec2(inputs.squares, max_magnitude(inputs)));
    }
    totals = reduce(invocation, totals);
    #elif norm
    // The squares are summed in the order of the GEMV's lanes.
    if invocation.index < {{ lanes }} {
        var squares = 0.0;
        for (var b = invocation.index; b < {{ blocks }}; b += {{ lanes }}) { squares += load_activations(row, b).squares; }
        partial[invocation.index].x = squares;
    }
    workgroupBarrier();
    for (var lane = 0u; lane < {{ lanes }}; lane++) { totals.x += partial[lane].x; }
    #endif
    let scale = {% if input_format == "F16" %}totals.y / 256.0{% else %}1.0f{% endif %};
    if invocation.index == 0 { factors[row] = scale * norm_factor(totals.x); }

    for (var b = invocation.index; b < {{ blocks }}; b += {{ threads }}) {
        let inputs = load_activations(row, b);
        #if input_format == "Int8"
        let units = quantize_int8(inputs);
        #endif
        #for n in range(units)
        {
            #if input_format == "Int8"
            let unit = units[{{ n }}];
            #elif input_format == "F16"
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
