// Copies page `order.x` of a cache onto its page `order.y`.
{{ reads("order", "vec2u") }}
{{ writes("pages", "array<vec4u>") }}

const QUADS = {{ quads }}u;

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < QUADS { pages[order.y * QUADS + id.x] = pages[order.x * QUADS + id.x]; }
}
