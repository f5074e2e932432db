// Cuts patches out of images and normalizes them. A thread takes one number of a row, which is [colour, frame, y, x].
# include "lib/step.wgsl"
{{ reads("origins", "array<vec2u>") }}
{{ reads("pixels", "array<u32>") }}
{{ writes("out", "array<f32>") }}

const COLS = {{ cols }}u;
const SIDE = {{ side }}u;

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= COLS || id.y >= step.count { return; }
    let first = origins[id.y].x;
    let image_width = origins[id.y].y;
    let colour = id.x / (COLS / 3u);
    let value = (pixels[first + id.x / SIDE % SIDE * image_width + id.x % SIDE] >> (8u * colour)) & 255u;
    let mean = vec3f{{ normalization.mean }};
    let deviation = vec3f{{ normalization.deviation }};
    out[id.y * COLS + id.x] = (f32(value) * {{ normalization.rescale }} - mean[colour]) / deviation[colour];
}
