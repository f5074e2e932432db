// Stores the DASH index keys of the step's rows that fall in one block. If they fill the block, its summary is computed
// too: the mean of its keys, weighted by a softmax.
{{ writes("keys", "array<vec4f>") }}
{{ writes("summaries", "array<vec4f>") }}

var<workgroup> logits: array<f32, BLOCK>;

// Takes the `nth` block that a sequence's rows fall in.
fn index_block(sequence: u32, nth: u32, thread: u32) {
    if sequence >= step.sequences { return; }
    let first_row = step.firsts[sequence];
    let first_position = step.rows[first_row].position;
    let block = first_position / BLOCK + nth;
    let stop = min(first_position + step.firsts[sequence + 1u] - first_row, (block + 1u) * BLOCK);
    if stop <= block * BLOCK { return; }
    let stored = stored_at(step.rows[first_row].start, block * BLOCK);
    for (var first = max(first_position, block * BLOCK); first < stop; first += TEAMS) {
        let position = first + thread / LANES;
        var key = index_vector(first_row + min(position, stop - 1u) - first_position, KEY, thread);
        for (var i = 0u; i < OWN_QUADS; i++) {
            if position < stop && counts(i, thread) > 0.0 { keys[(stored + position % BLOCK) * QUADS + own_quad(i, thread)] = key[i]; }
        }
    }
    if stop == (block + 1u) * BLOCK { summarize(stored / BLOCK, thread); }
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
