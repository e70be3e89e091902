// Loads and decodes the integer weights of MLX, AWQ, GPTQ and compressed-tensors. `Affine` in `dtype.rs` describes their
// groups. A block of 32 codes takes one 32-bit word for each bit of a code.

// The first two words have the codes, and the last has the scale and the zero point or bias.
fn fetch_affine(row: u32, b: u32) -> Raw {
    #for plane in planes
    let p{{ loop.index0 }} = row * {{ row_len }} + {{ plane }};
    #endfor
    let group = b / {{ group_len // 32 }};
    var raw: Raw;
    #if bits % 4 == 0
    #for n in range(bits // 4)
    raw[{{ n }}] = weights[p0 + {{ bits // 4 }} * b + {{ n }}];
    #endfor
    #else
    #for n in range(bits)
    raw[{{ n // 4 }}][{{ n % 4 }}] = load_u32(p0, {{ bits }} * b + {{ n }});
    #endfor
    #endif
    #set load_scale = "load_u32" if scale_type == "F32" else "load_u16"
    raw[2] = vec4({{ load_scale }}(p1, group), {{ "load_u16" if has_zero_point else load_scale }}(p2, group), 0, 0);
    return raw;
}

fn to_scale(word: u32) -> f32 {
    #if scale_type == "F16"
    return unpack2x16float(word).x;
    #else
    return bitcast<f32>(word{{ " << 16" if scale_type == "BF16" else "" }});
    #endif
}

fn decode_affine(raw: Raw) -> Block {
    #for half in range(2)
    var codes{{ half }} = vec4(0u);
    #for width, first_word in [[low_bits, 0], [bits - low_bits, low_bits]] if width
    #for quad in range(4 * half, 4 * half + 4)
    #set word = first_word + quad * width // 8
    codes{{ half }}[{{ quad % 4 }}] |=
        ((raw[{{ word // 4 }}][{{ word % 4 }}] >> {{ quad * width % 8 }}) & {{ (2 ** width - 1) * 16843009 }}u) << {{ first_word }};
    #endfor
    #endfor
    #endfor
    let scale = vec2(to_scale(raw[2].x));
    // Codes of 8 bits are stored minus 128.
    #set stored_offset = 128 if bits == 8 else 0
    #if not has_zero_point
    return Block(codes0, codes1, scale, -{{ stored_offset }}.0 * scale - to_scale(raw[2].y));
    #elif has_minimum
    return Block(codes0, codes1, scale, scale * (f32(raw[2].y & 0xffff) - {{ stored_offset }}.0));
    #else
    let zero_point = raw[2].y & 0xffff;
    return Block(centred(codes0, zero_point), centred(codes1, zero_point), scale, vec2(0.0));
    #endif
}
