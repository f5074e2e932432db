// Merges the chunks of a split attention. A workgroup takes one head of one row, and a thread one quad of channels.
# set merges = true
# include "lib/heads.wgsl"
# include "lib/online_softmax.wgsl"
{{ reads("partials", "array<vec4f>") }}

fn chunk_result(row: u32, head: u32, chunk: u32, quad: u32) -> Partial {
    let first = partial_index(row, head, min(chunk, CHUNKS - 1u));
    let softmax = partials[first + QUADS];
    let present = f32(chunk < CHUNKS);
    return Partial(softmax.x, softmax.y * present, partials[first + quad] * present);
}

@compute @workgroup_size(QUADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) quad: u32) {
    let head = FIRST_KV_HEAD * GROUP + workgroup.x;
    let row = workgroup.y;
    if row >= step.count { return; }

    var result = Partial(UNSEEN, 0.0, vec4f());
    // Several chunks are read at a time, so that their loads overlap.
    for (var first = 0u; first < CHUNKS; first += 8u) {
        # for i in range([chunks, 8] | min)
        result = combine(result, chunk_result(row, head, first + {{ i }}u, quad));
        # endfor
    }
    emit(row, head, 0u, quad, result);
}
