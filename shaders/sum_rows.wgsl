// Sums a run of rows for each text in the step.
# include "lib/step.wgsl"
{{ reads("x", "array<f32>") }}
{{ reads("spans", "array<vec2u>") }}
{{ writes("out", "array<f32>") }}

const COLS = {{ cols }}u;

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= COLS || id.y >= step.count { return; }
    var sum = 0.0;
    for (var row = spans[id.y].x; row < spans[id.y].y; row++) { sum += x[row * COLS + id.x]; }
    out[id.y * COLS + id.x] = sum;
}
