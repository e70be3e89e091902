// Reads a matmul's activations 32 at a time, padded with zeros. An RMSNorm before the matmul is fused into it: the
// norm's weights are applied here, and the finished sums are divided by the root mean square.

struct Inputs {
    values: array<vec4<f32>, 8>,
    // The sum of squares before the norm's weights. It is 0 if no norm is fused.
    squares: f32,
}

#for name in ["x", "norm"] if name == "x" or norm
fn four_of_{{ name }}(row: u32, column: u32) -> vec4<f32> {
    #if columns % 32
    if column >= {{ columns }} { return vec4(0.0); }
    #endif
    let at = row * {{ columns }} + column;
    #if columns % 4
    let next = at + min(vec4(0u, 1, 2, 3), vec4({{ columns - 1 }} - column));
    let values = vec4({{ name }}[next.x], {{ name }}[next.y], {{ name }}[next.z], {{ name }}[next.w]);
    return select(vec4(0.0), values, column + vec4(0u, 1, 2, 3) < vec4({{ columns }}u));
    #else
    return {{ name }}[at / 4];
    #endif
}
#endfor

fn load_activations(row: u32, block: u32) -> Inputs {
    #for n in range(8)
    let x{{ n }} = four_of_x(row, block * 32 + {{ 4 * n }});
    #endfor
    #if norm
    var squares = 0.0;
    #for n in range(8)
    squares = dot_in_order(x{{ n }}, x{{ n }}, squares);
    #endfor
    return Inputs(
        array({% for n in range(8) %}x{{ n }} * four_of_norm(0, block * 32 + {{ 4 * n }}), {% endfor %}),
        squares,
    );
    #else
    return Inputs(array(x0, x1, x2, x3, x4, x5, x6, x7), 0.0);
    #endif
}

fn norm_factor(squares: f32) -> f32 {
    return {% if norm %}inverseSqrt(fma(squares, 1.0 / {{ columns }}.0, {{ epsilon }})){% else %}1.0{% endif %};
}

// The largest magnitude, and at least 1e-30. Magnitudes are compared by their bits, so that a NaN is kept.
fn max_magnitude(inputs: Inputs) -> f32 {
    var bits = vec4(0u);
    #for n in range(8)
    bits = max(bits, bitcast<vec4<u32>>(inputs.values[{{ n }}]) & vec4(0x7fffffffu));
    #endfor
    return bitcast<f32>(max(max(bits.x, bits.y), max(max(bits.z, bits.w), 0x0da24260u)));
}

// Quantizes a block to 32 signed bytes, followed by their scale, the sum of each half, and the sum of squares.
fn quantize_int8(inputs: Inputs) -> array<vec4<u32>, 3> {
    let largest = max_magnitude(inputs);
    var words: array<vec4<u32>, 2>;
    var sums = vec2(0.0);
    #for n in range(8)
    {
        let codes = round(inputs.values[{{ n }}] * (127.0 / largest));
        let bytes = (bitcast<vec4<u32>>(vec4<i32>(codes)) & vec4(255u)) << vec4(0u, 8, 16, 24);
        words[{{ n // 4 }}][{{ n % 4 }}] = bytes.x | bytes.y | bytes.z | bytes.w;
        sums[{{ n // 4 }}] += codes.x + codes.y + codes.z + codes.w;
    }
    #endfor
    return array(words[0], words[1], bitcast<vec4<u32>>(vec4(vec3(1.0, sums) * (largest / 127.0), inputs.squares)));
}
