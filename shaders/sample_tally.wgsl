// Marks the tokens that a row's penalties and biases apply to, from its sequence's history. A workgroup takes a row.
// sample_scan reads the marks and clears them, so a sequence keeps no counts that a discarded step could spoil.
{{ reads("settings", "array<Settings>") }}
{{ reads("history", "array<u32>") }}
{{ writes("tallies", "array<atomic<u32>>") }}
# include "lib/sampler.wgsl"

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    if workgroup.x >= step.count { return; }
    let row = step.rows[workgroup.x];
    let first = workgroup.x * VOCABULARY;
    for (var position = thread; position <= row.position; position += THREADS) {
        let token = history[row.start + position];
        if token >= VOCABULARY { continue; }
        if position < settings[row.seat].prompt_length {
            atomicOr(&tallies[first + token], {{ IN_PROMPT }}u);
        } else {
            atomicAdd(&tallies[first + token], 1u);
        }
    }
    for (var i = thread; i < settings[row.seat].biases; i += THREADS) {
        atomicOr(&tallies[first + settings[row.seat].biased_tokens[i]], (i + 1u) * {{ 2 * IN_PROMPT }}u);
    }
}
