{#
Weights are read in groups of 32 along a row. A weight format, in formats/, is two macros:
  declare(w, source)  the struct `w_Group`; `w_load(row, group)`, which only fetches, so that loads overlap; 
                      and `w_terms(g)`, the group's scales and offsets
  quad(g, i)          weights 4i to 4i + 3 of the group `g`, before the scale and offset
It sets `has_offset` if its terms' offsets can be other than zero, and `has_halves` if a group's halves can differ in
their terms. A quantized format's quad is one call of `nibbles`, `bytes`, `byte_nibbles` or `iq4_levels`.
If its numbers are nibbles less 8, `word(g, i)` gives weights 8i to 8i + 7 as they are stored: the first four in the low
nibbles of the bytes, or if it sets `interleaved`, all eight in order.
#}

# macro shared()
// weight = stored number * scale + offset, with a scale and an offset for each half of a group.
struct Terms { scales: vec2f, offsets: vec2f }

fn scaled_by(scale: f32) -> Terms { return Terms(vec2f(scale), vec2f()); }

// Two f16 scales. Many are subnormal, which `unpack2x16float` may flush to zero, so those are read as integers.
fn unpack_scales(bits: u32) -> vec2f {
    let pair = vec2u(bits, bits >> 16u);
    let small = bitcast<vec2u>(bitcast<vec2f>((pair & vec2u(0x3FFu)) | vec2u(0x3F000000u)) - 0.5);
    let with_sign = bitcast<vec2f>(small | ((pair & vec2u(0x8000u)) << vec2u(16u)));
    return select(unpack2x16float(bits), with_sign, (pair & vec2u(0x7C00u)) == vec2u());
}

// Turning integers to floats is slow on most GPUs. These set the bits in a float's mantissa and subtract instead.

// The four nibbles in the low half of `bits`, less `zero`.
fn nibbles(bits: u32, zero: f32) -> vec4f {
    const BASES = vec4f(0x1p23f, 0x1p19f, 0x1p15f, 0x1p11f);
    const EXPONENTS = vec4u(0x4B000000u, 0x49000000u, 0x47000000u, 0x45000000u);
    return bitcast<vec4f>((vec4u(bits) & vec4u(0xFu, 0xF0u, 0xF00u, 0xF000u)) | EXPONENTS) - (BASES + zero);
}

// The four bytes of `bits`, less `zero`.
fn bytes(bits: u32, zero: f32) -> vec4f {
    const BASES = vec4f(0x1p23f, 0x1p15f, 0x1p23f, 0x1p15f);
    const EXPONENTS = vec4u(0x4B000000u, 0x47000000u, 0x4B000000u, 0x47000000u);
    let halves = vec4u(bits, bits, bits >> 16u, bits >> 16u);
    return bitcast<vec4f>((halves & vec4u(0xFFu, 0xFF00u, 0xFFu, 0xFF00u)) | EXPONENTS) - (BASES + zero);
}

// The low (`shift` 0) or high (4) nibbles of the four bytes of `bits`, less `zero`.
fn byte_nibbles(bits: u32, shift: u32, zero: f32) -> vec4f {
    let exponents = vec4u(0x4B000000u, 0x47000000u, 0x4B000000u, 0x47000000u) - (shift << 23u);
    let fields = vec4u(bits, bits, bits >> 16u, bits >> 16u) & (vec4u(0xFu, 0xF00u, 0xFu, 0xF00u) << vec4u(shift));
    return bitcast<vec4f>(fields | exponents) - (bitcast<vec4f>(exponents) + zero);
}

// The IQ4 levels that the four bytes of `indices` stand for. The table of 16 levels is four constant words, a byte for
// each level plus 128, since an array that is indexed at run time would be read from memory.
fn iq4_bytes(indices: u32) -> vec4u {
    # for a, b, c, d in IQ4_LEVELS | batch(4)
    const WORD{{ loop.index0 }} = vec4u({{ "0x%02X%02X%02X%02X" % (d + 128, c + 128, b + 128, a + 128) }}u);
    # endfor
    let index = vec4u(indices) >> vec4u(0u, 8u, 16u, 24u);
    let odd = (index & vec4u(4u)) != vec4u();
    let words = select(select(WORD0, WORD1, odd), select(WORD2, WORD3, odd), (index & vec4u(8u)) != vec4u());
    return (words >> ((index & vec4u(3u)) * 8u)) & vec4u(0xFFu);
}

fn iq4_levels(indices: u32) -> vec4f { return bitcast<vec4f>(iq4_bytes(indices) | vec4u(0x4B000000u)) - (0x1p23f + 128.0); }
# endmacro

{# The four functions above with `packed_` before their names, which give the same quads as four signed bytes. #}
# macro packed()
fn packed_bytes(bits: u32, zero: f32) -> u32 {
    return select((bits + (128u - u32(zero)) * 0x01010101u) ^ 0x80808080u, bits, zero == 0.0);
}

fn packed_nibbles(bits: u32, zero: f32) -> u32 {
    let pairs = (bits & 0xFFu) | ((bits << 8u) & 0xFF0000u);
    return packed_bytes((pairs | (pairs << 4u)) & 0x0F0F0F0Fu, zero);
}

fn packed_byte_nibbles(bits: u32, shift: u32, zero: f32) -> u32 { return packed_bytes((bits >> shift) & 0x0F0F0F0Fu, zero); }

fn packed_iq4_levels(indices: u32) -> u32 { return packed_bytes(pack4xU8(iq4_bytes(indices)), 128.0); }
# endmacro

{# Binds the weights `w`, and defines its format's loader over them. #}
# macro bind(w, source, reads)
{{ reads(w, "array<vec4u>") }}
fn {{ w }}_word(byte: u32) -> u32 { return {{ w }}[byte / 16u][byte / 4u % 4u]; }
fn {{ w }}_half(byte: u32) -> u32 { return ({{ w }}_word(byte) >> (byte % 4u * 8u)) & 0xFFFFu; }
{{ (source.format | weight_format).declare(w, source) }}
# endmacro

{# Quad `i` of the group `g` as weights, given its `terms`. #}
{% macro dequantized(format, g, terms, i) -%}
{{ format.quad(g, i) }} * {{ terms }}.scales[{{ i // 4 }}]{% if format.has_offset is defined %} + {{ terms }}.offsets[{{ i // 4 }}]{% endif %}
{%- endmacro %}

{# Where `row` of a plane begins, in units of `unit` bytes. #}
{% macro row_start(plane, unit=1) %}{{ plane.offset // unit }}u + row * {{ plane.row_bytes // unit }}u{% endmacro %}
