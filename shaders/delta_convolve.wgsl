// The short causal convolution before the delta rule. A thread takes one channel of a few rows.
# include "lib/step.wgsl"
# include "lib/activations.wgsl"
{{ reads("projected", "array<f32>") }}
{{ reads("taps", "array<f32>") }}
{{ writes("state", "array<f32>") }}
{{ writes("mixed", "array<f32>") }}

const CHANNELS = {{ heads.channels }}u;
const TAPS = {{ heads.taps }}u;
const HISTORY = {{ heads.memory }}u;  // where the last TAPS - 1 inputs are in the state
const ROWS = {{ rows }}u;             // at least TAPS - 1, so that only a channel's first thread meets the history

// One input of the convolution. `index` counts the TAPS - 1 remembered inputs first, and then the step's rows.
fn input(index: u32, channel: u32) -> f32 {
    if index >= TAPS - 1u { return projected[(index - (TAPS - 1u)) * {{ heads.projected }}u + channel]; }
    return select(state[HISTORY + index * CHANNELS + channel], 0.0, step.rows[0].position == 0u);
}

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    let channel = id.x;
    if channel >= CHANNELS { return; }
    for (var row = id.y * ROWS; row < min((id.y + 1u) * ROWS, step.count); row++) {
        var sum = 0.0;
        # for tap in range(heads.taps)
        sum += taps[channel * TAPS + {{ tap }}u] * input(row + {{ tap }}u, channel);
        # endfor
        mixed[row * CHANNELS + channel] = silu(sum);
    }
    if id.y == 0u {
        for (var i = 0u; i + 1u < TAPS; i++) { state[HISTORY + i * CHANNELS + channel] = input(step.count + i, channel); }
    }
}
