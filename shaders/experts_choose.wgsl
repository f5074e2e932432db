// Picks each row's likeliest experts. A thread finds the rank of one expert by counting those that beat it, so nothing
// is sorted and no thread waits for another.
# include "lib/step.wgsl"
# include "lib/choices.wgsl"
{{ reads("logits", "array<f32>") }}
{{ writes("choices", "array<Choice>") }}

const EXPERTS = {{ experts }}u;
const CHOSEN = {{ chosen }}u;

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    let expert = id.x;
    let row = id.y;
    if row >= step.count && expert < CHOSEN { choices[row * CHOSEN + expert] = Choice(NO_EXPERT, 0.0); }
    if row >= step.count || expert >= EXPERTS { return; }

    let own = logits[row * {{ logits }}u + expert];
    var rank = 0u;
    var inverse_share = 0.0;
    for (var other = 0u; other < EXPERTS; other++) {
        let logit = logits[row * {{ logits }}u + other];
        rank += u32(logit > own || (logit == own && other < expert));
        inverse_share += exp(min(logit - own, 60.0));
    }
    if rank < CHOSEN { choices[row * CHOSEN + rank] = Choice(expert, 1.0 / inverse_share); }
}
