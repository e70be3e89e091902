// Loads and dequantizes weights of any type, 32 at a time. A row consists of the planes that `pack.rs` lists. `fetch`
// only loads, so that a kernel can issue it well before it needs the result.

alias Raw = array<vec4<u32>, {{ raw_len }}>;

fn load_u32(plane: u32, index: u32) -> u32 {
    return weights[plane + index / 4][index % 4];
}

// Loads 16 bits into the low half of the result.
fn load_u16(plane: u32, index: u32) -> u32 {
    return load_u32(plane, index / 2) >> (index % 2 * 16);
}

fn load_u8(plane: u32, index: u32) -> u32 {
    return (load_u32(plane, index / 4) >> (index % 4 * 8)) & 255;
}

#if grid
#include "i_quants"
#elif is_affine
#include "affine"
#endif

// Loads the packed bits of block `b` of a row.
fn fetch(row: u32, b: u32) -> Raw {
    #for plane in planes
    let p{{ loop.index0 }} = row * {{ row_len }} + {{ plane }};
    #endfor
    // For types with super-blocks of 256, these are the super-block and the sub-block within it.
    let s = b / 8;
    let j = b % 8;
    #if is_float
    return Raw({% for n in range(raw_len) %}weights[p{{ n }} + b], {% endfor %});
    #elif grid
    return Raw(fetch_i_quant(row, b));
    #elif is_affine
    return fetch_affine(row, b);
    #elif dtype == "Q1_0"
    return Raw(vec4(load_u16(p1, b / 4), load_u32(p0, b), 0, 0));
    #elif dtype == "Q2_0"
    return Raw(vec4(load_u16(p1, b / 2), load_u32(p0, 2 * b), load_u32(p0, 2 * b + 1), 0));
    #elif dtype == "TQ2_0"
    let at = p0 + b / 4 * 2;
    return Raw(weights[at], weights[at + 1], vec4(load_u16(p1, s)));
    #elif dtype == "Q8_0"
    return Raw(weights[p0 + b], weights[p1 + b], vec4(load_u16(p2, b)));
    #elif dtype in ["Q4_0", "IQ4_NL"]
    return Raw(weights[p0 + b], vec4(load_u16(p1, b)));
    #elif dtype == "Q4_1"
    return Raw(weights[p0 + b], vec4(load_u32(p1, b)));
    #elif dtype in ["Q5_0", "Q5_1"]
    return Raw(weights[p0 + b], vec4({{ "load_u16" if dtype == "Q5_0" else "load_u32" }}(p2, b), load_u32(p1, b), 0, 0));
    #elif dtype == "IQ4_XS"
    return Raw(weights[p0 + b], vec4(load_u32(p1, 2 * s), load_u32(p1, 2 * s + 1), 0, 0));
    #elif dtype == "MXFP4"
    return Raw(weights[p0 + b], vec4(load_u32(p1, b / 4) >> (b % 4 * 8)));
    #elif dtype == "Q2_K"
    let at = p0 + b / 4 * 2;
    return Raw(weights[at], weights[at + 1], vec4(load_u32(p2, s), load_u16(p1, b), 0, 0));
    #elif dtype == "Q3_K"
    let at = p0 + b / 4 * 2;
    let scales = vec4(load_u16(p3, s), load_u32(p2, 3 * s + j % 4 / 2), load_u32(p2, 3 * s + 2), 0);
    return Raw(weights[at], weights[at + 1], weights[p1 + 2 * s], weights[p1 + 2 * s + 1], scales);
    #elif dtype == "Q4_K"
    let at = p0 + b / 2 * 2;
    return Raw(weights[at], weights[at + 1], weights[p1 + s]);
    #elif dtype == "Q5_K"
    let at = p0 + b / 2 * 2;
    return Raw(weights[at], weights[at + 1], weights[p1 + 2 * s], weights[p1 + 2 * s + 1], weights[p2 + s]);
    #else
    // Q6_K.
    let at = p0 + b / 4 * 4 + b % 2 * 2;
    let high = p1 + b / 4 * 2;
    return Raw(weights[at], weights[at + 1], weights[high], weights[high + 1], vec4(load_u16(p3, s), load_u16(p2, b), 0, 0));
    #endif
}

