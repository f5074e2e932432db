// Picks each row's next token under Whisper's rules for timestamps, and makes it the row of the next step.
// A workgroup takes a row. pyweb/nn/ops/timestamps.py describes the rules.
# set advances_step = true
# include "lib/step.wgsl"
{{ Allowed_struct }}
{{ Picked_struct }}
{{ reads("logits", "array<f32>") }}
{{ reads("suppressed", "array<u32>") }}
{{ writes("allowed", "array<Allowed>") }}
{{ writes("picked", "array<Picked>") }}

const THREADS = {{ threads }}u;
const VOCABULARY = {{ vocabulary }}u;
const END = {{ end }}u;
const FIRST_TIME = {{ first_time }}u;
const UNSEEN = -1e30;

// Over some tokens: the largest logit, the sum of exponentials relative to it, and the best score with its token.
struct Summary { largest: f32, total: f32, score: f32, token: u32 }

var<workgroup> texts: array<Summary, THREADS>;
var<workgroup> times: array<Summary, THREADS>;

fn merge(a: Summary, b: Summary) -> Summary {
    let largest = max(a.largest, b.largest);
    let total = a.total * exp(a.largest - largest) + b.total * exp(b.largest - largest);
    let wins = b.score > a.score || (b.score == a.score && b.token < a.token);
    return Summary(largest, total, max(a.score, b.score), select(a.token, b.token, wins));
}

fn noise(position: u32, token: u32) -> f32 {
    var bits = position * VOCABULARY + token;
    {% for factor in NOISE_FACTORS %}bits = (bits ^ (bits >> 16u)) * {{ factor }}u; {% endfor +%}
    return -log(-log((f32(bits >> 16u) + 0.5) / 65536.0));
}

fn summarize(row: u32, first: u32, stop: u32, thread: u32) -> Summary {
    let temperature = allowed[row].temperature;
    let position = step.rows[row].position;
    var summary = Summary(UNSEEN, 0.0, UNSEEN, END);
    // Several tokens are read at a time, so that their loads overlap.
    for (var turn = first + thread; turn < stop; turn += 8u * THREADS) {
        # for i in range(8)
        let token{{ i }} = turn + {{ i }}u * THREADS;
        let logit{{ i }} = logits[row * VOCABULARY + min(token{{ i }}, stop - 1u)];
        let counts{{ i }} = (suppressed[min(token{{ i }}, stop - 1u)] == 0u) & (token{{ i }} < stop);
        # endfor
        # for i in range(8)
        if (bitcast<u32>(logit{{ i }}) & 0x7F800000u) == 0x7F800000u { return Summary(-UNSEEN, 1.0, -UNSEEN, {{ NOT_FINITE }}u); }
        if counts{{ i }} {
            var score = logit{{ i }};
            if temperature > 0.0 { score += temperature * noise(position, token{{ i }}); }
            summary = merge(summary, Summary(logit{{ i }}, 1.0, score, token{{ i }}));
        }
        # endfor
    }
    return summary;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    // A workgroup past the last row has nothing to scan. It cannot return early, since Tint cannot prove that uniform.
    let row = workgroup.x;
    let is_live = row < step.count;
    var rule = allowed[row];
    texts[thread] = summarize(row, rule.first_text, select(0u, FIRST_TIME, is_live), thread);
    times[thread] = summarize(row, rule.first_time, select(0u, rule.stop_time, is_live), thread);
    storageBarrier();
    for (var half = THREADS / 2u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if thread < half {
            texts[thread] = merge(texts[thread], texts[thread + half]);
            times[thread] = merge(times[thread], times[thread + half]);
        }
    }
    if thread > 0u || !is_live { return; }

    var best = times[0];
    if best.total == 0.0 || best.largest + log(best.total) <= texts[0].largest { best = merge(best, texts[0]); }
    let token = select(END, best.token, best.token < VOCABULARY);
    let position = step.rows[row].position;
    let logprob = logits[row * VOCABULARY + token] - best.largest - log(max(best.total, 1.0));
    picked[position * {{ seats }}u + row] = Picked(best.token, logprob);

    if token < FIRST_TIME {
        rule = Allowed(0u, rule.first_time + u32(rule.first_text == END), VOCABULARY, rule.temperature);
    } else if rule.first_text == 0u {
        rule = Allowed(END, token, VOCABULARY, rule.temperature);
    } else {
        rule = Allowed(0u, token + 1u, 0u, rule.temperature);
    }
    allowed[row] = rule;
    step.rows[row].token = token;
    step.rows[row].position = position + 1u;
    step.rows[row].visible = position + 2u;
}
