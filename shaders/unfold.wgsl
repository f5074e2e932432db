// Puts a window of neighbouring rows side by side, with zeros past the ends of their sequence. A thread takes one number.
# include "lib/step.wgsl"
{{ reads("x", "array<f32>") }}
{{ writes("out", "array<f32>") }}

const COLS = {{ cols }}u;
const TAPS = {{ taps }}u;

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    let row = id.y * {{ stride }}u;
    if id.x >= COLS * TAPS || row >= step.count { return; }
    let tap = {{ "id.x % TAPS" if channels_first else "id.x / COLS" }};
    let channel = {{ "id.x / TAPS" if channels_first else "id.x % COLS" }};
    var value = 0.0;
    // A position before the first wraps around, so one comparison serves both ends.
    if step.rows[row].position + tap - {{ padding }}u < step.rows[row].visible {
        value = x[(row + tap - {{ padding }}u) * COLS + channel];
    }
    out[id.y * COLS * TAPS + id.x] = value;
}
