// Encodes a checkpoint's rows as pyweb/weights/quantize.py does. `out` starts as zeros, so threads can share a word.
# include "lib/conversion.wgsl"
{{ writes("out", "array<atomic<u32>>") }}

const GROUP = {{ GROUP }}u;
const LARGEST_HALF = 0x477fe000u;  // 65,504, as the bits of an f32
const HALF_ULP = 1.0 / 16777216.0;  // the step between subnormal halves

// WGSL's own conversions may round towards zero and flush subnormals, which most of q8's scales are.
fn to_half(x: f32) -> u32 {
    let sign = (bitcast<u32>(x) >> 16u) & 0x8000u;
    let magnitude = bitcast<u32>(x) & 0x7fffffffu;
    if magnitude < 0x38800000u { return sign | u32(round(abs(x) / HALF_ULP)); }
    return sign | ((magnitude - 0x38000000u + 0xfffu + ((magnitude >> 13u) & 1u)) >> 13u);
}

// The bits of the f32 that equals a half.
fn widened(half: u32) -> u32 {
    let sign = (half & 0x8000u) << 16u;
    let magnitude = half & 0x7fffu;
    if magnitude < 0x400u { return sign | bitcast<u32>(f32(magnitude) * HALF_ULP); }
    return sign | ((magnitude << 13u) + select(0x38000000u, 0x70000000u, magnitude >= 0x7c00u));
}

fn stored_half(at: u32) -> u32 { return extractBits(stored[at / 4u], at % 4u * 8u, 16u); }

// A weight that is too large, or not finite, leaves its magnitude in the job's own word of `out`.
fn weight(row: u32, col: u32) -> f32 {
    let at = row_start(row) + col * job.block_bytes;
    # if source == "f32"
    let bits = stored_half(at) | (stored_half(at + 2u) << 16u);
    # elif source == "bf16"
    let bits = stored_half(at) << 16u;
    # else
    let bits = widened(stored_half(at));
    # endif
    if (bits & 0x7fffffffu) > LARGEST_HALF { atomicMax(&out[job.index], bits & 0x7fffffffu); }
    return bitcast<f32>(bits);
}

fn group_weights(row: u32, group: u32) -> array<f32, GROUP> {
    var weights: array<f32, GROUP>;
    for (var i = 0u; i < GROUP; i++) { weights[i] = weight(row, group * GROUP + i); }
    return weights;
}

// Stores a field of up to 16 bits at a bit of a plane.
fn store_bits(plane: u32, bit: u32, value: u32) {
    let word = job.planes[plane].start + bit / 32u;
    atomicOr(&out[word], value << (bit % 32u));
    let spilled = (value >> 1u) >> (31u - bit % 32u);
    if spilled != 0u { atomicOr(&out[word + 1u], spilled); }
}

# if stage == "f16"
// A thread makes a word, whose two weights may be in different rows.
fn encode(pair: u32) {
    for (var i = pair * 2u; i < min(pair * 2u + 2u, job.rows * job.cols); i++) {
        store_bits(0u, i * 16u, to_half(weight(i / job.cols, i % job.cols)));
    }
}

# elif stage == "q8"
fn encode(index: u32) {
    let groups = job.cols / GROUP;
    if index >= job.rows * groups { return; }
    var weights = group_weights(index / groups, index % groups);
    var largest = 0.0;
    for (var i = 0u; i < GROUP; i++) { largest = max(largest, abs(weights[i])); }
    let scale = largest / 127.0;
    var inverse = 0.0;
    if scale > 1.2e-38 { inverse = 1.0 / scale; }
    for (var i = 0u; i < GROUP; i += 4u) {
        let steps = vec4f(weights[i], weights[i + 1u], weights[i + 2u], weights[i + 3u]) * inverse;
        let bytes = vec4u(vec4i(steps + sign(steps) * 0.49999997) & vec4i(0xff)) << vec4u(0u, 8u, 16u, 24u);
        atomicStore(&out[job.planes[0].start + (index * GROUP + i) / 4u], bytes.x | bytes.y | bytes.z | bytes.w);
    }
    store_bits(1u, index * 16u, to_half(scale));
}

# else
const TOP_CODE = {{ TOP_CODE }}.0;

// log2 of the smallest scale that clips none of a group's weights.
fn unclipped_octave(weights: ptr<function, array<f32, GROUP>>) -> f32 {
    var scale = exp2(-100.0);
    for (var i = 0u; i < GROUP; i++) { scale = max(scale, max((*weights)[i] / 7.0, (*weights)[i] / -8.0)); }
    return log2(scale);
}

fn nearest_level(steps: f32) -> f32 { return clamp(round(steps), -8.0, 7.0); }

# if stage == "ladder"
// q4tp's first pass: a thread gives a row its ladder of scales.
fn encode(row: u32) {
    if row >= job.rows { return; }
    var lowest = 128.0;
    var highest = -128.0;
    for (var group = 0u; group < job.cols / GROUP; group++) {
        var weights = group_weights(row, group);
        let octave = unclipped_octave(&weights);
        lowest = min(lowest, octave);
        highest = max(highest, octave);
    }
    let low = to_half(max(lowest + ({{ SHRINKS | min }}), highest - {{ LADDER_OCTAVES }}));
    let step = to_half((highest - bitcast<f32>(widened(low))) / TOP_CODE);
    atomicStore(&out[job.planes[1].start + row], low | (step << 16u));
}

# else
// q4tp's second pass: a thread picks the scale with the least squared error for a group, and rounds its weights.
fn encode(index: u32) {
    let groups = job.cols / GROUP;
    if index >= job.rows * groups { return; }
    let row = index / groups;
    let ladder = atomicLoad(&out[job.planes[1].start + row]);
    let low = bitcast<f32>(widened(ladder & 0xffffu));
    let step = bitcast<f32>(widened(ladder >> 16u));
    var weights = group_weights(row, index % groups);
    let octave = unclipped_octave(&weights);
    var shrinks = array({{ SHRINKS | join(", ") }});
    var best = 0.0;
    var least = 1e30;
    for (var tried = 0u; tried < {{ SHRINKS | length }}u; tried++) {
        let code = clamp(round((octave + shrinks[tried] - low) / step), 0.0, TOP_CODE);
        let scale = exp2(low + code * step);
        var error = 0.0;
        for (var i = 0u; i < GROUP; i++) {
            let miss = weights[i] / scale - nearest_level(weights[i] / scale);
            error += miss * miss;
        }
        error *= exp2(2.0 * code * step);
        if error < least { least = error; best = code; }
    }
    let scale = exp2(low + best * step);
    for (var first = 0u; first < GROUP; first += 8u) {
        var nibbles = 0u;
        for (var i = 0u; i < 8u; i++) { nibbles |= u32(nearest_level(weights[first + i] / scale) + 8.0) << (i * 4u); }
        atomicStore(&out[job.planes[0].start + (index * GROUP + first) / 8u], nibbles);
    }
    store_bits(2u, row * job.planes[2].row_bytes * 8u + index % groups * 5u, u32(best));
}
# endif
# endif

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) { encode(id.x); }
