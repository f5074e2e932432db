// Multiplies `x` by some columns of `factors`, or else soft-caps it. A thread takes one number.
# include "lib/step.wgsl"
# include "lib/activations.wgsl"
{{ reads("x", "array<f32>") }}
{{ reads("factors", "array<f32>") if columns }}
{{ writes("out", "array<f32>") }}

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= {{ cols }}u || id.y >= step.count { return; }
    let at = id.y * {{ cols }}u + id.x;
    # if columns
    out[at] = x[at] * factors[id.y * {{ columns[1] }}u + {{ columns[0] }}u + id.x];
    # else
    // tanh(y) is 2 * sigmoid(2 * y) - 1. That would hide a NaN, by which the sampler tells damaged weights.
    let is_nan = (bitcast<u32>(x[at]) & 0x7FFFFFFFu) > 0x7F800000u;
    out[at] = select({{ cap }} * (2.0 * sigmoid(2.0 * x[at] / {{ cap }}) - 1.0), x[at], is_nan);
    # endif
}
