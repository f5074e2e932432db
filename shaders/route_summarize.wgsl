// Where a row ends a block, makes the block's summary: the mean of its index keys, weighted by a softmax.
# include "lib/step.wgsl"
# include "lib/routing.wgsl"
{{ reads("keys", "array<vec4f>") }}
{{ reads("vectors", "array<vec4f>") }}
{{ writes("summaries", "array<vec4f>") }}

const QUADS = INDEX_WIDTH / 4u;

var<workgroup> logits: array<f32, BLOCK>;

@compute @workgroup_size(BLOCK)
fn main(@builtin(workgroup_id) row: vec3u, @builtin(local_invocation_index) thread: u32) {
    if row.x >= frame.count || (frame.rows[row.x].position + 1u) % BLOCK != 0u { return; }
    let block = frame.rows[row.x].position / BLOCK;

    var logit = 0.0;
    for (var quad = 0u; quad < QUADS; quad++) {
        logit += dot(keys[(block * BLOCK + thread) * QUADS + quad], vectors[HEAD_CLS / 4u + quad]);
    }
    logits[thread] = bounded(logit) * {{ routing.width ** -0.5 }};
    workgroupBarrier();

    var largest = logits[0];
    for (var i = 1u; i < BLOCK; i++) { largest = max(largest, logits[i]); }
    for (var quad = thread; quad < QUADS; quad += BLOCK) {
        var sum = vec4f();
        var total = 0.0;
        for (var i = 0u; i < BLOCK; i++) {
            let weight = exp(logits[i] - largest);
            sum += weight * keys[(block * BLOCK + i) * QUADS + quad];
            total += weight;
        }
        summaries[block * QUADS + quad] = sum / total;
    }
}
