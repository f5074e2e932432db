// One pass of resizing an image, along its rows or its columns, in fixed point. A thread takes one pixel of the result.
{{ Resampling_struct }}
{{ reads("plan", "Resampling") }}
{{ reads("taps", "array<i32>") }}
{{ reads("source", "array<u32>") }}
{{ writes("out", "array<u32>") }}

const SHIFTS = vec4u(0u, 8u, 16u, 24u);

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= plan.width { return; }
    let vertical = plan.vertical != 0u;
    let own_taps = select(id.x, id.y, vertical) * (plan.taps + 1u);
    let line_start = plan.source + select(id.y * plan.source_width, id.x, vertical);
    let stride = select(1u, plan.source_width, vertical);
    let first = u32(taps[own_taps]);
    var sum = vec4i({{ 2 ** (WEIGHT_BITS - 1) }});
    for (var tap = 0u; tap < min(plan.taps, plan.length - first); tap++) {
        let colours = (vec4u(source[line_start + (first + tap) * stride]) >> SHIFTS) & vec4u(255u);
        sum += vec4i(colours) * taps[own_taps + 1u + tap];
    }
    let bytes = vec4u(clamp(sum >> vec4u({{ WEIGHT_BITS }}u), vec4i(0), vec4i(255))) << SHIFTS;
    out[plan.target_at + id.y * plan.width + id.x] = bytes.x | bytes.y | bytes.z | bytes.w;
}
