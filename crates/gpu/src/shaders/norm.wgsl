// RMSNorm over a row or a head. With `shift` it is LayerNorm, which also subtracts the mean.
#include "reduce"

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let start = invocation.group.y * {{ width }} + invocation.group.x * {{ len }};
    var mean = 0.0;
    #if shift
    for (var i = invocation.index; i < {{ len }}; i += {{ threads }}) { mean += x[start + i]; }
    mean = reduce(invocation, vec2(mean)).x / {{ len }};
    workgroupBarrier();
    #endif
    var squares = 0.0;
    for (var i = invocation.index; i < {{ len }}; i += {{ threads }}) {
        let centred = x[start + i] - mean;
        squares += centred * centred;
    }
    let factor = inverseSqrt(reduce(invocation, vec2(squares)).x / {{ len }} + {{ epsilon }});
    for (var i = invocation.index; i < {{ len }}; i += {{ threads }}) {
        y[start + i] = (x[start + i] - mean) * factor * scale[i]
            {%- if shift %} + shift[i]{% endif %}{% if residual %} + residual[start + i]{% endif %};
    }
}
