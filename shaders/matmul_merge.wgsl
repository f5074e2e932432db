// Adds up a product whose columns were split among workgroups, and finishes it.
# include "lib/step.wgsl"
# include "lib/epilogue.wgsl"
{{ reads("partials", "array<f32>") }}

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= {{ outputs }}u || id.y >= step.count { return; }
    var sum = 0.0;
    # for split in range(splits)
    sum += partials[(id.y * {{ splits }}u + {{ split }}u) * {{ outputs }}u + id.x];
    # endfor
    finish(id.y, id.x, sum, sum);
}
