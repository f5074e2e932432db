// The short causal convolution before the delta rule. A thread takes one channel of some of a sequence's rows.
# include "lib/step.wgsl"
# include "lib/activations.wgsl"
{{ reads("projected", "array<f32>") }}
{{ reads("taps", "array<f32>") }}
{{ writes("state", "array<f32>") }}
{{ writes("mixed", "array<f32>") }}

const CHANNELS = {{ heads.channels }}u;
const TAPS = {{ heads.taps }}u;
const ROWS = {{ rows }}u;  // at least TAPS - 1, so that only a channel's first thread meets the history

// The rows of one sequence, and where its last inputs are in the state.
struct Span { first: u32, count: u32, history: u32 }

// One input of the convolution. `index` counts the TAPS - 1 remembered inputs first, and then the sequence's rows.
fn input(span: Span, index: u32, channel: u32) -> f32 {
    if index >= TAPS - 1u { return projected[(span.first + index - (TAPS - 1u)) * {{ heads.projected }}u + channel]; }
    return select(state[span.history + index * CHANNELS + channel], 0.0, step.rows[span.first].position == 0u);
}

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) grid: vec3u) {
    let channel = id.x;
    if channel >= CHANNELS || id.y >= step.sequences { return; }
    let first = step.firsts[id.y];
    let page = step.pages[step.rows[first].start / {{ PAGE }}u].state;
    let span = Span(first, step.firsts[id.y + 1u] - first, page * {{ heads.state }}u + {{ heads.memory }}u);
    for (var run = id.z * ROWS; run < span.count; run += grid.z * ROWS) {
        for (var row = run; row < min(run + ROWS, span.count); row++) {
            var sum = 0.0;
            # for tap in range(heads.taps)
            sum += taps[channel * TAPS + {{ tap }}u] * input(span, row + {{ tap }}u, channel);
            # endfor
            mixed[(first + row) * CHANNELS + channel] = silu(sum);
        }
    }
    if id.z == 0u {
        for (var i = 0u; i + 1u < TAPS; i++) { state[span.history + i * CHANNELS + channel] = input(span, span.count + i, channel); }
    }
}
