// Merges the chunks of a split attention: a workgroup a head of a row, a thread a quad of channels.
# set merges = true
# include "lib/heads.wgsl"
# include "lib/attended.wgsl"
{{ reads("partials", "array<vec4f>") }}

@compute @workgroup_size(QUADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) quad: u32) {
    let head = FIRST_KV_HEAD * GROUP + workgroup.x;
    let row = workgroup.y;
    if row >= frame.count { return; }

    var result = Partial(UNSEEN, 0.0, vec4f());
    # for chunk in range(chunks)
    {
        let first = partial_index(row, head, {{ chunk }}u);
        let softmax = partials[first + QUADS];
        result = combine(result, Partial(softmax.x, softmax.y, partials[first + quad]));
    }
    # endfor
    emit(row, head, 0u, quad, result);
}
