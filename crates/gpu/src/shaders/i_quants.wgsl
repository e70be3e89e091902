// Loads and decodes the IQ1, IQ2 and IQ3 types, whose blocks hold indices into a codebook (grid) of four or eight values.
// An entry of four has a magnitude in each byte. An entry of eight has the levels of its first four values in the low
// halves of its bytes, and those of the others in the high halves.

// An array constructor takes at most 2,047 elements, so the entries come in fours.
const GRID = array({% for entries in grid | batch(4) %}vec4<u32>({{ entries | join(", ") }}), {% endfor %});

var<workgroup> grid: array<u32, {{ grid | length }}>;

fn init_grid(thread: u32) {
    for (var index = thread; index < {{ (grid | length) // 4 }}; index += {{ threads }}) {
        let entries = GRID[index];
        #for n in range(4)
        grid[4 * index + {{ n }}] = entries[{{ n }}];
        #endfor
    }
    workgroupBarrier();
}

// The first word starts with the super-block's scale, and the others have the indices and signs of block `b`.
fn fetch_i_quant(row: u32, b: u32) -> vec4<u32> {
    #for plane in planes
    let p{{ loop.index0 }} = row * {{ row_len }} + {{ plane }};
    #endfor
    let s = b / 8;
    #if dtype == "IQ1_S"
    return vec4(load_u16(p2, s), load_u32(p0, b), load_u16(p1, b), 0);
    #elif dtype == "IQ1_M"
    return vec4(load_u32(p2, 2 * s), load_u32(p0, b), load_u16(p1, b), load_u32(p2, 2 * s + 1));
    #elif dtype == "IQ2_XXS"
    return vec4(load_u16(p1, s), load_u32(p0, 2 * b), load_u32(p0, 2 * b + 1), 0);
    #elif dtype == "IQ2_XS"
    return vec4(load_u16(p2, s), load_u32(p0, 2 * b), load_u32(p0, 2 * b + 1), load_u8(p1, b));
    #elif dtype == "IQ2_S"
    return vec4((load_u16(p4, s) & 0xffff) | (load_u8(p2, b) << 16), load_u32(p0, b), load_u32(p1, b), load_u8(p3, b));
    #elif dtype == "IQ3_XXS"
    return vec4(load_u16(p2, s), load_u32(p0, 2 * b), load_u32(p0, 2 * b + 1), load_u32(p1, b));
    #else
    let scale = (load_u32(p3, s) >> (b % 8 * 4)) & 15;
    let first = (load_u16(p4, s) & 0xffff) | (load_u8(p2, b) << 16) | (scale << 24);
    return vec4(first, load_u32(p0, 2 * b), load_u32(p0, 2 * b + 1), load_u32(p1, b));
    #endif
}

fn bytes_of(word: u32) -> vec4<u32> {
    return (vec4(word) >> vec4(0u, 8, 16, 24)) & vec4(255u);
}

fn look_up(indices: vec4<u32>) -> vec4<u32> {
    return vec4(grid[indices.x], grid[indices.y], grid[indices.z], grid[indices.w]);
}

// The 16 levels of two entries of eight, a byte each.
fn levels_of(entries: vec2<u32>) -> vec4<u32> {
    return (entries.xxyy >> vec4(0u, 4, 0, 4)) & vec4(0x0f0f0f0fu);
}

// Negates each of 16 magnitudes whose bit in `signs` is set. None is 0, so nothing carries into the next byte.
fn with_signs(magnitudes: vec4<u32>, signs: u32) -> vec4<u32> {
    let ones = fifth_bits(signs) >> vec4(4u);
    return (magnitudes ^ (ones * 255)) + ones;
}

// Completes each of four fields of seven sign bits with an eighth that makes the number of minus signs even.
fn even_signs(fields: vec4<u32>) -> u32 {
    let seven = fields & vec4(127u);
    let bytes = seven | ((countOneBits(seven) & vec4(1u)) << vec4(7u));
    return bytes.x | (bytes.y << 8) | (bytes.z << 16) | (bytes.w << 24);
}

fn decode_i_quant(raw: vec4<u32>, b: u32) -> Block {
    let no_minimum = vec2(0.0);
    #if dtype == "IQ1_M"
    // The f16 scale lies in the top four bits of the four 16-bit words of smaller scales.
    let words = raw.xxww >> vec4(0u, 16, 0, 16);
    let parts = ((words >> vec4(12u)) & vec4(15u)) << vec4(0u, 4, 8, 12);
    let d = unpack2x16float(parts.x | parts.y | parts.z | parts.w).x;
    #else
    let d = unpack2x16float(raw.x).x;
    #endif

    #if dtype in ["IQ1_S", "IQ1_M"]
    #if dtype == "IQ1_S"
    let high_bits = vec4(raw.z) >> vec4(0u, 3, 6, 9);
    let is_lowered = vec4(raw.z >> 15) & vec4(1u);
    let scales = vec2(raw.z >> 12) & vec2(7u);
    #else
    let high_bits = vec4(raw.z) >> vec4(0u, 4, 8, 12);
    let is_lowered = (high_bits >> vec4(3u)) & vec4(1u);
    let scales = (vec2(words[b % 8 / 2]) >> (vec2(0u, 3) + b % 2 * 6)) & vec2(7u);
    #endif
    // A value is -1, 0 or 1, moved up or down by an eighth. These codes count in eighths.
    let entries = look_up(bytes_of(raw.y) | ((high_bits & vec4(7u)) << vec4(8u)));
    let raised = (1 - is_lowered) * 0x02020202;
    let low = centred(8 * levels_of(entries.xy) + raised.xxyy, 9);
    let high = centred(8 * levels_of(entries.zw) + raised.zzww, 9);
    return Block(low, high, d * vec2<f32>(2 * scales + 1) * 0.125, no_minimum);

    #elif dtype in ["IQ2_XXS", "IQ2_XS", "IQ2_S"]
    #if dtype == "IQ2_XXS"
    let indices = bytes_of(raw.y);
    let signs = even_signs(vec4(raw.z) >> vec4(0u, 7, 14, 21));
    let scales = vec2(raw.z >> 28);
    #elif dtype == "IQ2_XS"
    let shorts = raw.yyzz >> vec4(0u, 16, 0, 16);
    let indices = shorts & vec4(511u);
    let signs = even_signs(shorts >> vec4(9u));
    let scales = vec2(raw.w & 15, raw.w >> 4);
    #else
    let indices = bytes_of(raw.y) | (((vec4(raw.x) >> vec4(16u, 18, 20, 22)) & vec4(3u)) << vec4(8u));
    let signs = raw.z;
    let scales = vec2(raw.w & 15, raw.w >> 4);
    #endif
    let entries = look_up(indices);
    let low = with_signs(iq2_magnitudes(levels_of(entries.xy)), signs);
    let high = with_signs(iq2_magnitudes(levels_of(entries.zw)), signs >> 16);
    return Block(low, high, d * (0.5 + vec2<f32>(scales)) * 0.25, no_minimum);

    #elif dtype == "IQ3_XXS"
    let signs = even_signs(vec4(raw.w) >> vec4(0u, 7, 14, 21));
    let low = with_signs(look_up(bytes_of(raw.y)), signs);
    let high = with_signs(look_up(bytes_of(raw.z)), signs >> 16);
    return Block(low, high, vec2(d * (0.5 + f32(raw.w >> 28)) * 0.5), no_minimum);

    #else
    let ninth_bits = vec4(raw.x) >> vec4(8u, 9, 10, 11);
    let low = with_signs(look_up(bytes_of(raw.y) | (ninth_bits & vec4(256u))), raw.w);
    let high = with_signs(look_up(bytes_of(raw.z) | ((ninth_bits >> vec4(4u)) & vec4(256u))), raw.w >> 16);
    return Block(low, high, vec2(d * f32(1 + 2 * (raw.x >> 24))), no_minimum);
    #endif
}

// The levels 0, 1 and 2 stand for 8, 25 and 43.
fn iq2_magnitudes(levels: vec4<u32>) -> vec4<u32> {
    return 0x08080808 + 17 * levels + bit_field(levels, 1, 1);
}
