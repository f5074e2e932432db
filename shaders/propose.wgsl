// Begins a decode step by filling in its rows. A workgroup takes a sequence, whose first row gets its last token.
// Any further rows get drafts by prompt lookup: the tokens that followed the longest, and then the latest, earlier
// occurrence of the sequence's last few tokens.
# set advances_step = true
# include "lib/step.wgsl"
{{ reads("lengths", "array<u32>") }}
{{ writes("history", "array<u32>") }}

const THREADS = {{ threads }}u;
const ENDS = 1u << 24u;

// A match is `length * ENDS + end`, so the largest is the one to use.
var<workgroup> best: atomic<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    // A workgroup past the last sequence has no rows. It cannot return early, since Tint cannot prove that uniform.
    let first = step.firsts[workgroup.x];
    let rows = step.firsts[workgroup.x + 1u] - first;
    let start = step.rows[first].start;
    let length = select(0u, lengths[step.rows[first].seat], rows > 0u);
    if workgroup.x == 0u && thread == 0u { step.round++; }
    var end = length - 1u;

    # if drafts
    if thread == 0u { atomicStore(&best, end); }
    workgroupBarrier();
    for (var own_end = thread + 1u; rows > 1u && own_end < length; own_end += THREADS) {
        var matched = 0u;
        while matched < min({{ LONGEST_NGRAM }}u, own_end) && history[start + own_end - 1u - matched] == history[start + length - 1u - matched] {
            matched++;
        }
        if matched > 0u { atomicMax(&best, matched * ENDS + own_end); }
    }
    workgroupBarrier();
    end = atomicLoad(&best) % ENDS;
    # endif

    if thread >= rows { return; }
    let position = length - 1u + thread;
    // A match near the end runs into the drafts themselves, which then repeat.
    let token = history[start + select(end + (thread - 1u) % (length - end), position, thread == 0u)];
    if thread > 0u { history[start + position] = token; }
    step.rows[first + thread].token = token;
    step.rows[first + thread].position = position;
    step.rows[first + thread].visible = position + 1u;
}
