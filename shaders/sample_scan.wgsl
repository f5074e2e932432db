// Applies the biases, the penalties and the mask, finds each block's best token, and clears the first histogram.
{{ reads("settings", "array<Settings>") }}
{{ reads("logits", "array<f32>") }}
{{ reads("masks", "array<u32>") }}
{{ writes("tallies", "array<u32>") if penalties }}
{{ writes("scores", "array<f32>") }}
{{ writes("block_bests", "array<Candidate>") }}
# include "lib/sampler.wgsl"

// `tally` holds the token's count in the reply, then whether the prompt has it, and then the number of its bias.
fn penalized(logit: f32, tally: u32, seat: u32) -> f32 {
    const IN_PROMPT = {{ IN_PROMPT }}u;
    var score = logit;
    if tally >= 2u * IN_PROMPT { score += settings[seat].bias_values[tally / (2u * IN_PROMPT) - 1u]; }
    let penalty = select(1.0, settings[seat].repetition_penalty, tally % (2u * IN_PROMPT) != 0u);
    score = select(score / penalty, score * penalty, score < 0.0);
    let count = f32(tally % IN_PROMPT);
    return score - count * settings[seat].frequency_penalty - min(count, 1.0) * settings[seat].presence_penalty;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) block: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = block.y;
    if row >= step.count { return; }
    let seat = step.rows[row].seat;
    inverse_temperature = settings[seat].inverse_temperature;
    clear_next(row, block.x, thread);
    let bits = mask_index(masks[seat]) + EDGE_WORDS;
    var own = NO_CANDIDATE;
    for (var token = block.x * THREADS + thread; token < VOCABULARY; token += BLOCKS * THREADS) {
        let logit = logits[row * {{ logits_width }}u + token];
        var score = logit;
        # if penalties
        let tally = tallies[row * VOCABULARY + token];
        if tally != 0u {
            score = penalized(logit, tally, seat);
            tallies[row * VOCABULARY + token] = 0u;
        }
        # endif
        let mask = masks[bits + token / 32u];
        score = select(LOWEST, score, (mask & (1u << (token % 32u))) != 0u);
        scores[row * VOCABULARY + token] = score;
        // A compiler may assume that floats are finite, so look at the bits.
        let broken = (bitcast<u32>(logit) & 0x7F800000u) == 0x7F800000u;
        own = better(own, Candidate(score, token, 1.0, u32(broken)));
    }
    let best = best_of_workgroup(own, thread);
    if thread == 0u { block_bests[row * BLOCKS + block.x] = best; }
}
