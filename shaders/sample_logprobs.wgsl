// The log-probabilities of a row's sampled token and of its likeliest ones. A workgroup takes a row.
// Each thread keeps the best of its own tokens. After one wins a rank, the whole workgroup finds that thread's next best.
{{ reads("settings", "array<Settings>") }}
{{ reads("logits", "array<f32>") }}
{{ writes("results", "array<u32>") }}
# include "lib/sampler.wgsl"

const WIDTH = {{ logits_width }}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup.x;
    if row >= step.count { return; }

    // The softmax is over all the logits, as in Transformers, but only the tokenizer's tokens are ranked.
    var whole = NO_CANDIDATE;
    var own = NO_CANDIDATE;
    for (var first = thread; first < WIDTH; first += 8u * THREADS) {
        # for i in range(8)
        let logit{{ i }} = logits[row * WIDTH + min(first + {{ i }}u * THREADS, WIDTH - 1u)];
        # endfor
        # for i in range(8)
        let token{{ i }} = first + {{ i }}u * THREADS;
        if token{{ i }} < WIDTH { whole = better(whole, Candidate(logit{{ i }}, token{{ i }}, 1.0, 0u)); }
        if token{{ i }} < VOCABULARY && logit{{ i }} > own.score { own = Candidate(logit{{ i }}, token{{ i }}, 0.0, 0u); }
        # endfor
    }
    whole = best_of_workgroup(whole, thread);
    let log_total = whole.score + log(whole.mass);
    let at = result_index(row);
    if thread == 0u { results[at + 1u] = bitcast<u32>(logits[row * WIDTH + min(results[at], WIDTH - 1u)] - log_total); }

    for (var rank = 0u; rank < settings[step.rows[row].seat].top_logprobs; rank++) {
        let best = best_of_workgroup(own, thread);
        if thread == 0u {
            results[at + 2u + 2u * rank] = best.token;
            results[at + 3u + 2u * rank] = bitcast<u32>(best.score - log_total);
        }
        var next_best = NO_CANDIDATE;
        for (var token = best.token % THREADS + thread * THREADS; token < VOCABULARY; token += THREADS * THREADS) {
            let logit = logits[row * WIDTH + token];
            if logit < best.score || (logit == best.score && token > best.token) {
                next_best = better(next_best, Candidate(logit, token, 0.0, 0u));
            }
        }
        next_best = best_of_workgroup(next_best, thread);
        if thread == best.token % THREADS { own = next_best; }
    }
}
