{#
matvec's arithmetic in integers; matvec_f32.wgsl describes the macros. Turning a weight into a float takes a fast GPU
longer than fetching it. So this rounds the input to 16 bits, with a scale for each half of a group, and multiplies
the weights' own integers by its high and its low bytes with `dot4I8Packed`. It needs subgroups.
#}
# import "lib/weights.wgsl" as weights

# macro declare(tile)
{{ weights.packed() }}
const LARGEST_INPUT = 127.0 * 256.0;

// The high and the low bytes of each quad. A group takes nine places, so that neighbours read from different banks.
var<workgroup> staged: array<vec2u, ROW_THREADS * 9u>;
var<workgroup> half_scales: array<f32, ROW_THREADS * 2u>;
var<workgroup> half_sums: array<f32, ROW_THREADS * 2u>;

// The high bytes and the low bytes of four numbers, rounded, both signed. Adding 1.5 * 2^23 leaves an integer in a
// float's lowest bits, and the further 128 makes up for the sign of the low byte.
fn split_bytes(values: vec4f) -> vec2u {
    let bits = bitcast<vec4u>(values + (0x1.8p23f + 128.0));
    let pairs = (bits.xy & vec2u(0xFFFFu)) | (bits.zw << vec2u(16u));
    let high = ((pairs.x >> 8u) & 0x00FF00FFu) | (pairs.y & 0xFF00FF00u);
    let low = (pairs.x & 0x00FF00FFu) | ((pairs.y << 8u) & 0xFF00FF00u);
    return vec2u(high, low ^ 0x80808080u);
}

// The four threads that hold half a group agree on its scale. Magnitudes are compared as integers, which keeps a NaN.
fn stage_rounded(quad: u32, values: vec4f) {
    let sizes = bitcast<vec4u>(abs(values));
    var largest = max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), bitcast<u32>(1e-30f));
    largest = max(largest, subgroupShuffleXor(largest, 1u));
    largest = max(largest, subgroupShuffleXor(largest, 2u));
    let scale = bitcast<f32>(largest) / LARGEST_INPUT;
    staged[quad * 9u / 8u] = split_bytes(values * (1.0 / scale));
    if quad % 4u == 0u { half_scales[quad / 4u] = scale; }
}

fn stage_sum(quad: u32, values: vec4f) {
    var sum = dot(values, vec4f(1.0));
    sum += subgroupShuffleXor(sum, 1u);
    sum += subgroupShuffleXor(sum, 2u);
    if quad % 4u == 0u { half_sums[quad / 4u] = sum; }
}

// Of the eight numbers that two neighbouring threads hold, the first gets those in even places and the second the odd.
fn deinterleaved(quad: u32, values: vec4f) -> vec4f {
    let first = quad % 2u == 0u;
    let others = subgroupShuffleXor(select(values.xz, values.yw, first), 1u);
    return select(vec4f(others, values.yw), vec4f(values.xz, others), first);
}

// Nibbles that are stored 8 too high, as signed bytes of 16 times their value. That takes one operation.
fn high_nibbles(bits: u32) -> u32 { return (bits ^ 0x80808080u) & 0xF0F0F0F0u; }

fn add_bytes(sums: vec2i, weights: u32, input: vec2u) -> vec2i {
    return sums + vec2i(dot4I8Packed(weights, input.x), dot4I8Packed(weights, input.y));
}
# endmacro

{# It is not empty if all the segment's weights are nibbles that `high_nibbles` can take a word at a time. #}
{% macro by_words(formats) %}{{ "yes" if formats | length == 1 and formats[0].word is defined }}{% endmacro %}

# macro stage(formats, quad, values)
# if by_words(formats) and formats[0].interleaved is defined
stage_rounded({{ quad }}, deinterleaved({{ quad }}, {{ values }}));
# else
stage_rounded({{ quad }}, {{ values }});
# endif
{{ "stage_sum(%s, %s);" % (quad, values) if formats | selectattr("has_offset", "defined") | list }}
# endmacro

# macro read_group(formats, group)
{% for i in range(8) %}let x{{ i }} = staged[{{ group }} * 9u + {{ i }}u]; {% endfor +%}
let input_scales = vec2f(half_scales[{{ group }} * 2u], half_scales[{{ group }} * 2u + 1u]){{ " / 16.0" if by_words(formats) }};
# if formats | selectattr("has_offset", "defined") | list
let input_sums = vec2f(half_sums[{{ group }} * 2u], half_sums[{{ group }} * 2u + 1u]);
# endif
# endmacro

# macro dot_halves(formats, format, g)
var sums = array<vec2i, 2>();
# for i in range(8)
# if by_words(formats)
sums[{{ i // 4 }}] = add_bytes(sums[{{ i // 4 }}], high_nibbles({{ format.word(g, i // 2) }}{{ " << 4u" if i is even }}), x{{ i }});
# else
sums[{{ i // 4 }}] = add_bytes(sums[{{ i // 4 }}], packed_{{ format.quad(g, i) }}, x{{ i }});
# endif
# endfor
let halves = vec2f(vec2i(sums[0].x, sums[1].x) * 256 + vec2i(sums[0].y, sums[1].y)) * input_scales;
# endmacro