#if codebook
// The codebook of the non-linear types (IQ4 and MXFP4), as signed bytes.
var<workgroup> codebook: array<u32, 16>;

fn look_up_codes(codes: vec4<u32>) -> vec4<u32> {
    var bytes = vec4(0u);
    #for i in range(4)
    #for shift in range(0, 32, 8)
    bytes[{{ i }}] |= codebook[(codes[{{ i }}] >> {{ shift }}) & 15] << {{ shift }};
    #endfor
    #endfor
    return bytes;
}
#endif

// Every thread must call this before it decodes anything.
fn init_codebook(thread: u32) {
    #if codebook
    let words = vec4<u32>({{ codebook | join(", ") }});
    if thread < 16 { codebook[thread] = (words[thread / 4] >> (thread % 4 * 8)) & 255; }
    workgroupBarrier();
    #elif grid
    init_grid(thread);
    #endif
}

#if is_float
fn dequantize(raw: Raw, b: u32) -> array<vec4<f32>, 8> {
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
fn bit_field(bytes: vec4<u32>, shift: u32, bits: u32) -> vec4<u32> {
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

// Moves each of 16 fields of two bits to a byte of its own.
fn bit_pairs(bits: u32) -> vec4<u32> {
    let bytes = (vec4(bits) >> vec4(0u, 8, 16, 24)) & vec4(255u);
    return (bytes | (bytes << vec4(6u)) | (bytes << vec4(12u)) | (bytes << vec4(18u))) & vec4(0x03030303u);
}

// Unpacks the codes and scales of block `b`. The last word of `raw` holds the scales.
fn decode(raw: Raw, b: u32) -> Block {
    let j = b % 8;
    let header = raw[{{ raw_len - 1 }}];
    let d = unpack2x16float(header.x);
    let no_minimum = vec2(0.0);
    #if grid
    return decode_i_quant(header, b);
    #elif is_affine
    return decode_affine(raw);
    #elif dtype == "Q1_0"
    let low = fifth_bits(header.y) >> vec4(3u);
    let high = fifth_bits(header.y >> 16) >> vec4(3u);
    return Block(centred(low, 1), centred(high, 1), d.xx, no_minimum);
    #elif dtype == "Q2_0"
    return Block(centred(bit_pairs(header.y), 1), centred(bit_pairs(header.z), 1), d.xx, no_minimum);
    #elif dtype == "TQ2_0"
    return Block(centred(bit_field(raw[0], j % 4 * 2, 2), 1), centred(bit_field(raw[1], j % 4 * 2, 2), 1), d.xx, no_minimum);
    #elif dtype == "Q8_0"
    return Block(raw[0], raw[1], d.xx, no_minimum);
    #elif dtype == "Q4_0"
    return Block(centred(bit_field(raw[0], 0, 4), 8), centred(bit_field(raw[0], 4, 4), 8), d.xx, no_minimum);
    #elif dtype == "Q4_1"
    return Block(bit_field(raw[0], 0, 4), bit_field(raw[0], 4, 4), d.xx, -d.yy);
    #elif dtype in ["Q5_0", "Q5_1"]
    let low = bit_field(raw[0], 0, 4) | fifth_bits(header.y);
    let high = bit_field(raw[0], 4, 4) | fifth_bits(header.y >> 16);
    #if dtype == "Q5_0"
    return Block(centred(low, 16), centred(high, 16), d.xx, no_minimum);
    #else
    return Block(low, high, d.xx, -d.yy);
    #endif
    #elif codebook
    #if dtype == "IQ4_NL"
    let scale = d.x;
    #elif dtype == "IQ4_XS"
    let scale = d.x * (f32(((header.y >> (4 * j)) & 15) | (((header.x >> (16 + 2 * j)) & 3) << 4)) - 32.0);
    #else
    // MXFP4's scale is a power of two (E8M0). It is halved, because the codebook's values are doubled.
    let exponent = header.x & 255;
    let scale = bitcast<f32>(select((exponent - 1) << 23, 0x00200000u << (exponent & 1), exponent < 2));
    #endif
    return Block(look_up_codes(raw[0]), look_up_codes(raw[0] >> vec4(4u)), vec2(scale), no_minimum);
    #elif dtype == "Q2_K"
    let scales = vec4<f32>((vec4(header.y) >> vec4(0u, 8, 4, 12)) & vec4(15u));
    return Block(bit_field(raw[0], j % 4 * 2, 2), bit_field(raw[1], j % 4 * 2, 2), d.x * scales.xy, d.y * scales.zw);
    #elif dtype == "Q3_K"
    let bytes = vec2(0u, 8) + j % 2 * 16;
    let scale = ((header.yy >> (bytes + j / 4 * 4)) & vec2(15u)) + 16 * ((header.zz >> (bytes + j / 2 * 2)) & vec2(3u));
    let low = centred(bit_field(raw[0], j % 4 * 2, 2) + 4 * bit_field(raw[2], j, 1), 4);
    let high = centred(bit_field(raw[1], j % 4 * 2, 2) + 4 * bit_field(raw[3], j, 1), 4);
    return Block(low, high, d.x * (vec2<f32>(scale) - 32.0), no_minimum);
    #elif dtype in ["Q4_K", "Q5_K"]
    let bytes = header.yzw >> vec3(j % 4 * 8);
    let upper_scales = (vec2(bytes.z, bytes.z >> 4) & vec2(15u)) | ((bytes.xy >> vec2(2u)) & vec2(48u));
    let scales = d * vec2<f32>(select(upper_scales, bytes.xy & vec2(63u), j < 4));
    let low = bit_field(raw[0], j % 2 * 4, 4){% if dtype == "Q5_K" %} + 16 * bit_field(raw[2], j, 1){% endif %};
    let high = bit_field(raw[1], j % 2 * 4, 4){% if dtype == "Q5_K" %} + 16 * bit_field(raw[3], j, 1){% endif %};
    return Block(low, high, scales.xx, scales.yy);
    #else
    // Q6_K.
    let low = centred(bit_field(raw[0], j % 4 / 2 * 4, 4) + 16 * bit_field(raw[2], j % 4 * 2, 2), 32);
    let high = centred(bit_field(raw[1], j % 4 / 2 * 4, 4) + 16 * bit_field(raw[3], j % 4 * 2, 2), 32);
    return Block(low, high, d.x * signed_bytes(header.y).xy, no_minimum);
    #endif
}

fn signed_bytes(bytes: u32) -> vec4<f32> {
    return vec4<f32>((vec4(bitcast<i32>(bytes)) << vec4(24u, 16, 8, 0)) >> vec4(24u));
}

fn dequantize(raw: Raw, b: u32) -> array<vec4<f32>, 8> {
    let block = decode(raw, b);
    return array(
        #for n in range(8)
        #set codes = "signed_bytes(block." ~ ("low" if n < 4 else "high") ~ "[" ~ n % 4 ~ "])"
        #if has_minimum
        fma({{ codes }}, vec4(block.scale[{{ n // 4 }}]), vec4(-block.minimum[{{ n // 4 }}])),
        #else
        {{ codes }} * block.scale[{{ n // 4 }}],
        #endif
        #endfor
    );
}

#if input_format == "Int8"
fn dot16(a: vec4<u32>, b: vec4<u32>) -> i32 {
    return dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

// Adds to `sum` the dot product with a block of activations that `quantize_int8` has quantized.
fn dot_int8(block: Block, inputs: array<vec4<u32>, 3>, sum: f32) -> f32 {
    // The activations' scale, and the sum of each half.
    let metadata = bitcast<vec4<f32>>(inputs[2]);
    let dots = vec2(dot16(block.low, inputs[0]), dot16(block.high, inputs[1]));
    #if has_two_scales
    var result = fma(fma(f32(dots.x), block.scale.x, f32(dots.y) * block.scale.y), metadata.x, sum);
    #else
    var result = fma(f32(dots.x + dots.y) * block.scale.x, metadata.x, sum);
    #endif
    #if has_minimum
    result = fma(-block.minimum.x, metadata.y, fma(-block.minimum.y, metadata.z, result));
    #endif
    return result;
}
#endif
#endif
