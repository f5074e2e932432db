// Each row is a weighted sum of four rows of a table. A thread takes one number.
# include "lib/step.wgsl"
{{ reads("table", "array<f32>") }}
{{ reads("indices", "array<vec4u>") }}
{{ reads("shares", "array<vec4f>") }}
{{ writes("out", "array<f32>") }}

const COLS = {{ cols }}u;

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= COLS || id.y >= step.count { return; }
    let at = indices[id.y] * COLS + id.x;
    out[id.y * COLS + id.x] = dot(shares[id.y], vec4f(table[at.x], table[at.y], table[at.z], table[at.w]));
}
