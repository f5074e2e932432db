// Stores the DASH index keys of the step's rows that fall in one block. If they fill the block, its summary is computed
// too: the mean of its keys, weighted by a softmax.
{{ writes("keys", "array<vec4f>") }}
{{ writes("summaries", "array<vec4f>") }}

var<workgroup> logits: array<f32, BLOCK>;

fn index_block(block: u32, thread: u32) {
    let start = step.rows[0].position;
    let stop = min(start + step.count, (block + 1u) * BLOCK);
    for (var first = max(start, block * BLOCK); first < stop; first += TEAMS) {
        let position = first + thread / LANES;
        var key = index_vector(min(position, stop - 1u) - start, KEY, thread);
        for (var i = 0u; i < OWN_QUADS; i++) {
            if position < stop && counts(i, thread) > 0.0 { keys[position * QUADS + own_quad(i, thread)] = key[i]; }
        }
    }
    if stop == (block + 1u) * BLOCK { summarize(block, thread); }
}

fn summarize(block: u32, thread: u32) {
    storageBarrier();
    for (var first = 0u; first < BLOCK; first += TEAMS) {
        let row = first + thread / LANES;
        var term = 0.0;
        for (var i = 0u; i < OWN_QUADS; i++) {
            let key = keys[(block * BLOCK + min(row, BLOCK - 1u)) * QUADS + own_quad(i, thread)];
            term += dot(key, vector_quad(HEAD_CLS, own_quad(i, thread))) * counts(i, thread);
        }
        let logit = bounded(team_sum(vec4f(term), thread)).x * {{ dash.width ** -0.5 }};
        if row < BLOCK && thread % LANES == 0u { logits[row] = logit; }
    }
    workgroupBarrier();

    var largest = logits[0];
    for (var row = 1u; row < BLOCK; row++) { largest = max(largest, logits[row]); }
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        var sum = vec4f();
        var total = 0.0;
        for (var first = 0u; first < BLOCK; first += 8u) {
            # for i in range(8)
            let weight{{ i }} = exp(logits[first + {{ i }}u] - largest);
            sum += weight{{ i }} * keys[(block * BLOCK + first + {{ i }}u) * QUADS + quad];
            total += weight{{ i }};
            # endfor
        }
        summaries[block * QUADS + quad] = sum / total;
    }
}
