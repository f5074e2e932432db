// Picks the rows that the output head reads, starting at row `step.taken`.
# include "lib/step.wgsl"
{{ reads("x", "array<f32>") }}
{{ writes("out", "array<f32>") }}

const COLS = {{ cols }}u;

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < COLS && step.taken + id.y < step.count {
        out[id.y * COLS + id.x] = x[(step.taken + id.y) * COLS + id.x];
    }
}
