// Loads and dequantizes weights of any type, 32 at a time. A row consists of the planes that `pack.rs` lists. `fetch`
// only loads, so that a kernel can issue it well before it needs the result.

alias Raw = array<vec4<u32>, {{ raw_len }}>;

fn word(plane: u32, index: u32) -> u32 {
    return weights[plane + index / 4][index % 4];
}

// Loads 16 bits into the low half of the result.
fn short(plane: u32, index: u32) -> u32 {
    return word(plane, index / 2) >> (index % 2 * 16);
}

fn fetch(row: u32, b: u32) -> Raw {
    #for plane in planes
    let p{{ loop.index0 }} = row * {{ row_len }} + {{ plane }};
    #endfor
    // For types with super-blocks of 256, these are the super-block and the sub-block within it.
    let s = b / 8;
    let j = b % 8;
    #if is_float
    return Raw({% for n in range(raw_len) %}weights[p{{ n }} + b], {% endfor %});
    #elif dtype == "Q8_0"
    return Raw(weights[p0 + b], weights[p1 + b], vec4(short(p2, b)));
    #elif dtype in ["Q4_0", "IQ4_NL"]
    return Raw(weights[p0 + b], vec4(short(p1, b)));
    #elif dtype == "Q4_1"
    return Raw(weights[p0 + b], vec4(word(p1, b)));
    #elif dtype in ["Q5_0", "Q5_1"]
    return Raw(weights[p0 + b], vec4({{ "short" if dtype == "Q5_0" else "word" }}(p2, b), word(p1, b), 0, 0));
    #elif dtype == "IQ4_XS"
    return Raw(weights[p0 + b], vec4(word(p1, 2 * s), word(p1, 2 * s + 1), 0, 0));
    #elif dtype == "MXFP4"
    return Raw(weights[p0 + b], vec4(word(p1, b / 4) >> (b % 4 * 8)));
    #elif dtype == "Q2_K"
    let at = p0 + b / 4 * 2;
    return Raw(weights[at], weights[at + 1], vec4(word(p2, s), short(p1, b), 0, 0));
    #elif dtype == "Q3_K"
    let at = p0 + b / 4 * 2;
    let scales = vec4(short(p3, s), word(p2, 3 * s + j % 4 / 2), word(p2, 3 * s + 2), 0);
    return Raw(weights[at], weights[at + 1], weights[p1 + 2 * s], weights[p1 + 2 * s + 1], scales);
    #elif dtype == "Q4_K"
    let at = p0 + b / 2 * 2;
    return Raw(weights[at], weights[at + 1], weights[p1 + s]);
    #elif dtype == "Q5_K"
    let at = p0 + b / 2 * 2;
    return Raw(weights[at], weights[at + 1], weights[p1 + 2 * s], weights[p1 + 2 * s + 1], weights[p2 + s]);
    #else
    let at = p0 + b / 4 * 4 + b % 2 * 2;
    let high = p1 + b / 4 * 2;
    return Raw(weights[at], weights[at + 1], weights[high], weights[high + 1], vec4(short(p3, s), short(p2, b), 0, 0));
    #endif
}

#if code_values
var<workgroup> code_values: array<u32, 16>;

fn looked_up(codes: vec4<u32>) -> vec4<u32> {
    var bytes = vec4(0u);
    #for i in range(4)
    #for shift in range(0, 32, 8)
    bytes[{{ i }}] |= code_values[(codes[{{ i }}] >> {{ shift }}) & 15] << {{ shift }};
    #endfor
    #endfor
    return bytes;
}
#endif

// Every thread must call this before it decodes anything.
fn begin(thread: u32) {
    #if code_values
    let words = vec4<u32>({{ code_values | join(", ") }});
    if thread < 16 { code_values[thread] = (words[thread / 4] >> (thread % 4 * 8)) & 255; }
    workgroupBarrier();
    #endif
}

#if is_float
fn widen(raw: Raw, b: u32) -> array<vec4<f32>, 8> {
    return array(
        #for n in range(8)
        #set pair = "raw[" ~ n // 2 ~ "]." ~ ("zw" if n % 2 else "xy")
        #if dtype == "F32"
        bitcast<vec4<f32>>(raw[{{ n }}]),
        #elif dtype == "F16"
        vec4(unpack2x16float({{ pair }}.x), unpack2x16float({{ pair }}.y)),
        #else
        bitcast<vec4<f32>>(({{ pair }}.xxyy << vec4(16u, 0, 16, 0)) & vec4(0xffff0000u)),
        #endif
        #endfor
    );
}
#else
// 32 weights as signed bytes. In each half, `value = code * scale - minimum`.
struct Block { low: vec4<u32>, high: vec4<u32>, scale: vec2<f32>, minimum: vec2<f32> }

// Extracts the `bits` bits at `shift` from each byte.
fn field(bytes: vec4<u32>, shift: u32, bits: u32) -> vec4<u32> {
    return (bytes >> vec4(shift)) & vec4(((1u << bits) - 1) * 0x01010101);
}

// Subtracts `middle` from each byte. Adding `128 - middle` first never carries into the next byte.
fn centred(bytes: vec4<u32>, middle: u32) -> vec4<u32> {
    return (bytes + vec4((128 - middle) * 0x01010101)) ^ vec4(0x80808080u);
}

