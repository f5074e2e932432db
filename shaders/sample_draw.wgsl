// Adds Gumbel noise to the scores that pass the filters, and finds each block's best.
{{ reads("settings", "array<Settings>") }}
{{ reads("scores", "array<f32>") }}
# set merges_blocks = true
{{ writes("draws", "array<Candidate>") }}
# include "lib/sampler.wgsl"
# include "lib/radix.wgsl"

fn scramble(bits: u32) -> u32 {
    var mixed = bits + {{ MIX[0] }}u;
    mixed = (mixed ^ (mixed >> 16u)) * {{ MIX[1] }}u;
    mixed = (mixed ^ (mixed >> 13u)) * {{ MIX[2] }}u;
    return mixed ^ (mixed >> 16u);
}

fn gumbel(bits: u32) -> f32 {
    let u = min((f32(bits) + 0.5) * 0x1p-32f, 0.99999994);
    // The largest noise comes from a tiny u, for which 1 - u rounds to 1, so a series replaces the logarithm there.
    let exponential = select(-log(1.0 - u), u * (1.0 + u * (0.5 + u / 3.0)), u < 0.01);
    return -log(exponential);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) block: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = block.y;
    if row >= step.count { return; }
    let seat = step.rows[row].seat;
    inverse_temperature = settings[seat].inverse_temperature;
    let best = best_of_all(row, thread);
    if settings[seat].greedy != 0u {
        if thread == 0u { draws[row * BLOCKS + block.x] = best; }
        return;
    }
    let cut = search_so_far(row, seat, thread).cut;
    let log_min_p = settings[seat].log_min_p;
    let index = step.rows[row].position + 1u - settings[seat].prompt_length;
    let stream = scramble(settings[seat].seed_low + scramble(index + scramble(settings[seat].seed_high)));

    var own = Candidate(LOWEST, 0u, 0.0, best.broken);
    for (var first = block.x * THREADS + thread; first < VOCABULARY; first += 4u * BLOCKS * THREADS) {
        let tokens = four_tokens(first);
        let four = four_scores(row, tokens);
        for (var i = 0u; i < 4u; i++) {
            let below_best = gap(four[i], best.score);
            if tokens[i] < VOCABULARY && key_of(four[i]) >= cut && below_best >= log_min_p {
                let noise = gumbel(scramble(scramble(tokens[i] ^ stream) + scramble(stream)));
                own = better(own, Candidate(below_best + noise, tokens[i], 0.0, 0u));
            }
        }
    }
    let drawn = best_of_workgroup(own, thread);
    if thread == 0u { draws[row * BLOCKS + block.x] = drawn; }
}
