// Adds up the results of each row's experts, weighted by their probabilities. A thread takes one number.
# include "lib/step.wgsl"
# include "lib/choices.wgsl"
# include "lib/activations.wgsl"
{{ reads("choices", "array<Choice>") }}
{{ reads("results", "array<f32>") }}
{{ reads("logits", "array<f32>") if has_shared }}
{{ reads("shared_result", "array<f32>") if has_shared }}
{{ reads("residual", "array<f32>") if residual }}
{{ writes("out", "array<f32>") }}

const COLS = {{ cols }}u;
const CHOSEN = {{ chosen }}u;

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= COLS || id.y >= step.count { return; }
    var sum = 0.0;
    var probability = 0.0;
    # for rank in range(chosen)
    {
        let choice = id.y * CHOSEN + {{ rank }}u;
        sum += choices[choice].probability * results[choice * COLS + id.x];
        probability += choices[choice].probability;
    }
    # endfor
    {{ "sum /= probability;" if normalized }}
    let at = id.y * COLS + id.x;
    # if has_shared
    sum += sigmoid(logits[(id.y + 1u) * {{ logits }}u - 1u]) * shared_result[at];
    # endif
    out[at] = sum{{ " + residual[at]" if residual }};
}