// Moves each of the low 16 bits to bit 4 of a byte of its own.
fn fifth_bits(bits: u32) -> vec4<u32> {
    return (((vec4(bits) >> vec4(0u, 4, 8, 12)) & vec4(15u)) * 0x02040810u) & vec4(0x10101010u);
}

fn decode(raw: Raw, b: u32) -> Block {
    let j = b % 8;
    let head = raw[{{ raw_len - 1 }}];
    let d = unpack2x16float(head.x);
    let none = vec2(0.0);
    #if dtype == "Q8_0"
    return Block(raw[0], raw[1], d.xx, none);
    #elif dtype == "Q4_0"
    return Block(centred(field(raw[0], 0, 4), 8), centred(field(raw[0], 4, 4), 8), d.xx, none);
    #elif dtype == "Q4_1"
    return Block(field(raw[0], 0, 4), field(raw[0], 4, 4), d.xx, -d.yy);
    #elif dtype in ["Q5_0", "Q5_1"]
    let low = field(raw[0], 0, 4) | fifth_bits(head.y);
    let high = field(raw[0], 4, 4) | fifth_bits(head.y >> 16);
    #if dtype == "Q5_0"
    return Block(centred(low, 16), centred(high, 16), d.xx, none);
    #else
    return Block(low, high, d.xx, -d.yy);
    #endif
    #elif code_values
    #if dtype == "IQ4_NL"
    let scale = d.x;
    #elif dtype == "IQ4_XS"
    let scale = d.x * (f32(((head.y >> (4 * j)) & 15) | (((head.x >> (16 + 2 * j)) & 3) << 4)) - 32.0);
    #else
    let power = head.x & 255;
    let scale = bitcast<f32>(select((power - 1) << 23, 0x00200000u << (power & 1), power < 2));
    #endif
    return Block(looked_up(raw[0]), looked_up(raw[0] >> vec4(4u)), vec2(scale), none);
    #elif dtype == "Q2_K"
    let scales = vec4<f32>((vec4(head.y) >> vec4(0u, 8, 4, 12)) & vec4(15u));
    return Block(field(raw[0], j % 4 * 2, 2), field(raw[1], j % 4 * 2, 2), d.x * scales.xy, d.y * scales.zw);
    #elif dtype == "Q3_K"
    let bytes = vec2(0u, 8) + j % 2 * 16;
    let scale = ((head.yy >> (bytes + j / 4 * 4)) & vec2(15u)) + 16 * ((head.zz >> (bytes + j / 2 * 2)) & vec2(3u));
    let low = centred(field(raw[0], j % 4 * 2, 2) + 4 * field(raw[2], j, 1), 4);
    let high = centred(field(raw[1], j % 4 * 2, 2) + 4 * field(raw[3], j, 1), 4);
    return Block(low, high, d.x * (vec2<f32>(scale) - 32.0), none);
    #elif dtype in ["Q4_K", "Q5_K"]
    let bytes = head.yzw >> vec3(j % 4 * 8);
    let later = (vec2(bytes.z, bytes.z >> 4) & vec2(15u)) | ((bytes.xy >> vec2(2u)) & vec2(48u));
    let scales = d * vec2<f32>(select(later, bytes.xy & vec2(63u), j < 4));
    let low = field(raw[0], j % 2 * 4, 4){% if dtype == "Q5_K" %} + 16 * field(raw[2], j, 1){% endif %};
    let high = field(raw[1], j % 2 * 4, 4){% if dtype == "Q5_K" %} + 16 * field(raw[3], j, 1){% endif %};
    return Block(low, high, scales.xx, scales.yy);
    #else
    let low = centred(field(raw[0], j % 4 / 2 * 4, 4) + 16 * field(raw[2], j % 4 * 2, 2), 32);
    let high = centred(field(raw[1], j % 4 / 2 * 4, 4) + 16 * field(raw[3], j % 4 * 2, 2), 32);
    return Block(low, high, d.x * signed_bytes(head.y).xy, none);
    #endif
}

fn signed_bytes(bytes: u32) -> vec4<f32> {
    return vec4<f32>((vec4(bitcast<i32>(bytes)) << vec4(24u, 16, 8, 0)) >> vec4(24u));
}

fn widen(raw: Raw, b: u32) -> array<vec4<f32>, 8> {
    let block = decode(raw, b);
    return array(
        #for n in range(8)
        signed_bytes(block.{{ "low" if n < 4 else "high" }}[{{ n % 4 }}]) * block.scale[{{ n // 4 }}]
            {%- if has_minimum %} - block.minimum[{{ n // 4 }}]{% endif %},
        #endfor
    );
}

#if form == "Bytes"
fn dot16(a: vec4<u32>, b: vec4<u32>) -> i32 {
    return dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

// Adds to `sum` the dot product with a block of activations that `rounded` has quantized.
fn multiply(block: Block, inputs: array<vec4<u32>, 3>, sum: f32) -> f32 {
    let notes = bitcast<vec4<f32>>(inputs[2]);
    let dots = vec2(dot16(block.low, inputs[0]), dot16(block.high, inputs[1]));
    #if has_two_scales
    var result = fma(fma(f32(dots.x), block.scale.x, f32(dots.y) * block.scale.y), notes.x, sum);
    #else
    var result = fma(f32(dots.x + dots.y) * block.scale.x, notes.x, sum);
    #endif
    #if has_minimum
    result = fma(-block.minimum.x, notes.y, fma(-block.minimum.y, notes.z, result));
    #endif
    return result;
}
#endif
#endif
