// Takes each row's best token and appends it to its sequence, so that the next step need not wait for Python.
// A workgroup takes a sequence. Its rows after the first hold drafts, and count only while each draft is the token
// that was sampled before it.
# set merges_blocks = true
{{ writes("history", "array<u32>") }}
{{ writes("lengths", "array<u32>") }}
{{ writes("masks", "array<u32>") }}
{{ writes("results", "array<u32>") }}
# include "lib/sampler.wgsl"

// Predicts the seat's next grammar mask; see pyweb/engine/mask_graph.py. Slot 0, for free text, has no edges.
fn follow_edge(seat: u32, token: u32) {
    var slot = masks[seat];
    if slot == 0u { return; }
    let edges = mask_index(slot);
    # for i in range(0, 2 * MASK_EDGES, 2)
    slot = select(slot, masks[edges + {{ i + 1 }}u], masks[edges + {{ i }}u] == token);
    # endfor
    masks[seat] = slot;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    if workgroup.x >= step.sequences { return; }
    let first = step.firsts[workgroup.x];
    var accepted = true;
    var previous = 0u;
    for (var index = first; index < step.firsts[workgroup.x + 1u]; index++) {
        let best = best_of_all(index, thread);
        let row = step.rows[index];
        accepted = accepted && (index == first || row.token == previous);
        previous = best.token;
        if thread == 0u {
            let token = select(best.token, {{ NOT_FINITE }}u, best.broken != 0u);
            results[result_index(index)] = select({{ REJECTED }}u, token, accepted);
            if accepted {
                history[row.start + row.position + 1u] = best.token;
                lengths[row.seat] = row.position + 2u;
                follow_edge(row.seat, best.token);
            }
        }
    }
}
