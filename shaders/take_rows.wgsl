// Gathers the rows whose indices are the step's tokens, or its positions.
# include "lib/step.wgsl"
{{ reads("x", "array<f32>") }}
{{ writes("out", "array<f32>") }}

const COLS = {{ cols }}u;

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < COLS && id.y < step.count { out[id.y * COLS + id.x] = x[step.rows[id.y].{{ by }} * COLS + id.x]; }
}
