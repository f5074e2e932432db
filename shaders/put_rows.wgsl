// Scatters rows to the indices that are the step's tokens.
# include "lib/step.wgsl"
{{ reads("x", "array<f32>") }}
{{ writes("out", "array<f32>") }}

const COLS = {{ cols }}u;

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < COLS && id.y < step.count { out[step.rows[id.y].token * COLS + id.x] = x[id.y * COLS + id.x]; }
}
